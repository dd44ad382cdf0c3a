"""The update on one rollout: epochs of minibatches, each accumulated over microbatches.

A minibatch is one optimiser step. A microbatch is the part of it that one forward pass takes.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any, Generic

import torch
from torch import Tensor

from rlhf.algorithms import Batch, Clip, Loss
from rlhf.algorithms.masked import select
from rlhf.checkpoint.tensors import StoredTensor
from rlhf.config.schema import AlgorithmConfig, CriticConfig, OptimConfig, UpdateConfig
from rlhf.config.schema.option import section
from rlhf.core.collators import Sample
from rlhf.core.experience import Experience, as_drawn
from rlhf.core.generator import Generator
from rlhf.core.kl import KL
from rlhf.core.microbatches import zero_loss
from rlhf.core.objective import Objective
from rlhf.core.optimizer import Optimizer, ParameterGroup
from rlhf.core.policy import BasePolicy, Policy
from rlhf.core.ragged import RaggedBatch
from rlhf.core.rate import AutoRate, Probe
from rlhf.core.sizing import fit_to_memory
from rlhf.distributed.parallelize import accumulating
from rlhf.distributed.sharing import MetricAccumulator
from rlhf.errors import UserError, refuse_first
from rlhf.models.layouts.microbatch import ModelOutputs
from rlhf.tracking.diagnosis import WINDOW
from rlhf.utils.devices import memory_advice
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

_MEMORY_ADVICE = (
    "Lower update.microbatch_tokens, which changes the result only by rounding. If that is not "
    "enough, set model.activation_checkpointing=true, model.lora.rank or parallel.mode=fsdp2."
)
# The others say what the critic is, which `Policy.load` has decided.
_CRITIC_KEYS = ("lr", "coef", "clip", "huber_delta", "warmup_steps")
_ASSUMED_STEPS = 100
_HEAD_LR = 1e-3
_SEPARATE_CRITIC_LR = 1e-5
# The updates of a step end when `policy/approx_kl` passes this multiple of `update.target_kl`.
_TARGET_KL_MARGIN = 1.5


class Updater(Generic[Sample]):
    """Trains a policy, and its critic if it has one. Every rank must make one.

    The keywords mean what the config's keys of the same names do.

    Args:
        policy: The policy.
        loss: The policy's loss. None means `Clip()`.
        kl: The KL penalty that `make_experience` is given. None means no penalty.
        lr: The policy's learning rate, or `auto`. None means that of `optim`, which is `auto`.
        epochs: The passes over each experience.
        minibatches: The optimiser steps in each pass.
        target_kl: Ends the passes early once the policy has moved this far.
        max_skipped: Ends them after this many gradients in a row that are not finite.
        aggregation: How tokens are weighted. None means the loss's own mode, or `token_mean`.
        entropy_coef: The weight of the entropy bonus.
        algorithm: The `correction` keys of that section, for stale samples.
        critic: Keys of that section, such as `{"lr": 1e-4, "clip": None}`.
        optim: Keys of that section, such as `{"schedule": "linear", "weight_decay": 0.01}`.
        steps: The number of updates in the run, which a schedule needs. `auto` plans for 100
            if it is not told.
        seed: Decides the order of the minibatches.

    Example:
        ```python
        updater = rlhf.Updater(policy, Clip(), kl, lr=1e-5, epochs=2, minibatches=2)
        metrics = updater.update(experience)
        ```
    """

    def __init__(
        self,
        policy: BasePolicy[Sample],
        loss: Loss | None = None,
        kl: KL | None = None,
        *,
        lr: float | str | None = None,
        epochs: int = UpdateConfig.epochs,
        minibatches: int = UpdateConfig.minibatches,
        target_kl: float | None = None,
        max_skipped: int = UpdateConfig.max_skipped,
        aggregation: str | None = None,
        entropy_coef: float | None = None,
        algorithm: AlgorithmConfig | Mapping[str, Any] | None = None,
        critic: CriticConfig | Mapping[str, Any] | None = None,
        optim: OptimConfig | Mapping[str, Any] | None = None,
        steps: int | None = None,
        seed: int = 0,
    ) -> None:
        self.policy = policy
        self.loss = loss or Clip()
        self.kl = kl or KL(0.0)
        self.seed = seed
        self.options = section(
            UpdateConfig,
            epochs=epochs,
            minibatches=minibatches,
            target_kl=target_kl,
            max_skipped=max_skipped,
        )
        algorithm = section(
            AlgorithmConfig,
            algorithm,
            only=("correction", "correction_cap", "correction_floor"),
            aggregation=aggregation or self.loss.aggregation,
            entropy_coef=entropy_coef,
        )
        critic = section(CriticConfig, critic, only=_CRITIC_KEYS)
        optim = section(OptimConfig, optim, lr=lr)
        check_loss(self.loss, self.kl, algorithm)

        teacher_coef = policy.teacher.options.coef if policy.teacher else 0.0
        self.objective = Objective(
            self.loss, self.kl, algorithm, critic, False, teacher_coef, policy.exact_kl
        )
        self.rate = AutoRate() if optim.lr == "auto" else None
        peak = self.rate.lr if self.rate else float(optim.lr)
        groups = {"policy": ParameterGroup(policy.parameters["policy"], peak)}
        if policy.ridge is not None and (keys := critic.gradient_keys):
            raise UserError(
                f"The default critic is solved for, so it has no {keys[0]}. Leave that out, or "
                'load the policy with value_head="gradient".'
            )
        if "critic" in policy.parameters:
            default_lr = _HEAD_LR if policy.critic is None else _SEPARATE_CRITIC_LR
            critic_lr = default_lr if critic.lr is None else critic.lr
            groups["critic"] = ParameterGroup(policy.parameters["critic"], critic_lr)
        self.optimizer = Optimizer(groups, optim, steps, policy.runner.loss_scale)

        policy.updates_once = epochs * minibatches == 1 and not self.loss.prepares
        # A critic's network or a teacher has a gradient even where the advantage is 0.
        self.skips_idle_rows = not ("critic" in groups or policy.teacher_in_loss)
        self.has_moved = False  # whether the update in progress has changed the weights yet
        self._sampler_gaps: list[Tensor] = []

    def update(self, experience: Experience[Sample]) -> dict[str, float]:
        """Train on the experience. Every rank must call this.

        Args:
            experience: What `make_experience` has made since the last update.

        Returns:
            The metrics of the experience and of the update, which are the same on every rank.
        """
        policy, optimizer, world = self.policy, self.optimizer, self.policy.world
        step = experience.batch.step
        self._check_fit(experience)
        self.fit_to_memory(policy.runner.longest(experience.samples))
        objective = replace(self.objective, is_off_policy=experience.is_off_policy)
        critic_only = policy.has_critic and step <= objective.critic.warmup_steps

        rate, probe = self.rate, None if critic_only else self._plan_move(experience)
        metrics = experience.metrics | optimizer.schedule(step, rate.lr if rate else None)
        metrics |= {"kl/coef": self.kl.coef, "update/steps": 0, "update/skipped": 0}
        losses = MetricAccumulator()
        grad_norms = defaultdict(list)
        self._sampler_gaps = [torch.zeros((), device=world.device)]
        with world.phase("update"), memory_advice(_MEMORY_ADVICE):
            only_ridge_learns = critic_only and policy.ridge is not None
            for minibatch in () if only_ridge_learns else self._minibatches(experience):
                minibatch = minibatch.balanced(policy.runner, self._rows_by_pass(minibatch.batch))
                for attempt in policy.runner.gradient_attempts(optimizer.parameters()):
                    with attempt:  # Another follows if memory runs out, or if fp16 overflows.
                        minibatch_losses = self._backward(minibatch, objective, critic_only)
                losses.extend(minibatch_losses)
                if self._has_passed_target_kl(minibatch_losses):
                    optimizer.discard_gradients()
                    break
                finds_rate = probe is not None and self._can_find_rate(experience, minibatch)
                norms = optimizer.step(keep_gradients=finds_rate)
                if norms is None:
                    logger.warning(
                        "Step %d: a gradient was not finite, so that update was skipped.", step
                    )
                    metrics["update/skipped"] += 1
                    if optimizer.skipped_in_a_row >= self.options.max_skipped:
                        break
                    continue
                self.has_moved = True
                if finds_rate and rate and probe:
                    updates = self.options.epochs * self.options.minibatches
                    rate.calibrate(optimizer.retake, probe, updates)
                    metrics |= optimizer.schedule(step, rate.lr)
                    optimizer.retake(metrics["policy/lr"])
                    optimizer.discard_gradients()
                metrics["update/steps"] += 1
                for role, norm in norms.items():
                    grad_norms[f"{role}/grad_norm"].append(norm)

            if probe and self.has_moved:
                move = metrics["policy/move"] = probe.move()
                if rate:
                    has_signal = self._has_signal(experience)
                    rate.observe(move, probe.length, metrics["policy/lr"], has_signal)

            gaps = world.gather(torch.stack(self._sampler_gaps).max().item())
            metrics["policy/logprob_gap"] = max(metrics["policy/logprob_gap"], *gaps)
            metrics |= losses.means(world) | optimizer.scale_metrics()
            metrics |= {name: fmean(norms) for name, norms in grad_norms.items()}

        policy.version = step
        policy.ridge = experience.ridge
        if (every := self.kl.options.reset_every) and step % every == 0:
            policy.reset_reference()
        self.has_moved = False
        return metrics

    def _plan_move(self, experience: Experience[Sample]) -> Probe[Sample] | None:
        """Let `auto` choose how far to move, and return what will measure that, if anything."""
        step, scores = experience.batch.step, experience.scores
        # Without a reference, nothing else would show that a given rate moves nothing.
        is_watched = isinstance(self.policy, Policy) and not experience.has_reference
        if self.rate is None and not (is_watched and step % WINDOW == 0):
            return None
        probe = Probe(self.policy, experience, self.seed)
        if self.rate is not None:
            if self._has_signal(experience):
                self.rate.weigh(scores.mean, scores.variance)
            steps = max(self.optimizer.total_steps or _ASSUMED_STEPS, step)
            kl = experience.metrics.get("kl/ref", 0.0)
            self.rate.plan(probe.entropy, steps, self.kl.options.target, kl)
        return probe

    def _can_find_rate(self, experience: Experience[Sample], minibatch: Experience[Sample]) -> bool:
        """Whether `auto` has yet to find its rate, and this minibatch has a gradient to go by."""
        if self.rate is None or self.rate.unit is not None or not self._has_signal(experience):
            return False
        whole, part = (
            each.batch.mean(each.batch["advantages"].square()) for each in (experience, minibatch)
        )
        return bool(part >= whole / 100)

    def _has_signal(self, experience: Experience[Sample]) -> bool:
        """Whether the task has a gradient, and not only the penalties or the critic's noise."""
        if experience.has_other_signal:
            return True
        batch = experience.batch
        has_advantages = bool(batch.mean(batch["advantages"].abs()) > 0)
        return has_advantages and experience.scores.spread != 0

    def _backward(
        self, minibatch: Experience[Sample], objective: Objective, critic_only: bool
    ) -> MetricAccumulator:
        """Add up the gradient of one optimiser step, and return the metrics of its loss."""
        policy, runner, device = self.policy, self.policy.runner, self.policy.world.device
        samples, batch = minibatch.samples, minibatch.batch
        if self.loss.prepares and not critic_only:
            batch = objective.prepare(self._current_logprobs(minibatch), batch)
        weights = objective.weights(batch, minibatch.max_new_tokens)
        metrics = MetricAccumulator()
        # Once the weights have changed, the update must finish before the run can be saved.
        interruptible = not self.has_moved

        learning_rows, idle_rows = self._rows_by_pass(batch)
        if self.skips_idle_rows:  # They still count in the metrics, which a forward pass gives.
            passes = runner.infer(
                policy.actor.module, samples, idle_rows, interruptible, entropy=objective.entropy
            )
            for rows, outputs in passes:
                padded = self._with_own_logprobs(batch, rows, outputs, minibatch, metrics)
                objective(outputs, padded, weights.take(rows, device), metrics)

        for microbatch in runner.microbatches(samples, learning_rows, interruptible):
            rows = microbatch.rows
            # The policy and a separate critic run in turn, so one's activations are held at a time.
            for network, options in policy.passes(microbatch, objective.entropy, critic_only):
                with accumulating(network.wrapped, microbatch.is_last):
                    outputs = runner.forward(network.wrapped, microbatch, **options)
                    if not rows:
                        runner.backward(zero_loss(outputs))
                        continue
                    padded = self._with_own_logprobs(batch, rows, outputs, minibatch, metrics)
                    loss = objective(outputs, padded, weights.take(rows, device), metrics)
                    runner.backward(loss)
        return metrics

    def _minibatches(self, experience: Experience[Sample]) -> Iterator[Experience[Sample]]:
        """Yield this rank's part of each minibatch. All ranks draw the same rows of the rollout.

        Groups are shuffled, not responses, so that a minibatch computes each of its prompts once.
        """
        batch = experience.batch
        group_of_row = batch.gather_rows(batch["groups"]).tolist()
        lengths = batch.gather_rows(batch.row_sums(batch["mask"]))
        rows_by_group = itertools.groupby(range(batch.size), key=lambda row: group_of_row[row])
        groups = [list(rows) for _, rows in rows_by_group]
        for epoch in range(self.options.epochs):
            seed = derive_seed(self.seed, "minibatches", batch.step, epoch)
            order = torch.randperm(len(groups), generator=torch.Generator().manual_seed(seed))
            # A unit is a list of rows that must stay in one minibatch.
            units = [groups[index] for index in order.tolist()]
            if not self.loss.needs_groups:
                units = [[row] for group in units for row in group]
            for chosen_units in torch.arange(len(units)).tensor_split(self.options.minibatches):
                rows = [row for unit in chosen_units.tolist() for row in units[unit]]
                # With nothing to learn from, Adam's momentum alone would move the weights.
                if lengths[rows].any():
                    yield experience.take(rows)

    def _rows_by_pass(self, batch: RaggedBatch) -> tuple[list[int], list[int]]:
        """Return the rows that need a backward pass, and those whose gradient is known to be 0."""
        rows = batch.trained_rows()
        if not (self.skips_idle_rows and self.objective.is_proportional):
            return rows, []
        has_advantage = batch.row_sums(batch["mask"] & (batch["advantages"] != 0)).bool().tolist()
        # The optimiser leaves a weight without a gradient alone, which is not what 0 does to it.
        learning_rows = [row for row in rows if has_advantage[row]] or rows[:1]
        return learning_rows, sorted(set(rows) - set(learning_rows))

    def _with_own_logprobs(
        self,
        minibatch: RaggedBatch,
        rows: list[int],
        outputs: ModelOutputs,
        experience: Experience[Sample],
        metrics: MetricAccumulator,
    ) -> Batch:
        """Pad some rows on the device. Until the weights change, this pass is the old policy's.

        The ratio is then exactly 1, and the pass shows how far the sampler was from the policy.
        """
        batch = minibatch.padded(rows).to(self.policy.world.device)
        if outputs.logprobs is None or self.has_moved:
            return batch
        logprobs = outputs.logprobs.detach()
        drawn = as_drawn(logprobs, batch.sampler_logprobs, batch.ages)
        self._sampler_gaps.append(select(drawn - batch.sampler_logprobs, batch.mask).abs().max())
        if experience.awaits_logprobs and experience.has_reference:
            kl = select(drawn - batch.ref_logprobs, batch.mask)
            metrics.add("kl/ref", kl.sum(), batch.mask.any(-1).sum())
            places = [experience.places[minibatch.local.indices[row]] for row in rows]
            experience.awaited.update(zip(places, drawn, strict=True))
        return replace(batch, old_logprobs=logprobs)

    def _current_logprobs(self, minibatch: Experience[Sample]) -> Tensor:
        """Return the policy's log-probabilities (N,), without a gradient."""
        if not self.has_moved:
            return minibatch.batch["old_logprobs"]
        policy = self.policy
        rows = minibatch.batch.trained_rows()
        return policy.runner.score(policy.actor.module, minibatch.samples, rows, False).logprobs

    def _has_passed_target_kl(self, losses: MetricAccumulator) -> bool:
        if self.options.target_kl is None:
            return False
        drift = losses.means(self.policy.world).get("policy/approx_kl", 0.0)
        return drift > _TARGET_KL_MARGIN * self.options.target_kl

    def _check_fit(self, experience: Experience[Sample]) -> None:
        """Refuse an experience on which the update would run, and be wrong."""
        has_penalty = experience.kl.needs_reference or self.kl.needs_reference
        updates_once = self.options.epochs * self.options.minibatches == 1
        batch = experience.batch
        name = type(self.loss).__name__
        refuse_first(
            [
                (
                    batch.step != self.policy.version + 1,
                    "The policy has been updated since this experience was made. For several "
                    "passes over one, give the Updater epochs.",
                ),
                (
                    experience.awaits_logprobs and (self.loss.prepares or not updates_once),
                    "This experience was made for another Updater. Give a policy only one.",
                ),
                (
                    has_penalty and experience.kl is not self.kl,
                    "Give make_experience and the Updater the same KL object, or the penalty "
                    "would count twice or not at all.",
                ),
                (
                    self.loss.needs_reference and not experience.has_reference,
                    f"{name} needs a reference. Load the policy with reference=True, and give "
                    "make_experience policy.reference.",
                ),
                (
                    self.loss.needs_groups
                    and len(batch.gather_rows(batch["groups"]).unique()) == batch.size,
                    f"{name} compares the responses to one prompt, so it needs rollout.samples "
                    "of 2 or more.",
                ),
            ]
        )

    def fit_to_memory(self, longest: int, generator: Generator | None = None) -> None:
        """Settle `microbatch_tokens="auto"`, and a generator's rows. Every rank must call this.

        The first update does so if nothing has. `longest` is the most tokens in a sequence.
        """
        policy = self.policy
        networks = [policy.actor, policy.critic] if policy.critic else [policy.actor]
        fit_to_memory(
            networks,
            policy.runner,
            longest,
            self.optimizer,
            self.objective.entropy,
            generator,
            policy.teacher_in_loss,
        )

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield what a checkpoint holds: weights, the optimiser's state, and the policy's own."""
        yield from self.optimizer.tensors()
        yield from self.policy.own_tensors()

    def load(self, tensors: Iterable[tuple[str, StoredTensor]]) -> None:
        """Take back what `tensors` gave, from a checkpoint. Every rank must call this."""
        self.optimizer.load(self.policy.without_own(tensors))


def check_loss(loss: Loss, kl: KL, algorithm: AlgorithmConfig) -> None:
    """Refuse a loss that does not suit the KL penalty, the correction or the aggregation."""
    name = type(loss).__name__
    refuse_first(
        [
            (
                not loss.allows_kl and kl.coef > 0,
                f"{name} is anchored to the reference by its own loss, and a KL term would count "
                "that twice. Set kl.coef=0; algorithm.loss.beta sets the anchor's strength.",
            ),
            (
                algorithm.correction not in ("auto", "none") and not loss.needs_correction,
                f"{name} allows for stale samples itself. Set algorithm.correction=auto.",
            ),
            (
                loss.aggregation not in (None, algorithm.aggregation),
                f"The loss of {name} is one number a response. "
                f"Set algorithm.aggregation={loss.aggregation}.",
            ),
        ]
    )
