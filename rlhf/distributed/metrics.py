"""Means over microbatches and ranks."""

from collections import defaultdict

import torch
from torch import Tensor

from rlhf.algorithms.masked import select
from rlhf.distributed.world import World


class MetricAccumulator:
    """Keeps each metric as sums and counts, so that uneven parts weigh what they should.

    The numbers stay on the device until `means` is called, so adding one never waits for it.
    """

    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, total: Tensor, count: Tensor) -> None:
        """Add the sum of `count` values."""
        self._parts[name].append(torch.stack([total.detach().double(), count.double()]))

    def add_tokens(self, name: str, values: Tensor, mask: Tensor) -> None:
        """Add the values (B, T) that `mask` (B, T) selects."""
        self.add(name, select(values.detach(), mask).sum(), mask.sum())

    def extend(self, other: "MetricAccumulator") -> None:
        """Add everything that another accumulator holds."""
        for name, parts in other._parts.items():
            self._parts[name] += parts

    def means(self, world: World) -> dict[str, float]:
        """Return each metric's mean. Every rank must call this, but they may hold other names."""
        totals: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for sums in world.gather(self._local_sums()):
            for name, (total, count) in sums.items():
                totals[name] += total
                counts[name] += count
        return {name: totals[name] / count if count else 0.0 for name, count in counts.items()}

    def _local_sums(self) -> dict[str, list[float]]:
        """Fetch every metric's total and count in one transfer."""
        if not self._parts:
            return {}
        sums = torch.stack([torch.stack(parts).sum(0) for parts in self._parts.values()])
        return dict(zip(self._parts, sums.tolist(), strict=True))
