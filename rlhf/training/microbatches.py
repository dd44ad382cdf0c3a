"""Share samples out over the ranks and into microbatches, and run a model over them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.distributed.parallelize import accumulating
from rlhf.distributed.world import World
from rlhf.models.microbatch import ModelOutputs
from rlhf.models.precision import Precision
from rlhf.rollout.sources import Sample
from rlhf.tracking.progress import Progress
from rlhf.training.collator import Collator

Forward = Callable[[Any], ModelOutputs]


class LocalMicrobatch(NamedTuple):
    """One of this rank's microbatches.

    Attributes:
        rows: The samples that it holds. A filler has none: a rank runs one when it has no work
            left while others do, since DDP and sharded layers wait for every rank.
        inputs: What the model is called with.
        is_last: Whether no other follows.
    """

    rows: list[int]
    inputs: Any
    is_last: bool


class TokenScores(NamedTuple):
    """A model's outputs for a whole batch, (B, T) each. What it does not compute is 0."""

    logprobs: Tensor
    values: Tensor


def deal_to_ranks(costs: dict[int, int], num_ranks: int) -> list[list[int]]:
    """Give each rank consecutive rows of about the same total cost."""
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


@dataclass
class MicrobatchRunner(Generic[Sample]):
    """Runs models a microbatch at a time. Every rank must call each method, with the same samples.

    A method that is `interruptible` stops the run between two microbatches if a signal asks for it.
    """

    collator: Collator[Sample]
    precision: Precision
    world: World
    progress: Progress

    def microbatches(
        self, samples: Sequence[Sample], rows: list[int] | None = None, interruptible: bool = True
    ) -> Iterator[LocalMicrobatch]:
        """Yield this rank's part of `rows`, or of all the samples. All ranks get equally many."""
        if rows is None:
            rows = list(range(len(samples)))
        shares = deal_to_ranks(self.collator.costs(samples, rows), self.world.size)
        parts_by_rank = [self.collator.split(samples, share) for share in shares]
        count = max(map(len, parts_by_rank))
        parts = parts_by_rank[self.world.rank]
        fillers: list[list[int]] = [[]] * (count - len(parts))
        for index, part in enumerate(parts + fillers):
            if interruptible:
                self.world.stop_if_signalled()
            self.progress.advance(index, count)
            yield LocalMicrobatch(part, self.collator.collate(samples, part), index == count - 1)

    @torch.no_grad()
    def forward(
        self,
        model: Forward,
        samples: Sequence[Sample],
        rows: list[int] | None = None,
        interruptible: bool = True,
    ) -> list[tuple[list[int], ModelOutputs]]:
        """Return this rank's rows with their outputs, which stay on the device."""
        results = []
        with self.precision.autocast():
            for microbatch in self.microbatches(samples, rows, interruptible):
                outputs = model(microbatch.inputs)
                if microbatch.rows:
                    results.append((microbatch.rows, outputs))
        return results

    def score(
        self,
        model: Forward,
        samples: Sequence[Sample],
        rows: list[int] | None = None,
        interruptible: bool = True,
    ) -> TokenScores:
        """Return the outputs for all ranks' rows, on every host. They are 0 outside `rows`."""
        width = max(map(self.collator.width, samples))
        grids = torch.zeros(2, len(samples), width)
        for part, outputs in self.forward(model, samples, rows, interruptible):
            for grid, output in zip(grids, (outputs.logprobs, outputs.values), strict=True):
                if output is not None:
                    grid[part, : output.shape[1]] = output.to(grid)
        # Each row is 0 on all ranks but one, so adding them up gathers them.
        return TokenScores(*self.world.sum(grids))

    def backward(
        self,
        model: nn.Module,
        microbatch: LocalMicrobatch,
        loss_of: Callable[[ModelOutputs], Tensor],
        **options: Any,
    ) -> ModelOutputs:
        """Add one microbatch's gradient to a model's, and return the model's outputs.

        `loss_of` gives the microbatch's part of a loss that spans all ranks. `options` go to the
        model.
        """
        with accumulating(model, microbatch.is_last):
            with self.precision.autocast():
                outputs = model(microbatch.inputs, **options)
            # The ranks' gradients are about to be averaged, and we want their sum.
            (loss_of(outputs) * self.world.size).backward()
        return outputs
