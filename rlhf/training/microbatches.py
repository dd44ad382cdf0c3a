"""Split episodes over the ranks and into microbatches, and run a model over them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rlhf.data.episode import Episode
from rlhf.distributed.world import World
from rlhf.models.microbatch import Microbatch, ModelOutputs
from rlhf.models.packing import Pack, added_tokens, split_by_tokens
from rlhf.tracking.progress import Progress

# Run by a rank that has no work left while others do, since sharded layers and DDP wait for every rank.
_FILLER = Episode(tokens=[0, 0], actions=[False, True], logprobs=[0.0])


def plan(
    episodes: list[Episode], rows: list[int], ranks: int, budget: int
) -> list[list[list[int]]]:
    """For each rank, equally many lists of rows; an empty list is a filler. Ranks get about equally many tokens."""
    sequences = [episode.tokens[:-1] for episode in episodes]
    # Sorted, the responses to a prompt are neighbours and share it.
    rows = sorted(rows, key=sequences.__getitem__)
    return share_out(
        rows,
        added_tokens(sequences, rows),
        ranks,
        lambda share: split_by_tokens(sequences, share, budget),
    )


def share_out(
    rows: list[int], costs: list[int], ranks: int, split: Callable[[list[int]], list[list[int]]]
) -> list[list[list[int]]]:
    total = sum(costs)
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for row, cost, end in zip(rows, costs, itertools.accumulate(costs), strict=True):
        shares[min((2 * end - cost) * ranks // (2 * total), ranks - 1)].append(row)
    plans = [split(share) for share in shares]
    return [runs + [[]] * (max(map(len, plans)) - len(runs)) for runs in plans]


@dataclass
class MicrobatchRunner:
    world: World
    progress: Progress
    token_budget: int  # 0 gives each episode a microbatch of its own
    pack_class: type[Pack] = Pack

    def microbatches(
        self, episodes: list[Episode], rows: list[int], interruptible: bool
    ) -> Iterator[tuple[list[int], Any, bool]]:
        """Collective: this rank's rows, their microbatch, and whether it is the last."""
        runs = self._plan(episodes, rows)[self.world.rank]
        for index, run in enumerate(runs):
            if interruptible:
                self.world.stop_if_signalled()
            self.progress.advance(index, len(runs))
            yield run, self._microbatch(episodes, run), index == len(runs) - 1

    def _plan(self, episodes: list[Episode], rows: list[int]) -> list[list[list[int]]]:
        return plan(episodes, rows, self.world.size, self.token_budget)

    def _microbatch(self, episodes: list[Episode], run: list[int]) -> Any:
        return Microbatch(
            [episodes[row] for row in run] or [_FILLER], self.world.device, self.pack_class
        )

    @torch.no_grad()
    def outputs(
        self,
        model: Callable[[Any], ModelOutputs],
        episodes: Sequence[Episode],
        rows: list[int],
        interruptible: bool,
    ) -> list[tuple[list[int], ModelOutputs]]:
        """Collective: this rank's rows and their scores, left on the device so that no microbatch waits for it."""
        with self.world.autocast():
            found = [
                (run, model(part))
                for run, part, _ in self.microbatches(list(episodes), rows, interruptible)
            ]
        return [(run, scores) for run, scores in found if run]

    def score(
        self,
        model: Callable[[Microbatch], ModelOutputs],
        episodes: list[Episode],
        rows: list[int],
        interruptible: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Collective: log-probabilities and values (B, T) on every rank's host; 0 outside `rows` or if not given."""
        width = max(len(episode.tokens) - episode.start for episode in episodes)
        grids = torch.zeros(2, len(episodes), width)
        for run, scores in self.outputs(model, episodes, rows, interruptible):
            for grid, found in zip(grids, (scores.logprobs, scores.values), strict=True):
                if found is not None:
                    grid[run, : found.shape[1]] = found.to(grid)
        logprobs, values = self.world.sum(grids)
        return logprobs, values
