"""Share samples out over the ranks and into microbatches, and run a model over them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from rlhf.distributed.balance import deal_to_ranks, rebalance
from rlhf.distributed.parallelize import accumulating
from rlhf.distributed.world import World
from rlhf.models.context_parallel import MicrobatchSlice
from rlhf.models.microbatch import ModelOutputs
from rlhf.models.precision import Precision
from rlhf.rollout.sources import Sample
from rlhf.tracking.progress import Progress
from rlhf.training.collator import Collator
from rlhf.training.ragged import Spans
from rlhf.utils.memory import is_out_of_memory

logger = logging.getLogger(__name__)

T = TypeVar("T")
Forward = Callable[..., ModelOutputs]

_SMALLEST_BUDGET = 16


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
    """A model's outputs for rows laid end to end, (N,) each. What it does not compute is 0."""

    logprobs: Tensor
    values: Tensor


@dataclass
class MicrobatchRunner(Generic[Sample]):
    """Runs models a microbatch at a time. Every rank must call each method, with its own samples.

    `rows` picks some of those samples, and None means all of them. A method that is `interruptible`
    stops the run between two microbatches if a signal asks for it.

    Attributes:
        can_retry: Whether a pass that ran out of memory can be given up. Other ranks would be left
            inside a collective, and a sharded model half gathered.
    """

    collator: Collator[Sample]
    precision: Precision
    world: World
    progress: Progress
    can_retry: bool = False

    def set_token_budget(self, num_tokens: int) -> None:
        """Change the most tokens in a microbatch. Every rank must choose the same number."""
        if self.collator.token_budget == 0:  # the model takes only one sequence at a time
            return
        self.collator = replace(self.collator, token_budget=num_tokens)  # type: ignore[type-var]

    def retrying(self, work: Callable[[], T], undo: Callable[[], None] = lambda: None) -> T:
        """Do `work`, and whenever memory runs out, `undo` it and try with half the microbatch."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                can_halve = self.can_retry and self.collator.token_budget >= 2 * _SMALLEST_BUDGET
                if not (can_halve and is_out_of_memory(error)):
                    raise
            # Only now has the traceback let go of the activations.
            undo()
            self.set_token_budget(self.collator.token_budget // 2)
            logger.warning(
                "Memory ran out. The run goes on with %d tokens a microbatch, which gives the same "
                "result.",
                self.collator.token_budget,
            )

    def deal(self, samples: Sequence[Sample]) -> list[int]:
        """Return this rank's rows among samples that every rank holds."""
        costs = self.collator.costs(samples, list(range(len(samples))))
        return deal_to_ranks(costs, self.world.size)[self.world.rank]

    def destinations(self, samples: Sequence[Sample], rows: list[int]) -> dict[int, int]:
        """Return the rank that should run each of `rows`, so that all have about equal work."""
        costs = self.collator.costs(samples, rows)
        costs_by_rank = self.world.gather(list(costs.values()))
        return dict(zip(costs, rebalance(costs_by_rank)[self.world.rank], strict=True))

    def microbatches(
        self, samples: Sequence[Sample], rows: list[int] | None = None, interruptible: bool = True
    ) -> Iterator[LocalMicrobatch]:
        """Yield the microbatches of this rank's rows. All ranks get equally many."""
        if rows is None:
            rows = list(range(len(samples)))
        parts = self.collator.split(samples, list(self.collator.costs(samples, rows)))
        count = max(self.world.gather(len(parts)))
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

        def run_all() -> list[tuple[list[int], ModelOutputs]]:
            results = []
            with self.precision.autocast():
                for microbatch in self.microbatches(samples, rows, interruptible):
                    outputs = _run(model, microbatch.inputs)
                    if microbatch.rows:
                        results.append((microbatch.rows, outputs))
            return results

        return self.retrying(run_all)

    def score(
        self,
        model: Forward,
        samples: Sequence[Sample],
        rows: list[int] | None = None,
        interruptible: bool = True,
    ) -> TokenScores:
        """Return the outputs for all of this rank's samples, on the host, and 0 outside `rows`."""
        spans = Spans([self.collator.width(sample) for sample in samples])
        scores = TokenScores(torch.zeros(spans.total), torch.zeros(spans.total))
        for part, outputs in self.forward(model, samples, rows, interruptible):
            for flat, grid in zip(scores, (outputs.logprobs, outputs.values), strict=True):
                if grid is not None:
                    flat[spans.positions(part)] = grid.to(flat)[spans.cells(part, grid.shape[1])]
        return scores

    def backward(
        self,
        model: nn.Module,
        microbatch: LocalMicrobatch,
        loss_of: Callable[[ModelOutputs], Tensor],
        **options: Any,
    ) -> ModelOutputs:
        """Add one microbatch's gradient to a model's, and return the model's outputs.

        `loss_of` gives the microbatch's part of a loss that spans all ranks, and is not called
        for a filler. `options` go to the model.
        """
        with accumulating(model, microbatch.is_last):
            with self.precision.autocast():
                outputs = _run(model, microbatch.inputs, **options)
            loss = loss_of(outputs) if microbatch.rows else _zero_loss(outputs)
            # The ranks' gradients are about to be averaged, and we want their sum.
            (loss * self.world.size).backward()
        return outputs


def _run(model: Forward, inputs: Any, **options: Any) -> ModelOutputs:
    """Return the model's outputs for this rank's rows, even if other ranks share their pack."""
    outputs = model(inputs, **options)
    return inputs.own_outputs(outputs) if isinstance(inputs, MicrobatchSlice) else outputs


def _zero_loss(outputs: ModelOutputs) -> Tensor:
    """Return a loss that reaches every parameter behind the outputs, and changes none."""
    sums = [grid.sum() for grid in (outputs.logprobs, outputs.values) if grid is not None]
    return torch.stack(sums).sum() * 0
