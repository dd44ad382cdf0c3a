"""From episodes to a batch: log-probabilities, values, rewards and advantages. Every rank gets the whole batch."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf.algorithms import Batch, kl_estimate, token_rewards
from rlhf.algorithms.masked import explained_variance, select
from rlhf.algorithms.shaping import Moments
from rlhf.data.episode import Episode
from rlhf.builders.models import Models
from rlhf.rollout.sources import penalized_scores
from rlhf.training.microbatches import MicrobatchRunner
from rlhf.training.objective import Objective, per_token
from rlhf.utils.memory import memory_advice


class Annotation(Protocol):
    def annotate(self, episodes: list[Episode]) -> tuple[Batch, dict[str, float]]: ...

    def estimate(
        self, batch: Batch, episodes: list[Episode], kl_coef: float, moments: Moments | None = None
    ) -> tuple[Batch, dict[str, float]]: ...


@dataclass
class ExperienceBuilder:
    models: Models
    passes: MicrobatchRunner
    objective: Objective

    def annotate(self, episodes: list[Episode]) -> tuple[Batch, dict[str, float]]:
        """Collective: a batch that has all but its rewards and advantages, and its metrics."""
        mask = pad_sequence(
            [torch.tensor(e.actions[e.start :]) for e in episodes], batch_first=True
        )
        sampler_logprobs = torch.zeros(mask.shape).masked_scatter(
            mask, torch.tensor([logprob for episode in episodes for logprob in episode.logprobs])
        )
        batch = Batch.of(
            mask,
            groups=torch.tensor([episode.group for episode in episodes]),
            scored=torch.tensor([episode.reward is not None for episode in episodes]),
            baselines=torch.tensor([episode.baseline or 0.0 for episode in episodes]),
            sampler_logprobs=sampler_logprobs,
            old_logprobs=sampler_logprobs,
        )
        with memory_advice("Lower update.microbatch_tokens."):
            batch = self._run_models(batch, episodes)
        metrics = {"policy/logprob_gap": (batch.old_logprobs - sampler_logprobs).abs().max().item()}
        if self.models.has_reference:
            metrics["kl/ref"] = (
                kl_estimate(batch.old_logprobs, batch.ref_logprobs, mask, "k1")
                .sum(-1)
                .mean()
                .item()
            )
        return batch, metrics

    def estimate(
        self, batch: Batch, episodes: list[Episode], kl_coef: float, moments: Moments | None = None
    ) -> tuple[Batch, dict[str, float]]:
        """The batch with rewards, advantages and returns, and with only the responses to train on left in its mask."""
        config, advantage = self.objective.config, self.objective.advantage
        shaping = kl_coef if config.kl.placement == "reward" else 0.0
        kl = kl_estimate(batch.old_logprobs, batch.ref_logprobs, batch.mask, config.kl.estimator)
        rewards = token_rewards(
            penalized_scores(episodes, config, moments), kl, batch.mask, shaping
        )
        # A turn's reward is part of the score, and moves back to its turn unless the score was rescaled or replaced.
        is_as_earned = config.reward.clip is None and not config.reward.normalize
        for row, episode in enumerate(episodes):
            is_replaced = not episode.finished and config.reward.unfinished_score is not None
            for position, earned in (
                episode.turn_rewards if is_as_earned and not is_replaced else ()
            ):
                rewards[row, position] += earned
                rewards[row, len(episode.tokens) - episode.start - 1] -= earned
        trained = batch.scored & torch.tensor(
            [e.finished or not config.reward.mask_unfinished for e in episodes]
        )
        batch = replace(batch, rewards=rewards, mask=batch.mask & trained[:, None])
        batch = replace(
            batch, advantages=select(per_token(advantage(batch), batch, advantage), batch.mask)
        )
        if not advantage.needs_critic:
            return batch, {}
        batch = replace(batch, returns=advantage.returns(batch))
        explained = explained_variance(batch.old_values, batch.returns, batch.mask)
        return batch, {"critic/explained_variance": explained.item()}

    def _run_models(self, batch: Batch, episodes: list[Episode]) -> Batch:
        models, phase = self.models, self.passes.progress.phase
        score = partial(self.passes.score, episodes=episodes, rows=list(range(len(episodes))))
        found: dict[str, Tensor] = {}
        needs_old = self._needs_old_logprobs()
        if needs_old or models.policy.value_head is not None:
            with phase("policy"):
                logprobs, found["old_values"] = score(partial(models.policy, logprobs=needs_old))
                found["old_logprobs"] = logprobs if needs_old else batch.old_logprobs
        if models.critic is not None:
            with phase("critic"):
                _, found["old_values"] = score(models.critic)
        if models.has_reference:
            with phase("reference"), models.reference(self.passes.world) as reference:
                found["ref_logprobs"], _ = score(reference)
        return replace(batch, **found)

    def _needs_old_logprobs(self) -> bool:
        """Fresh in float32, the sampler's are the policy's own. Any others are too rough for all but a metric."""
        config = self.objective.config
        single_update = config.update.epochs * config.update.minibatches == 1
        shapes_rewards = config.kl.placement == "reward" and config.kl.coef > 0
        differ = self.passes.world.bf16 or self.objective.is_off_policy
        return differ and (not single_update or shapes_rewards or self.objective.loss.prepares)
