"""Means over microbatches and ranks, kept as sums and counts so that uneven parts weigh what they should."""

from collections import defaultdict

import torch
from torch import Tensor

from rlhf.algorithms.masked import select
from rlhf.distributed.world import World


class MetricAccumulator:
    """Stays on the device until `means` is called."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, total: Tensor, count: Tensor) -> None:
        self._parts[name].append(torch.stack([total.detach().double(), count.double()]))

    def add_tokens(self, name: str, values: Tensor, mask: Tensor) -> None:
        self.add(name, select(values.detach(), mask).sum(), mask.sum())

    def extend(self, other: "MetricAccumulator") -> None:
        for name, parts in other._parts.items():
            self._parts[name] += parts

    def means(self, world: World) -> dict[str, float]:
        """Collective. Ranks may hold different names."""
        sums = [torch.stack(parts).sum(0) for parts in self._parts.values()]
        mine = dict(zip(self._parts, torch.stack(sums).tolist() if sums else [], strict=True))
        totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for theirs in world.gather(mine):
            for name, (total, count) in theirs.items():
                totals[name][0] += total
                totals[name][1] += count
        return {name: total / count if count else 0.0 for name, (total, count) in totals.items()}
