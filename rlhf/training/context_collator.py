"""Microbatches that the ranks of a context group fill and run together."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.data.episode import Episode
from rlhf.distributed.context import ContextGroup
from rlhf.distributed.world import World
from rlhf.models.context_parallel import MicrobatchSlice
from rlhf.training.collator import EpisodeCollator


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
