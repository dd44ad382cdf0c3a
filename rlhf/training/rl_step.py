"""The step of reinforcement learning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlhf.algorithms import Batch, adapt_kl_coef
from rlhf.algorithms.shaping import Moments
from rlhf.checkpoint.manager import RunState
from rlhf.config.schema import KLConfig
from rlhf.data.episode import Episode
from rlhf.rollout.sources import Publisher, RolloutSource
from rlhf.tracking.rows import is_showcased, rollout_metrics, sample_rows
from rlhf.training.experience import Annotation
from rlhf.training.loop import StepResult
from rlhf.training.updater import Updater


@dataclass
class RLStep:
    kl: KLConfig
    source: RolloutSource
    publisher: Publisher
    annotator: Annotation
    updater: Updater
    trace: Callable[[list[Episode], Batch, int], list[dict[str, Any]]] | None = None

    def run(self, step: int, state: RunState) -> StepResult:
        kl = self.kl
        rollout = self.source.collect(state.position)
        moments = Moments(*state.reward_moments).add(
            [e.reward for e in rollout.sampled if e.reward is not None]
        )
        batch, scoring = self.annotator.annotate(rollout.episodes)
        batch, critic = self.annotator.estimate(batch, rollout.episodes, state.kl_coef, moments)
        update = self.updater.update(batch, rollout.episodes, step, state.kl_coef)

        state.position, state.bookmarks, state.reward_moments = (
            rollout.position,
            rollout.bookmarks,
            list(moments),
        )
        state.responses += len(rollout.sampled)
        metrics = rollout_metrics(rollout.sampled) | rollout.metrics | scoring | critic | update
        metrics["policy/logprob_gap"] = max(
            scoring["policy/logprob_gap"], update["policy/logprob_gap"]
        )
        metrics["kl/coef"], metrics["rollout/responses"] = state.kl_coef, state.responses
        metrics["rollout/staleness"] = (
            step - 1 - min(episode.policy_version for episode in rollout.episodes)
        )
        if kl.target is not None:
            state.kl_coef = adapt_kl_coef(
                state.kl_coef, scoring["kl/ref"], kl.target, len(rollout.episodes), kl.horizon
            )
        traces = (
            self.trace(rollout.episodes, batch, step) if self.trace and is_showcased(step) else []
        )
        return StepResult(metrics, sample_rows(rollout.sampled, step, "train") + traces)

    def publish(self, version: int, exclusive: bool) -> None:
        self.publisher.publish(version, exclusive)

    @property
    def is_half_done(self) -> bool:
        return self.updater.weights_updated
