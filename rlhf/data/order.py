"""The order in which a run meets its rows. A position in it is all that a resume needs."""

import functools

import torch

from rlhf.utils.seeding import derive_seed

_TURNS_PER_ROUND = 1000


class ShuffledOrder:
    """The rows of one source as an endless line of epochs, each shuffled anew."""

    def __init__(self, size: int) -> None:
        self._size = size
        # A step may span two epochs, and its positions may be asked for more than once.
        self._permutation = functools.lru_cache(maxsize=2)(functools.partial(_shuffle, size))

    def index_at(self, position: int, seed: int) -> int:
        """Return the index of the row at `position`."""
        epoch, offset = divmod(position, self._size)
        return int(self._permutation(seed, epoch)[offset])


class StoredOrder:
    """The rows of one source as an endless line of epochs, each in the order of the data."""

    def __init__(self, size: int) -> None:
        self._size = size

    def index_at(self, position: int, seed: int) -> int:
        """Return the index of the row at `position`, whatever the seed."""
        return position % self._size


def _shuffle(size: int, seed: int, epoch: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(derive_seed(seed, "prompts", epoch))
    return torch.randperm(size, generator=generator)


class MixtureOrder:
    """Sources that take turns in proportion to their weights, rounded to a thousandth."""

    def __init__(self, weights: list[float]) -> None:
        total = sum(weights)
        self.counts = [max(round(_TURNS_PER_ROUND * weight / total), 1) for weight in weights]
        # Spread each source's turns evenly over a round of length 1, and take all in order of time.
        schedule = [
            ((turn + 0.5) / count, source, turn)
            for source, count in enumerate(self.counts)
            for turn in range(count)
        ]
        self._turns = [(source, turn) for _, source, turn in sorted(schedule)]

    def locate(self, position: int) -> tuple[int, int]:
        """Return the source whose turn `position` is, and how many turns it has had before."""
        rounds, offset = divmod(position, len(self._turns))
        source, turn = self._turns[offset]
        return source, rounds * self.counts[source] + turn
