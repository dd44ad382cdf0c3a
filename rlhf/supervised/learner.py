"""Run a model over written examples, to measure it or to find its gradient."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeVar

import torch
from torch import Tensor, nn

from rlhf.config.schema import SupervisedConfig
from rlhf.core.microbatches import MicrobatchRunner, zero_loss
from rlhf.distributed.parallelize import accumulating
from rlhf.distributed.sharing import even_share
from rlhf.distributed.world import World
from rlhf.models.actor_critic import Reference, Trainable
from rlhf.models.layouts.microbatch import ModelOutputs
from rlhf.supervised.losses import ResponseTotals, StageLoss
from rlhf.utils.devices import memory_advice

_MEMORY_ADVICE = (
    "Lower update.microbatch_tokens, which does not change the result, or supervised.max_tokens."
)


class WrittenResponse(Protocol):
    @property
    def length(self) -> int:
        """The number of its actions."""


Response = TypeVar("Response", bound=WrittenResponse)
Response_co = TypeVar("Response_co", bound=WrittenResponse, covariant=True)


class SupervisedExample(Protocol[Response_co]):
    @property
    def responses(self) -> Sequence[Response_co]:
        """One demonstration, or the chosen and the rejected response."""

    @property
    def margin(self) -> float:
        """By how much the chosen response should win."""


@dataclass(frozen=True)
class SupervisedBatch(Generic[Response]):
    """N examples of K responses each, over all ranks.

    Attributes:
        responses: The ones that this rank runs.
        places: Where each of those lies among all N x K.
        lengths: (N, K), the number of each response's actions.
        margins: (N,).
    """

    responses: list[Response]
    places: list[int]
    lengths: Tensor
    margins: Tensor


def balance_examples(
    examples: Sequence[SupervisedExample[Response]],
    runner: MicrobatchRunner[Response],
    world: World,
) -> SupervisedBatch[Response]:
    """Make a batch of all ranks' examples, and even out their work. Every rank must call this."""
    local_lengths = [[response.length for response in example.responses] for example in examples]
    lengths = world.gather(local_lengths)
    margins = world.gather([example.margin for example in examples])
    first_place = sum(map(len, itertools.chain(*lengths[: world.rank])))

    responses = [response for example in examples for response in example.responses]
    destinations = runner.destinations(responses, list(range(len(responses))))
    outgoing = defaultdict(list)
    for row, response in enumerate(responses):
        outgoing[destinations[row]].append((first_place + row, response))
    received = list(itertools.chain(*world.exchange(outgoing)))
    return SupervisedBatch(
        responses=[response for _, response in received],
        places=[place for place, _ in received],
        lengths=torch.tensor(list(itertools.chain(*lengths)), dtype=torch.float64),
        margins=torch.tensor(list(itertools.chain(*margins))),
    )


@dataclass
class Learner(Generic[Response]):
    """Applies a stage's loss to N examples. Every rank must call each method.

    Attributes:
        output: Which of the model's outputs is added up over a response. It is the
            log-probabilities of a policy, and the values of a reward model.
    """

    model: Trainable
    output: Literal["logprobs", "values"]
    reference: Reference | None
    loss: StageLoss
    config: SupervisedConfig
    runner: MicrobatchRunner[Response]

    @property
    def world(self) -> World:
        return self.runner.world

    def share(self, indices: Sequence[int]) -> Sequence[int]:
        """Return the part of some examples' indices that this rank is to read."""
        return indices[even_share(len(indices), self.world.rank, self.world.size)]

    def batch(self, examples: Sequence[SupervisedExample[Response]]) -> SupervisedBatch[Response]:
        """Return the batch of all ranks' examples, given this rank's."""
        return balance_examples(examples, self.runner, self.world)

    def measure(self, batch: SupervisedBatch[Response]) -> dict[str, Tensor]:
        """Return the stage's metrics, (N,) each."""
        return self.loss(self._totals(batch, run_model=True), self.config)

    def backward(self, batch: SupervisedBatch[Response]) -> dict[str, Tensor]:
        """Accumulate the gradient of the examples' mean loss, and return the metrics, (N,) each.

        The loss is first differentiated by each response's total, so the two responses of a pair
        need not share a microbatch or a rank.
        """
        # A demonstration's loss is linear in its total, so its slope needs no forward pass.
        has_pairs = batch.lengths.shape[1] > 1
        totals = self._totals(batch, run_model=has_pairs)
        totals.model.requires_grad_()
        mean_loss = self.loss(totals, self.config)["loss"].mean()
        (slopes,) = torch.autograd.grad(mean_loss, totals.model)
        slopes = slopes.flatten()[batch.places].float()
        with self.world.phase("update"), memory_advice(_MEMORY_ADVICE):
            for attempt in self.runner.gradient_attempts(self.model.module.parameters()):
                with attempt:
                    model_totals = self._backward_totals(batch, slopes)
        return self.loss(totals._replace(model=model_totals), self.config)

    def _backward_totals(self, batch: SupervisedBatch[Response], slopes: Tensor) -> Tensor:
        """Accumulate the gradient of this rank's totals times `slopes`, and return all totals."""
        runner, network = self.runner, self.model.wrapped
        local_totals = []
        for microbatch in runner.microbatches(batch.responses):
            with accumulating(network, microbatch.is_last):
                outputs = runner.forward(network, microbatch)
                if not microbatch.rows:
                    runner.backward(zero_loss(outputs))
                    continue
                totals = self._row_totals(outputs)
                own_slopes = slopes[microbatch.rows].to(self.world.device, non_blocking=True)
                runner.backward((totals * own_slopes).sum())
            local_totals.append((microbatch.rows, totals.detach()))
        return self._gather_totals(batch, local_totals)

    def _gather_totals(
        self, batch: SupervisedBatch[Response], local_totals: list[tuple[list[int], Tensor]]
    ) -> Tensor:
        """Return the totals of all responses, (N, K), given those of this rank's rows."""
        totals = torch.zeros_like(batch.lengths)
        for rows, row_totals in local_totals:
            totals.view(-1)[[batch.places[row] for row in rows]] = row_totals.to(totals)
        return self.world.sum(totals)

    def _row_totals(self, outputs: ModelOutputs) -> Tensor:
        return getattr(outputs, self.output).sum(-1, dtype=torch.float64)

    def _totals(self, batch: SupervisedBatch[Response], run_model: bool) -> ResponseTotals:
        model_totals = torch.zeros_like(batch.lengths)
        reference_totals = torch.zeros_like(batch.lengths)
        if run_model:
            with self.world.phase("policy"):
                model_totals = self._score(self.model.module, batch)
        if self.reference is not None:
            with self.world.phase("reference"), self.reference() as reference:
                reference_totals = self._score(reference, batch)
        return ResponseTotals(model_totals, reference_totals, batch.lengths, batch.margins)

    def _score(self, model: nn.Module, batch: SupervisedBatch[Response]) -> Tensor:
        with memory_advice(_MEMORY_ADVICE):
            results = self.runner.infer(model, batch.responses)
        local_totals = [(rows, self._row_totals(outputs)) for rows, outputs in results]
        return self._gather_totals(batch, local_totals)
