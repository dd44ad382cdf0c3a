"""Epochs x minibatches x microbatches over one rollout."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor, nn

from rlhf.algorithms import Batch, aggregation_weights
from rlhf.algorithms.masked import select
from rlhf.data.episode import Episode
from rlhf.distributed.metrics import MetricAccumulator
from rlhf.training.microbatches import MicrobatchRunner
from rlhf.training.objective import Objective
from rlhf.training.optimizer import Optimizer
from rlhf.utils.memory import memory_advice
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

_ADVICE = (
    "Lower update.microbatch_tokens, which does not change the result. If that is not enough, set "
    "model.activation_checkpointing=true, model.lora.rank or parallel.mode=fsdp2."
)


class Learners(Protocol):
    @property
    def policy(self) -> nn.Module: ...

    @property
    def policy_runner(self) -> nn.Module: ...

    @property
    def critic_runner(self) -> nn.Module | None: ...


@dataclass
class Updater:
    models: Learners
    optimizer: Optimizer
    passes: MicrobatchRunner
    objective: Objective
    weights_updated: bool = False  # the weights have changed in an update that is not over yet

    def update(
        self, batch: Batch, episodes: list[Episode], step: int, kl_coef: float
    ) -> dict[str, float]:
        """Collective: train on the batch, and return the metrics."""
        config, world = self.objective.config, self.passes.world
        warms_up = self.objective.advantage.needs_critic and step <= config.critic.warmup_steps
        metrics = self.optimizer.schedule(step) | {"update/steps": 0, "update/skipped": 0}
        tally, norms, gaps = (
            MetricAccumulator(),
            defaultdict(list),
            [torch.zeros((), device=world.device)],
        )
        with self.passes.progress.phase("update"), memory_advice(_ADVICE):
            for rows in self._minibatches(batch, step):
                seen = MetricAccumulator()
                gaps += self._backward(
                    batch.take(rows), [episodes[row] for row in rows], kl_coef, warms_up, seen
                )
                tally.extend(seen)
                limit = config.update.target_kl
                if (
                    limit is not None
                    and seen.means(world).get("policy/approx_kl", 0.0) > 1.5 * limit
                ):
                    self.optimizer.discard_gradients()
                    break
                found = self.optimizer.step()
                self.weights_updated |= found is not None
                metrics["update/skipped" if found is None else "update/steps"] += 1
                for role, norm in (found or {}).items():
                    norms[f"{role}/grad_norm"].append(norm)
                if found is None:
                    logger.warning(
                        "Step %d: a gradient was not finite, so that update was skipped.", step
                    )
                if self.optimizer.skipped_in_a_row >= config.update.max_skipped:
                    break
            metrics["policy/logprob_gap"] = max(world.gather(torch.stack(gaps).max().item()))
            metrics |= tally.means(world) | {name: fmean(values) for name, values in norms.items()}
        self.weights_updated = False
        return metrics

    def _minibatches(self, batch: Batch, step: int) -> Iterator[list[int]]:
        """Groups are shuffled, not responses, so that a minibatch computes each of its prompts once."""
        config = self.objective.config
        groups = batch.groups.tolist()
        members = [
            list(rows) for _, rows in itertools.groupby(range(len(groups)), groups.__getitem__)
        ]
        for epoch in range(config.update.epochs):
            generator = torch.Generator().manual_seed(
                derive_seed(config.run.seed, "minibatches", step, epoch)
            )
            units = [
                members[index]
                for index in torch.randperm(len(members), generator=generator).tolist()
            ]
            if not self.objective.loss.needs_groups:
                units = [[row] for group in units for row in group]
            for part in torch.arange(len(units)).tensor_split(config.update.minibatches):
                rows = [row for index in part.tolist() for row in units[index]]
                if batch.mask[rows].any():  # or Adam's momentum alone would move the weights
                    yield rows

    def _backward(
        self,
        batch: Batch,
        episodes: list[Episode],
        kl_coef: float,
        warms_up: bool,
        tally: MetricAccumulator,
    ) -> list[Tensor]:
        """Accumulate one minibatch's gradient. Returns gaps to the sampler, until the weights first move."""
        config, world = self.objective.config, self.passes.world
        rows = batch.mask.any(-1).nonzero()[:, 0].tolist()
        if self.objective.loss.prepares and not warms_up:
            logprobs = batch.old_logprobs
            if self.weights_updated:
                current, _ = self.passes.score(
                    self.models.policy, episodes, rows, interruptible=False
                )
                logprobs = nn.functional.pad(current, (0, logprobs.shape[1] - current.shape[1]))
            batch = self.objective.prepare(logprobs, batch)
        weights = aggregation_weights(
            batch.mask,
            config.algorithm.aggregation,
            config.rollout.max_new_tokens,
            batch.episode_shares,
        ).float()
        tokens = int(batch.mask.sum())

        gaps = []
        for run, microbatch, is_last in self.passes.microbatches(
            episodes, rows, interruptible=not self.weights_updated
        ):
            part, part_weights = (
                batch.take(run or [0], microbatch.width),
                weights[run or [0], : microbatch.width],
            )
            if not run:
                part, part_weights = (
                    replace(part, mask=torch.zeros_like(part.mask)),
                    torch.zeros_like(part_weights),
                )
            part, part_weights = (
                part.to(world.device),
                part_weights.to(world.device, non_blocking=True),
            )
            # One model at a time, so that only one's activations are held.
            for model, forward in self._learners(warms_up):
                with world.accumulating(model, is_last):
                    with world.autocast():
                        scores = forward(microbatch)
                    if scores.logprobs is not None and not self.weights_updated:
                        part = replace(part, old_logprobs=scores.logprobs.detach())
                        gaps.append(
                            select(part.old_logprobs - part.sampler_logprobs, part.mask).abs().max()
                        )
                    # The weights already span all ranks, whose gradients are about to be averaged.
                    (
                        self.objective(scores, part, part_weights, tokens, kl_coef, tally)
                        * world.size
                    ).backward()
        return gaps

    def _learners(self, warms_up: bool) -> Iterator[tuple[nn.Module, partial]]:
        policy, critic = self.models.policy_runner, self.models.critic_runner
        if not warms_up or critic is None:
            rewards_entropy = self.objective.config.algorithm.entropy_coef > 0
            yield policy, partial(policy, logprobs=not warms_up, entropy_gradient=rewards_entropy)
        if critic is not None:
            yield critic, partial(critic)
