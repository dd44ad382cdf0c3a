"""Rank 0 of any number of ranks, in one process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from rlhf.distributed.world import World
from rlhf.models.actor_critic import trained_parameters
from rlhf.utils.progress import Progress

T = TypeVar("T")


class MirroredWorld(World):
    """A world whose other ranks have the same work as this one, and say what it says."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.rank = 0
        self.size = size
        self.device = device
        self.stop_signal = 0
        self.progress = Progress()

    def close(self) -> None:
        pass

    def open_side_channel(self) -> Callable[[], None]:
        return lambda: None

    def sum(self, values: Tensor) -> Tensor:
        return values.to("cpu", copy=True)

    def gather(self, value: T) -> list[T]:
        return [value] * self.size

    def exchange(self, outgoing: Mapping[int, T]) -> list[T]:
        return list(outgoing.values())

    def broadcast(self, values: Tensor) -> Tensor:
        return values


class _Replica(nn.Module):
    """Stands in for DDP, whose reducer reads numbers. Its buckets are as large as the gradients."""

    def __init__(self, module: nn.Module, **options: Any) -> None:
        super().__init__()
        self.module = module
        self.buckets = [torch.empty_like(weight) for weight in trained_parameters(module).values()]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        yield


@contextmanager
def fake_ranks(size: int, device: torch.device) -> Iterator[World]:
    """Yield a world in which collectives send nothing. The process must be in no process group."""
    fsdp_device = "torch.distributed.fsdp._fully_shard._fully_shard._get_device_from_mesh"
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(patch(fsdp_device, lambda mesh: device))
        stack.enter_context(patch("rlhf.distributed.parallelize.DistributedDataParallel", _Replica))
        yield MirroredWorld(size, device)
