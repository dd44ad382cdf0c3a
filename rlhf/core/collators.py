"""How samples are grouped into microbatches and turned into a model's input."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from rlhf.data.episode import Episode
from rlhf.distributed.context import ContextGroup
from rlhf.distributed.world import World
from rlhf.models.layouts.context_parallel import MicrobatchSlice
from rlhf.models.layouts.microbatch import Microbatch
from rlhf.models.layouts.packing import added_tokens, split_by_tokens
from rlhf.models.layouts.padding import PaddedRows, split_by_length
from rlhf.utils.devices import is_gpu

# What becomes one row of a batch: a language model's episode, or a choice policy's decision.
Sample = TypeVar("Sample")
Sample_contra = TypeVar("Sample_contra", contravariant=True)

# A loss reads a microbatch as a padded grid. This bounds its cells for each token of the budget.
_CELLS_PER_TOKEN = 16
# On a GPU each response holds a copy of its prompt's keys and values. In models of the usual
# shapes, those take less than this share of a token's memory.
_KEY_COST = 1 / 8
_FILLER = Episode(tokens=[0, 0], actions=[False, True], logprobs=[0.0])


class Collator(Protocol[Sample_contra]):
    """All that the training code needs to know about a kind of sample."""

    @property
    def token_budget(self) -> int:
        """The most tokens in a microbatch, unless a single sample has more."""

    def costs(self, samples: Sequence[Sample_contra], rows: list[int]) -> dict[int, int]:
        """Return the tokens that each of `rows` costs, in the order in which to run them."""

    def split(self, samples: Sequence[Sample_contra], rows: list[int]) -> list[list[int]]:
        """Cut `rows`, which are in that order, into microbatches."""

    def collate(self, samples: Sequence[Sample_contra], rows: list[int]) -> Any:
        """Return the model's input, which has a `width`. For no rows, return one cheap row."""

    def width(self, sample: Sample_contra) -> int:
        """Return the number of positions in a sample's row of the batch."""


@dataclass(frozen=True)
class EpisodeCollator:
    """Packs episodes up to a number of tokens."""

    token_budget: int
    device: torch.device

    @property
    def _key_cost(self) -> float:
        return _KEY_COST if is_gpu(self.device) else 0.0

    def costs(self, samples: Sequence[Episode], rows: list[int]) -> dict[int, int]:
        sequences = _model_inputs(samples, rows)
        # Sorting makes neighbours of the responses to one prompt, which then share it.
        order = sorted(range(len(rows)), key=sequences.__getitem__)
        costs = added_tokens(sequences, order, self._key_cost)
        return {rows[index]: cost for index, cost in zip(order, costs, strict=True)}

    def split(self, samples: Sequence[Episode], rows: list[int]) -> list[list[int]]:
        sequences = _model_inputs(samples, rows)
        parts = split_by_tokens(
            sequences, list(range(len(rows))), self.token_budget, self._key_cost
        )
        packs = [[rows[index] for index in part] for part in parts]
        return [part for pack in packs for part in self._with_little_padding(samples, pack)]

    def _with_little_padding(self, samples: Sequence[Episode], rows: list[int]) -> list[list[int]]:
        """Take the longest responses out of a pack in which they would pad many short ones."""
        max_cells = _CELLS_PER_TOKEN * self.token_budget
        parts: list[list[int]] = []
        width = 0
        for row in sorted(rows, key=lambda row: samples[row].response_width, reverse=True):
            if not parts or (len(parts[-1]) + 1) * width > max_cells:
                parts.append([])
                width = samples[row].response_width
            parts[-1].append(row)
        return [[row for row in rows if row in part] for part in map(set, parts)]

    def collate(self, samples: Sequence[Episode], rows: list[int]) -> Microbatch:
        episodes = [samples[row] for row in rows]
        return Microbatch(episodes or [_FILLER], self.device)

    def width(self, sample: Episode) -> int:
        return sample.response_width


@dataclass(frozen=True)
class PaddedCollator:
    """Makes episodes of similar length the rows of a batch. With a budget of 0, each runs alone."""

    token_budget: int
    device: torch.device

    def costs(self, samples: Sequence[Episode], rows: list[int]) -> dict[int, int]:
        costs = {}
        for row in rows:
            sequences = samples[row].sequences
            costs[row] = len(sequences) * (max(map(len, sequences)) - 1)
        return costs

    def split(self, samples: Sequence[Episode], rows: list[int]) -> list[list[int]]:
        return split_by_length(self.costs(samples, rows), self.token_budget)

    def collate(self, samples: Sequence[Episode], rows: list[int]) -> Microbatch:
        episodes = [samples[row] for row in rows]
        return Microbatch(episodes or [_FILLER], self.device, PaddedRows)

    def width(self, sample: Episode) -> int:
        return sample.response_width


@dataclass(frozen=True, kw_only=True)
class ContextCollator(EpisodeCollator):
    """The collator behind `parallel.context`. Every rank must call `split` and `collate`.

    An episode still belongs to one rank, which computes its loss. `token_budget` is for each rank,
    so a pack holds that many tokens times the size of the group.
    """

    group: ContextGroup
    world: World

    def split(self, samples: Sequence[Episode], rows: list[int]) -> list[list[int]]:
        """Return the rows that this rank puts into each of the group's packs, which may be none."""
        parts = super().split(samples, rows)
        sizes = [sum(self.costs(samples, part).values()) for part in parts]
        sizes_by_rank = self.world.gather(sizes)
        group_sizes = [sizes_by_rank[rank] for rank in self.group.ranks]
        packs = fill_packs(group_sizes, self.token_budget * self.group.size)
        member = self.group.index
        return [parts[pack[member]] if member in pack else [] for pack in packs]

    def collate(self, samples: Sequence[Episode], rows: list[int]) -> Any:
        own_episodes = [samples[row] for row in rows]
        episodes_by_rank = self.world.exchange(dict.fromkeys(self.group.ranks, own_episodes))
        episodes = list(itertools.chain(*episodes_by_rank))
        whole = super().collate(episodes, list(range(len(episodes))))
        return MicrobatchSlice(whole, episodes_by_rank, self.group)


def fill_packs(sizes_by_member: list[list[int]], budget: int) -> list[dict[int, int]]:
    """Return for each pack which of its parts each member puts in, given the parts' sizes.

    A member puts in one part at most. A part that is larger than the budget gets a pack of its own.
    """
    queues = [deque(enumerate(sizes)) for sizes in sizes_by_member]
    packs = []
    while any(queues):
        pack: dict[int, int] = {}
        used = 0
        for member, queue in enumerate(queues):
            if not queue:
                continue
            part, size = queue[0]
            if not pack or used + size <= budget:
                queue.popleft()
                pack[member] = part
                used += size
        packs.append(pack)
    return packs


def _model_inputs(episodes: Sequence[Episode], rows: list[int]) -> list[list[int]]:
    """Return the tokens that a model is fed, which are all but an episode's last.

    An episode of several sequences holds a prefix that they share once, as a pack does.
    """
    return [episodes[row].tokens[:-1] for row in rows]
