"""From scored episodes to what the update trains on: log-probabilities, values and advantages."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf.algorithms import Advantage, Batch, kl_estimate
from rlhf.algorithms.masked import explained_variance, select
from rlhf.algorithms.shaping import Moments
from rlhf.config.schema import KLConfig
from rlhf.data.episode import Episode
from rlhf.models.actor_critic import Critic, Policy, Reference
from rlhf.rollout.reward_shaping import RewardShaper
from rlhf.rollout.sources import Sample
from rlhf.tracking.progress import Progress
from rlhf.training.microbatches import MicrobatchRunner
from rlhf.training.objective import check_per_token
from rlhf.usercode.failures import call_inline
from rlhf.utils.memory import memory_advice


@dataclass(frozen=True)
class Experience(Generic[Sample]):
    """The one record that goes from the rollout to the update. Every rank holds all of it.

    Attributes:
        samples: What the models read.
        batch: The tensors that advantages and losses read, on the host. Row i is sample i.
        metrics: What was measured while it was built.
    """

    samples: list[Sample]
    batch: Batch
    metrics: dict[str, float] = field(default_factory=dict)

    def take(self, rows: list[int]) -> "Experience[Sample]":
        """Return the given rows."""
        return Experience([self.samples[row] for row in rows], self.batch.take(rows))


class ExperienceBuilder(Protocol[Sample]):
    """Works out everything about a rollout that does not change during the update."""

    def build(
        self, samples: list[Sample], kl_coef: float, reward_moments: Moments
    ) -> Experience[Sample]:
        """Return the samples' experience. Every rank must call this."""


@dataclass
class EpisodeExperienceBuilder:
    """The experience builder of a language model.

    Attributes:
        critic: A separate critic. A shared one is the policy's value head.
        reference: Gives the reference, if the run has one.
        recompute_old_logprobs: Whether the old log-probabilities need a forward pass. On-policy
            float32 samples already carry them.
    """

    policy: Policy
    critic: Critic | None
    reference: Reference | None
    runner: MicrobatchRunner[Episode]
    shaper: RewardShaper
    advantage: Advantage
    kl: KLConfig
    recompute_old_logprobs: bool
    progress: Progress

    def build(
        self, samples: list[Episode], kl_coef: float, reward_moments: Moments
    ) -> Experience[Episode]:
        """Run the models over the episodes, shape their rewards, and estimate advantages."""
        action_mask, sampler_logprobs = _padded_actions(samples)
        with memory_advice("Lower update.microbatch_tokens."):
            old_logprobs, old_values = self._old_outputs(samples, sampler_logprobs)
            ref_logprobs = self._reference_logprobs(samples, like=sampler_logprobs)

        kl = kl_estimate(old_logprobs, ref_logprobs, action_mask, self.kl.estimator)
        reward_kl_coef = kl_coef if self.kl.placement == "reward" else 0.0
        rewards = self.shaper.token_rewards(
            samples, reward_moments, kl, action_mask, reward_kl_coef
        )
        is_trained_on = torch.tensor([self.shaper.is_trained_on(episode) for episode in samples])
        batch = Batch.of(
            action_mask & is_trained_on[:, None],
            groups=torch.tensor([episode.group for episode in samples]),
            scored=torch.tensor([episode.reward is not None for episode in samples]),
            baselines=torch.tensor([episode.baseline or 0.0 for episode in samples]),
            rewards=rewards,
            sampler_logprobs=sampler_logprobs,
            old_logprobs=old_logprobs,
            ref_logprobs=ref_logprobs,
            old_values=old_values,
        )
        batch = self._with_advantages(batch)
        return Experience(samples, batch, self._metrics(batch, action_mask))

    def _old_outputs(
        self, episodes: list[Episode], sampler_logprobs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return log-probabilities and values, (B, T) each, as they are before the update."""
        logprobs = sampler_logprobs
        values = torch.zeros_like(sampler_logprobs)
        if self.recompute_old_logprobs:
            with self.progress.phase("policy"):
                logprobs, values = self.runner.score(self.policy, episodes)
        elif self.policy.value_head is not None:
            with self.progress.phase("policy"):
                values = self.runner.score(partial(self.policy, values_only=True), episodes).values
        if self.critic is not None:
            with self.progress.phase("critic"):
                values = self.runner.score(self.critic, episodes).values
        return logprobs, values

    def _reference_logprobs(self, episodes: list[Episode], like: Tensor) -> Tensor:
        if self.reference is None:
            return torch.zeros_like(like)
        with self.progress.phase("reference"), self.reference() as reference:
            return self.runner.score(reference, episodes).logprobs

    def _with_advantages(self, batch: Batch) -> Batch:
        advantages = call_inline("algorithm.advantage", self.advantage, batch)
        check_per_token(advantages, batch, self.advantage)
        batch = replace(batch, advantages=select(advantages, batch.mask))
        if self.advantage.needs_critic:
            returns = call_inline("algorithm.advantage", self.advantage.returns, batch)
            batch = replace(batch, returns=returns)
        return batch

    def _metrics(self, batch: Batch, action_mask: Tensor) -> dict[str, float]:
        gap = (batch.old_logprobs - batch.sampler_logprobs).abs().max()
        metrics = {"policy/logprob_gap": gap.item()}
        if self.reference is not None:
            kl = kl_estimate(batch.old_logprobs, batch.ref_logprobs, action_mask, "k1")
            metrics["kl/ref"] = kl.sum(-1).mean().item()
        if self.advantage.needs_critic:
            explained = explained_variance(batch.old_values, batch.returns, batch.mask)
            metrics["critic/explained_variance"] = explained.item()
        return metrics


def _padded_actions(episodes: list[Episode]) -> tuple[Tensor, Tensor]:
    """Return which positions (B, T) are actions, and the sampler's log-probabilities (B, T)."""
    rows = [torch.tensor(episode.actions[episode.start :]) for episode in episodes]
    mask = pad_sequence(rows, batch_first=True)
    logprobs = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs])
    return mask, torch.zeros(mask.shape).masked_scatter(mask, logprobs)
