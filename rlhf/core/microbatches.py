"""Share samples out over the ranks and into microbatches, and run a model over them."""

import bisect
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from rlhf.core.collators import Collator, ContextCollator, EpisodeCollator, PaddedCollator, Sample
from rlhf.core.loss_scale import MAX_TRIES, LossScale
from rlhf.core.ragged import Spans
from rlhf.data.episode import Episode
from rlhf.distributed.context import ContextGroup
from rlhf.distributed.sharing import deal_to_ranks, rebalance
from rlhf.distributed.tensors import local_shard, total_norm
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.kernels.foreach import scale_all
from rlhf.models.capabilities import Capabilities
from rlhf.models.layouts.context_parallel import MicrobatchSlice
from rlhf.models.layouts.microbatch import ModelOutputs
from rlhf.models.loading.loader import ModelLoader
from rlhf.models.precision import Precision
from rlhf.utils.devices import is_out_of_memory

logger = logging.getLogger(__name__)

Forward = Callable[..., ModelOutputs]

_SMALLEST_BUDGET = 16
_BUDGET_SHARES = 64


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
    """A model's outputs for rows laid end to end, (N,) each. What it does not compute is 0.

    Any `states` are left by microbatch: its rows, and the states before their actions.
    """

    logprobs: Tensor
    values: Tensor
    states: list[tuple[list[int], Tensor]]

    @classmethod
    def zeros(cls, size: int) -> "TokenScores":
        return cls(torch.zeros(size), torch.zeros(size), [])


@dataclass
class _Attempt:
    """A block that is given up if memory runs out in it, and `can_fail`."""

    can_fail: bool
    has_failed: bool = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> bool:
        if isinstance(error, RuntimeError | MemoryError):
            self.has_failed = self.can_fail and is_out_of_memory(error)
        return self.has_failed


