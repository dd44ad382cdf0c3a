"""Wrap the plain rollout source in whatever the algorithm needs."""

import logging
from dataclasses import dataclass, replace

from rlhf.algorithms import Advantage
from rlhf.algorithms.regression import OptimalAdvantage
from rlhf.builders.environments import named_factories
from rlhf.checkpoint.manager import RunState
from rlhf.config.schema import Config
from rlhf.config.schema.sandbox import PYTHON_TOOL
from rlhf.data.episode import Episode
from rlhf.data.prompts import PromptSet
from rlhf.distributed.world import World
from rlhf.models.precision import Precision
from rlhf.rewards.loading import fingerprint
from rlhf.rollout import optimal_values
from rlhf.rollout.collector import RolloutCollector
from rlhf.rollout.failures import StopWhenAllFail
from rlhf.rollout.optimal_values import OptimalBaselines, VStarEstimator
from rlhf.rollout.reward_shaping import RewardShaper
from rlhf.rollout.sources import DynamicSampling, GreedyBaselines, PromptSource, RolloutSource
from rlhf.rollout.vstar_cache import VStarCache, cache_key
from rlhf.tracking.progress import Progress

logger = logging.getLogger(__name__)


@dataclass
class SourceBuilder:
    """Builds a language model's rollout source.

    Attributes:
        model_fingerprint: Tells the policy's checkpoint, for the V* cache.
        start: The state at which the run starts or resumes.
    """

    config: Config
    collector: RolloutCollector
    prompts: PromptSet
    shaper: RewardShaper
    model_fingerprint: str
    start: RunState
    precision: Precision
    world: World
    progress: Progress

    def build(self, advantage: Advantage) -> RolloutSource[Episode]:
        """Return the source. Every rank must call this, before a checkpoint is loaded."""
        config = self.config
        plain = PromptSource(self.collector, self.prompts, config.rollout, config.run.seed)
        source: RolloutSource[Episode] = plain
        if isinstance(advantage, OptimalAdvantage):
            source = self._with_optimal_values(plain, advantage)
        if config.algorithm.resample_rounds:
            source = DynamicSampling(source, config.rollout, config.algorithm.resample_rounds)
        if advantage.needs_greedy_score:
            source = GreedyBaselines(source, self.collector, self.shaper)
        # A run that needs no reward is like one that has had its first.
        has_scored = not config.algorithm.uses_reward or any(self.start.reward_moments)
        return StopWhenAllFail(source, config.run.steps - self.start.step, has_scored)

    def _with_optimal_values(
        self, source: PromptSource, advantage: OptimalAdvantage
    ) -> OptimalBaselines:
        """Run A*-PO's first stage, unless the data gives its result."""
        if optimal_values.COLUMN in self.prompts.columns:
            logger.info("V* comes from the data's %s column.", optimal_values.COLUMN)
            return OptimalBaselines(source, optimal_values.value_in_column)
        config = self.config
        estimator = VStarEstimator(
            collector=self.collector,
            prompts=self.prompts,
            advantage=advantage,
            rollout=config.rollout,
            shaper=self.shaper,
            cache=self._vstar_cache(advantage),
            world=self.world,
            progress=self.progress,
        )
        steps_left = config.run.steps - self.start.step
        draws_per_step = config.rollout.prompts * max(config.algorithm.resample_rounds, 1)
        self.collector.publish(0)
        estimator.estimate(self.start.position + steps_left * draws_per_step, config.run.seed)
        return OptimalBaselines(
            replace(source, is_wanted=estimator.is_wanted),
            estimator.value_of,
            {"perf/vstar_seconds": self.progress.take_seconds("vstar")},
        )

    def _vstar_cache(self, advantage: OptimalAdvantage) -> VStarCache:
        has_turns = self.collector.multi_turn or self.collector.agent
        key = cache_key(
            model_fingerprint=self.model_fingerprint,
            data_fingerprint=self.prompts.fingerprint,
            reward_fingerprint=self.collector.reward.fingerprint + self._episode_fingerprint(),
            reward=self.config.reward,
            env=self.config.env if has_turns else None,
            rollout=self.config.rollout,
            is_bf16=self.precision.is_bf16,
            samples=advantage.samples,
        )
        return VStarCache(key)

    def _episode_fingerprint(self) -> str:
        """Tell apart what else decides a score. It is empty where stored keys must stay valid."""
        env = self.config.env
        parts: list[object] = []
        if (agent := self.collector.agent) is not None:
            parts += [agent.name, agent.fingerprint, agent.max_prompt_tokens]
        for factory in named_factories(env).values():
            parts += [env.factory, fingerprint(str(env.factory), factory)]
        if opening := self.collector.reader.template_opening:
            parts.append(opening)
        if PYTHON_TOOL in env.tools:
            parts.append(self.config.sandbox)
        return " ".join(map(str, parts))
