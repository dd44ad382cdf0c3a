"""The order in which a run meets its rows. A position in it is all that a resume needs."""

import functools

import torch

from rlhf.utils.seeding import derive_seed

_ROUND = 1000


def index_at(position: int, size: int, seed: int) -> int:
    """The row at `position` in an endless line of shuffled epochs."""
    epoch, offset = divmod(position, size)
    return int(_shuffled(size, derive_seed(seed, "prompts", epoch))[offset])


@functools.lru_cache(maxsize=8)
def _shuffled(size: int, seed: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))


class MixtureOrder:
    """Sources take turns, spread evenly in proportion to their weights, which are rounded to a thousandth."""

    def __init__(self, weights: list[float]) -> None:
        self.counts = [max(round(_ROUND * weight / sum(weights)), 1) for weight in weights]
        times = [
            ((turn + 0.5) / n, source, turn)
            for source, n in enumerate(self.counts)
            for turn in range(n)
        ]
        self._turns = [(source, turn) for _, source, turn in sorted(times)]

    def locate(self, position: int) -> tuple[int, int]:
        """The source whose turn `position` is, and how many turns it has had before."""
        rounds, offset = divmod(position, len(self._turns))
        source, turn = self._turns[offset]
        return source, rounds * self.counts[source] + turn
