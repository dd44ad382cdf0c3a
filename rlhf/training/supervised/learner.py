"""Run a model over written examples, to measure it or to find its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, Literal

import torch
from torch import Tensor, nn

from rlhf.config.schema import SupervisedConfig
from rlhf.distributed.balance import even_share
from rlhf.distributed.world import World
from rlhf.models.actor_critic import Reference, Trainable
from rlhf.models.microbatch import ModelOutputs
from rlhf.tracking.progress import Progress
from rlhf.training.microbatches import MicrobatchRunner
from rlhf.training.supervised.batch import (
    Response,
    SupervisedBatch,
    SupervisedExample,
    balance_examples,
)
from rlhf.training.supervised.losses import ResponseTotals, StageLoss
from rlhf.utils.memory import memory_advice

_MEMORY_ADVICE = (
    "Lower update.microbatch_tokens, which does not change the result, or supervised.max_tokens."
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
    world: World
    progress: Progress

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
        accumulate = partial(self._backward_totals, batch, slopes.flatten()[batch.places].float())
        with self.progress.phase("update"), memory_advice(_MEMORY_ADVICE):
            model_totals = self.runner.retrying(accumulate, self.model.module.zero_grad)
        return self.loss(totals._replace(model=model_totals), self.config)

    def _backward_totals(self, batch: SupervisedBatch[Response], slopes: Tensor) -> Tensor:
        """Accumulate the gradient of this rank's totals times `slopes`, and return all totals."""
        local_totals = []
        for microbatch in self.runner.microbatches(batch.responses):
            loss_of = partial(self._linear_loss, slopes=slopes[microbatch.rows])
            outputs = self.runner.backward(self.model.wrapped, microbatch, loss_of)
            if microbatch.rows:
                local_totals.append((microbatch.rows, self._row_totals(outputs).detach()))
        return self._gather_totals(batch, local_totals)

    def _gather_totals(
        self, batch: SupervisedBatch[Response], local_totals: list[tuple[list[int], Tensor]]
    ) -> Tensor:
        """Return the totals of all responses, (N, K), given those of this rank's rows."""
        totals = torch.zeros_like(batch.lengths)
        for rows, row_totals in local_totals:
            totals.view(-1)[[batch.places[row] for row in rows]] = row_totals.to(totals)
        return self.world.sum(totals)

    def _linear_loss(self, outputs: ModelOutputs, slopes: Tensor) -> Tensor:
        return (self._row_totals(outputs) * slopes.to(self.world.device, non_blocking=True)).sum()

    def _row_totals(self, outputs: ModelOutputs) -> Tensor:
        return getattr(outputs, self.output).sum(-1, dtype=torch.float64)

    def _totals(self, batch: SupervisedBatch[Response], run_model: bool) -> ResponseTotals:
        model_totals = torch.zeros_like(batch.lengths)
        reference_totals = torch.zeros_like(batch.lengths)
        if run_model:
            with self.progress.phase("policy"):
                model_totals = self._score(self.model.module, batch)
        if self.reference is not None:
            with self.progress.phase("reference"), self.reference() as reference:
                reference_totals = self._score(reference, batch)
        return ResponseTotals(model_totals, reference_totals, batch.lengths, batch.margins)

    def _score(self, model: nn.Module, batch: SupervisedBatch[Response]) -> Tensor:
        with memory_advice(_MEMORY_ADVICE):
            results = self.runner.forward(model, batch.responses)
        local_totals = [(rows, self._row_totals(outputs)) for rows, outputs in results]
        return self._gather_totals(batch, local_totals)