@dataclass
class MicrobatchRunner(Generic[Sample]):
    """Runs models a microbatch at a time. Every rank must call each method, with its own samples.

    `rows` picks some of those samples, and None means all of them. A method that is `interruptible`
    stops the run between two microbatches if a signal asks for it.

    Attributes:
        can_retry: Whether a pass that ran out of memory can be given up. Other ranks would be left
            inside a collective, and a sharded model half gathered.
        is_auto: Whether the microbatch has yet to be sized to the free memory.
        loss_scale: Multiplies each loss in fp16, and is None in other precisions.
        evens_out: Whether each microbatch waits for those of the other ranks, as sharded ones do.
    """

    collator: Collator[Sample]
    precision: Precision
    world: World
    can_retry: bool = False
    is_auto: bool = False
    loss_scale: LossScale | None = None
    evens_out: bool = False

    def __post_init__(self) -> None:
        if self.precision.name == "fp16":
            self.loss_scale = self.loss_scale or LossScale()

    def set_token_budget(self, num_tokens: int) -> None:
        """Change the most tokens in a microbatch. Every rank must choose the same number."""
        if self.collator.token_budget == 0:  # the model takes only one sequence at a time
            return
        self.collator = replace(self.collator, token_budget=num_tokens)  # type: ignore[type-var]

    def attempts(self, undo: Callable[[], None] = lambda: None) -> Iterator[_Attempt]:
        """Yield a block to work in. If memory runs out there, halve the microbatch and retry."""
        while True:
            can_halve = self.can_retry and self.collator.token_budget >= 2 * _SMALLEST_BUDGET
            attempt = _Attempt(can_halve)
            yield attempt
            if not attempt.has_failed:
                return
            undo()
            self.set_token_budget(self.collator.token_budget // 2)
            logger.warning(
                "Memory ran out. The run goes on with %d tokens a microbatch, which gives the same "
                "result.",
                self.collator.token_budget,
            )

    def gradient_attempts(self, parameters: Iterable[Tensor]) -> Iterator[_Attempt]:
        """Yield a block that adds up the parameters' gradients, until those are whole and unscaled.

        In fp16 an overflow repeats the block at a lower scale, so no update is lost to it.
        """
        weights, scale = list(parameters), self.loss_scale

        def discard() -> None:
            for weight in weights:
                weight.grad = None

        if scale is None:
            yield from self.attempts(discard)
            return
        first_value = scale.value
        for _ in range(MAX_TRIES):
            discard()
            yield from self.attempts(discard)
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            if not gradients:
                return
            scale_all([local_shard(gradient) for gradient in gradients], 1 / scale.value)
            if math.isfinite(total_norm(gradients).item()):  # the same on every rank
                scale.count_step()
                return
            scale.shrink()
        scale.value = first_value  # It was not to blame. The optimiser skips this gradient.

    def deal(self, samples: Sequence[Sample]) -> list[int]:
        """Return this rank's rows among samples that every rank holds."""
        costs = self.collator.costs(samples, list(range(len(samples))))
        return deal_to_ranks(costs, self.world.size)[self.world.rank]

    def longest(self, samples: Sequence[Sample]) -> int:
        """Return the most tokens that any rank's sample costs alone, if sizing still needs that."""
        if not self.is_auto:
            return 0
        costs = [self.collator.costs(samples, [row])[row] for row in range(len(samples))]
        return max(self.world.gather(max(costs, default=0))) + 1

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
        rows = list(self.collator.costs(samples, rows))
        parts = self.collator.split(samples, rows)
        count = max(self.world.gather(len(parts)))
        if self.evens_out and count > 1:
            parts = split_evenly(self.collator, samples, rows, count)
        fillers: list[list[int]] = [[]] * (count - len(parts))
        for index, part in enumerate(parts + fillers):
            if interruptible:
                self.world.stop_if_signalled()
            self.world.progress.advance(index, count)
            yield LocalMicrobatch(part, self.collator.collate(samples, part), index == count - 1)

    def forward(
        self, network: Forward, microbatch: LocalMicrobatch, **options: Any
    ) -> ModelOutputs:
        """Return a network's outputs for this rank's rows, even if others share their pack."""
        inputs = microbatch.inputs
        with self.precision.autocast():
            outputs = network(inputs, **options)
            return inputs.own_outputs(outputs) if isinstance(inputs, MicrobatchSlice) else outputs

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of this rank's part of a loss that spans all ranks."""
        # The ranks' gradients are about to be averaged, and we want their sum.
        (loss * (self.world.size * (self.loss_scale.value if self.loss_scale else 1))).backward()

    @torch.no_grad()
    def infer(
        self,
        network: Forward,
        samples: Sequence[Sample],
        rows: list[int] | None = None,
        interruptible: bool = True,
        **options: Any,
    ) -> list[tuple[list[int], ModelOutputs]]:
        """Return this rank's rows with their outputs, which stay on the device."""
        for attempt in self.attempts():
            results = []
            # Within one autocast, a weight is rounded once for all the microbatches.
            with attempt, self.precision.autocast():
                for microbatch in self.microbatches(samples, rows, interruptible):
                    outputs = self.forward(network, microbatch, **options)
                    if outputs.states is not None:  # A rollout's would crowd the device.
                        outputs = outputs._replace(states=outputs.states.cpu())
                    if microbatch.rows:
                        results.append((microbatch.rows, outputs))
        return results

    def score(
        self,
        network: Forward,
        samples: Sequence[Sample],
        rows: list[int] | None = None,
        interruptible: bool = True,
        **options: Any,
    ) -> TokenScores:
        """Return the outputs for all of this rank's samples, on the host, and 0 outside `rows`."""
        spans = Spans([self.collator.width(sample) for sample in samples])
        scores = TokenScores.zeros(spans.total)
        for part, outputs in self.infer(network, samples, rows, interruptible, **options):
            for flat, grid in zip(scores[:2], (outputs.logprobs, outputs.values), strict=True):
                if grid is not None:
                    flat[spans.positions(part)] = grid.to(flat)[spans.cells(part, grid.shape[1])]
            if outputs.states is not None:
                scores.states.append((part, outputs.states))
        return scores


def split_evenly(
    collator: Any, samples: Sequence[Sample], rows: list[int], count: int
) -> list[list[int]]:
    """Cut rows that fit in `count` microbatches into ones of about one size, the largest first."""

    def split(share: int) -> list[list[int]]:
        budget = collator.token_budget * share // _BUDGET_SHARES
        return replace(collator, token_budget=budget).split(samples, rows)

    # This finds the least budget that needs no more microbatches. The whole one is known to do.
    shares = range(1, _BUDGET_SHARES)
    share = 1 + bisect.bisect_left(shares, True, key=lambda share: len(split(share)) <= count)
    return sorted(split(share), key=lambda part: -sum(collator.costs(samples, part).values()))


def zero_loss(outputs: ModelOutputs) -> Tensor:
    """Return a filler's loss, which reaches every parameter behind the outputs and changes none."""
    sums = [grid.sum() for grid in (outputs.logprobs, outputs.values) if grid is not None]
    return torch.stack(sums).sum() * 0


def episode_runner(
    models: Sequence[Capabilities], loader: ModelLoader
) -> MicrobatchRunner[Episode]:
    """Return the runner of a language model, whose microbatches suit all the `models`."""
    world, layout, budget = loader.world, loader.layout, loader.token_budget
    can_pack = all(model.packing for model in models)
    if layout.context > 1 and (any(model.is_recurrent for model in models) or not can_pack):
        raise UserError(
            "parallel.context needs the fast path and no recurrent layers, so it cannot serve this "
            "model. Set it to 1."
        )
    collator: Collator[Episode]
    if not can_pack:
        can_pad = all(model.padding for model in models)
        collator = PaddedCollator(budget if can_pad else 0, world.device)
    elif layout.context > 1:
        group = ContextGroup.join(layout.context, world, layout.timeout_seconds)
        collator = ContextCollator(budget, world.device, group=group, world=world)
    else:
        collator = EpisodeCollator(budget, world.device)
    can_retry = world.size == 1 and layout.mode != "fsdp2"
    # Ranks that share their packs fill them together.
    evens_out = world.size > 1 and layout.mode == "fsdp2" and layout.context == 1
    is_auto = loader.update.is_auto
    return MicrobatchRunner(
        collator, loader.precision, world, can_retry, is_auto, evens_out=evens_out
    )
