"""The ranks that share one pack under `parallel.context`, and their collectives on the device."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf.distributed.world import World


@dataclass(frozen=True)
class ContextGroup:
    """Consecutive ranks, which are therefore on one node. All of them must call each method.

    Attributes:
        ranks: The members' ranks in the world.
        index: This rank's place among them.
    """

    ranks: range
    index: int
    process_group: Any

    @classmethod
    def join(cls, size: int, world: World, timeout_seconds: float) -> "ContextGroup":
        """Cut the world into groups, and return this rank's. Every rank must call this."""
        process_group, _ = dist.new_subgroups(size, timeout=timedelta(seconds=timeout_seconds))
        index = world.rank % size
        first = world.rank - index
        return cls(range(first, first + size), index, process_group)

    @property
    def size(self) -> int:
        return len(self.ranks)

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Send `parts[i]` to member i, and return what each member sent. It has a gradient."""
        return _AllToAll.apply(parts, self.process_group)

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum of a tensor over the members. It has a gradient."""
        return _AllReduce.apply(values, self.process_group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group = group
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.group), None
