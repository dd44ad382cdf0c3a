"""Run a model over written examples, to measure it or to find its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, Literal, Protocol, TypeVar

import torch
from torch import Tensor, nn

from rlhf.config.schema import SupervisedConfig
from rlhf.distributed.world import World
from rlhf.models.actor_critic import Reference, Trainable
from rlhf.models.microbatch import ModelOutputs
from rlhf.tracking.progress import Progress
from rlhf.training.microbatches import MicrobatchRunner
from rlhf.training.supervised.losses import ResponseTotals, StageLoss
from rlhf.utils.memory import memory_advice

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
    world: World
    progress: Progress

    def measure(self, examples: Sequence[SupervisedExample[Response]]) -> dict[str, Tensor]:
        """Return the stage's metrics, (N,) each."""
        return self.loss(self._totals(examples, run_model=True), self.config)

    def backward(self, examples: Sequence[SupervisedExample[Response]]) -> dict[str, Tensor]:
        """Accumulate the gradient of the examples' mean loss, and return the metrics, (N,) each.

        The loss is first differentiated by each response's total, so the two responses of a pair
        need not share a microbatch or a rank.
        """
        # A demonstration's loss is linear in its total, so its slope needs no forward pass.
        has_pairs = len(examples[0].responses) > 1
        totals = self._totals(examples, run_model=has_pairs)
        totals.model.requires_grad_()
        mean_loss = self.loss(totals, self.config)["loss"].mean()
        (slopes,) = torch.autograd.grad(mean_loss, totals.model)
        accumulate = partial(self._backward_totals, _responses(examples), slopes.flatten().float())
        with self.progress.phase("update"), memory_advice(_MEMORY_ADVICE):
            model_totals = self.runner.retrying(accumulate, self.model.module.zero_grad)
        return self.loss(totals._replace(model=model_totals.view_as(slopes)), self.config)

    def _backward_totals(self, responses: list[Response], slopes: Tensor) -> Tensor:
        """Accumulate the gradient of `slopes @ totals`, and return the totals of all ranks."""
        local_totals = []
        for microbatch in self.runner.microbatches(responses, self.runner.deal(responses)):
            loss_of = partial(self._linear_loss, slopes=slopes[microbatch.rows])
            outputs = self.runner.backward(self.model.wrapped, microbatch, loss_of)
            if microbatch.rows:
                local_totals.append((microbatch.rows, self._row_totals(outputs).detach()))
        return self._gather_totals(local_totals, len(responses))

    def _gather_totals(self, local_totals: list[tuple[list[int], Tensor]], count: int) -> Tensor:
        """Return the totals of all responses, (count,), given those of this rank's rows."""
        totals = torch.zeros(count, dtype=torch.float64)
        for rows, row_totals in local_totals:
            totals[rows] = row_totals.to(totals)
        return self.world.sum(totals)

    def _linear_loss(self, outputs: ModelOutputs, slopes: Tensor) -> Tensor:
        return (self._row_totals(outputs) * slopes.to(self.world.device, non_blocking=True)).sum()

    def _row_totals(self, outputs: ModelOutputs) -> Tensor:
        return getattr(outputs, self.output).sum(-1, dtype=torch.float64)

    def _totals(
        self, examples: Sequence[SupervisedExample[Response]], run_model: bool
    ) -> ResponseTotals:
        responses = _responses(examples)
        lengths = torch.tensor([response.length for response in responses], dtype=torch.float64)
        lengths = lengths.view(len(examples), -1)
        model_totals = torch.zeros_like(lengths)
        reference_totals = torch.zeros_like(lengths)
        if run_model:
            with self.progress.phase("policy"):
                model_totals = self._score(self.model.module, responses).view_as(lengths)
        if self.reference is not None:
            with self.progress.phase("reference"), self.reference() as reference:
                reference_totals = self._score(reference, responses).view_as(lengths)
        margins = torch.tensor([example.margin for example in examples])
        return ResponseTotals(model_totals, reference_totals, lengths, margins)

    def _score(self, model: nn.Module, responses: list[Response]) -> Tensor:
        with memory_advice(_MEMORY_ADVICE):
            results = self.runner.forward(model, responses, self.runner.deal(responses))
        local_totals = [(rows, self._row_totals(outputs)) for rows, outputs in results]
        return self._gather_totals(local_totals, len(responses))


def _responses(examples: Sequence[SupervisedExample[Response]]) -> list[Response]:
    return [response for example in examples for response in example.responses]
