"""Share work out over the ranks, and bring their metrics and files together."""

import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from rlhf.algorithms.masked import select
from rlhf.distributed.world import World
from rlhf.errors import RunError
from rlhf.utils.files import discard, partial_name, writing


def even_share(count: int, rank: int, num_ranks: int) -> slice:
    """Return a rank's consecutive part of `count` items. The parts differ by at most one item."""
    # Rounding up gives the odd items to the first ranks.
    start = -(-count * rank // num_ranks)
    end = -(-count * (rank + 1) // num_ranks)
    return slice(start, end)


def deal_to_ranks(costs: dict[int, int], num_ranks: int) -> list[list[int]]:
    """Give each rank consecutive rows of about the same total cost, if all ranks hold all rows."""
    # Lay the rows end to end, cut them into equal parts, and give each row to the part that holds
    # its midpoint.
    total = sum(costs.values())
    shares: list[list[int]] = [[] for _ in range(num_ranks)]
    start = 0
    for row, cost in costs.items():
        midpoint = start + cost / 2
        rank = min(int(midpoint * num_ranks / total), num_ranks - 1)
        shares[rank].append(row)
        start += cost
    return shares


def rebalance(costs_by_rank: list[list[int]]) -> list[list[int]]:
    """Return the rank that is to run each row, given the costs of the rows that each rank holds.

    A row stays where it is unless its rank has more than the mean, and moving it evens that out.
    """
    loads = [sum(costs) for costs in costs_by_rank]
    mean = sum(loads) / len(loads)
    destinations = [[rank] * len(costs) for rank, costs in enumerate(costs_by_rank)]
    givers = [rank for rank, load in enumerate(loads) if load > mean]
    for giver in sorted(givers, key=loads.__getitem__, reverse=True):
        taker = giver
        for index, cost in enumerate(costs_by_rank[giver]):
            if loads[giver] - cost / 2 < mean:
                continue
            # Neighbouring rows share a prompt, so they go to the same rank until that is full.
            if taker == giver or loads[taker] + cost / 2 > mean:
                taker = loads.index(min(loads))
            if loads[taker] + cost < loads[giver]:
                destinations[giver][index] = taker
                loads[giver] -= cost
                loads[taker] += cost
    return destinations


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


def make_partial_folder(path: Path, world: World) -> bool:
    """Make `partial_name(path)` anew, and say whether every rank sees it. All must call this."""
    folder = partial_name(path)

    def make_folder() -> str:
        token = uuid.uuid4().hex
        with writing(path):
            discard(folder)
            (folder / token).mkdir(parents=True)
        return token

    marker = folder / world.on_main(make_folder)
    is_visible = False
    with suppress(OSError):
        is_visible = marker.exists()
    is_shared = all(world.gather(is_visible))
    if world.is_main:
        discard(marker)
    return is_shared


@contextmanager
def discarding_on_failure(path: Path, world: World) -> Iterator[None]:
    """Delete `partial_name(path)` if a `RunError` is raised inside."""
    try:
        yield
    except RunError:
        if world.is_main:
            discard(partial_name(path))
        raise
