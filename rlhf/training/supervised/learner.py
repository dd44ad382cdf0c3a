"""Run a model over examples, to measure it or to find its gradient."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlhf.config.schema import SupervisedConfig
from rlhf.data.episode import Episode
from rlhf.data.examples import Example
from rlhf.training.microbatches import MicrobatchRunner
from rlhf.training.supervised.losses import Outputs, StageLoss
from rlhf.utils.memory import memory_advice


@dataclass
class Learner:
    """Every method is collective."""

    model: nn.Module  # a `Policy`, or for a reward model a `Critic`
    runner: nn.Module  # the same, to be called when gradients are wanted
    reference: Callable[[], AbstractContextManager[nn.Module]] | None
    loss: StageLoss
    options: SupervisedConfig
    passes: MicrobatchRunner

    def measure(self, examples: list[Example]) -> dict[str, Tensor]:
        """The stage's metrics, (N,) each."""
        return self.loss(self._outputs(examples, run_model=True), self.options)

    def backward(self, examples: list[Example]) -> dict[str, Tensor]:
        """Accumulate the gradient of the batch's loss, and return its metrics.

        The loss is first differentiated by each response's total, so that a pair need not share a microbatch or a
        rank. A demonstration's slope is a constant, and needs no pass to find it.
        """
        world, episodes = self.passes.world, _episodes(examples)
        outputs = self._outputs(examples, run_model=len(episodes) > len(examples))
        (slopes,) = torch.autograd.grad(
            self.loss(outputs._replace(totals=outputs.totals.requires_grad_()), self.options)[
                "loss"
            ].mean(),
            outputs.totals,
        )
        # Times the ranks, whose gradients are about to be averaged.
        slopes, found = (slopes.flatten() * world.size).float(), []
        with self.passes.progress.phase("update"), memory_advice(_ADVICE):
            for run, microbatch, is_last in self.passes.microbatches(
                episodes, list(range(len(episodes))), True
            ):
                own = (slopes[run] if run else torch.zeros(1)).to(world.device, non_blocking=True)
                with world.accumulating(self.runner, is_last):
                    with world.autocast():
                        scores = self.runner(microbatch)
                    totals = (scores.values if scores.logprobs is None else scores.logprobs).sum(-1)
                    (totals * own).sum().backward()
                found.append((run, totals.detach()))
            whole = torch.zeros(len(episodes), dtype=torch.float64)
            for run, totals in found:
                whole[run] = totals[: len(run)].to(whole)
        return self.loss(
            outputs._replace(totals=world.sum(whole).view(len(examples), -1)), self.options
        )

    def _outputs(self, examples: list[Example], run_model: bool) -> Outputs:
        episodes, phase = _episodes(examples), self.passes.progress.phase
        lengths = torch.tensor([episode.length for episode in episodes], dtype=torch.float64).view(
            len(examples), -1
        )

        def totals_of(model: nn.Module) -> Tensor:
            with memory_advice(_ADVICE):
                logprobs, values = self.passes.score(model, episodes, list(range(len(episodes))))
            return (logprobs + values).double().sum(-1).view_as(lengths)

        totals, reference = torch.zeros_like(lengths), torch.zeros_like(lengths)
        if run_model:
            with phase("policy"):
                totals = totals_of(self.model)
        if self.reference is not None:
            with phase("reference"), self.reference() as model:
                reference = totals_of(model)
        return Outputs(
            totals, reference, lengths, torch.tensor([example.margin for example in examples])
        )


_ADVICE = (
    "Lower update.microbatch_tokens, which does not change the result, or supervised.max_tokens."
)


def _episodes(examples: list[Example]) -> list[Episode]:
    return [episode for example in examples for episode in example.episodes]
