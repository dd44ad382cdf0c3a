"""Where a step's samples come from.

An algorithm that needs more than plain sampling wraps the plain source, so the step has no branch
on the algorithm.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NoReturn, Protocol

from rlhf.algorithms import Advantage, OptimalAdvantage
from rlhf.checkpoint.manager import RunState
from rlhf.config.schema import Config
from rlhf.core import optimal_values
from rlhf.core.carry_over import MOST_EARLY_BATCHES
from rlhf.core.collators import Sample
from rlhf.core.generator import Generator
from rlhf.core.prompts import PromptGroup, Prompts
from rlhf.core.reward import Reward
from rlhf.core.rollout import Rollout, collect, gather_outcomes
from rlhf.core.shaping import RewardShaper
from rlhf.data.episode import Episode, Outcome
from rlhf.errors import RunError, StopTraining, UserError

logger = logging.getLogger(__name__)

_MOST_LOST_STEPS = 5
# A reward may apply to some rows only, so a few responses without a score prove nothing.
_FEWEST_UNSCORED = 32


class RolloutSource(Protocol[Sample]):
    """Gives each step its rollout."""

    def collect(self, position: int) -> Rollout[Sample]:
        """Return the rollout that starts at `position`. Every rank must call this."""


def source_for(
    advantage: Advantage,
    prompts: Prompts,
    generator: Generator,
    reward: Reward,
    config: Config,
    start: RunState,
) -> RolloutSource[Episode]:
    """Wrap the plain source in whatever the algorithm needs.

    Every rank must call this, while the policy still equals its reference. `start` is the state at
    which the run starts or resumes.
    """
    size, rounds = config.rollout.prompts, config.algorithm.resample_rounds
    steps_left = config.run.steps - start.step
    plain = PromptSource(prompts, generator, reward, size, config.rollout.samples, config.run.seed)
    source: RolloutSource[Episode] = plain
    if isinstance(advantage, OptimalAdvantage) and optimal_values.COLUMN in prompts.rows.columns:
        logger.info("V* comes from the data's %s column.", optimal_values.COLUMN)
        source = OptimalBaselines(plain, optimal_values.value_in_column)
    elif isinstance(advantage, OptimalAdvantage):
        estimator = optimal_values.VStarEstimator(prompts, generator, reward, advantage)
        batches = steps_left * max(rounds, 1) + MOST_EARLY_BATCHES * config.rollout.carry_over
        estimator.estimate(start.position + batches * size, config.run.seed)
        seconds = {"perf/vstar_seconds": generator.world.progress.take_seconds("vstar")}
        plain.is_wanted = estimator.is_wanted
        source = OptimalBaselines(plain, estimator.value_of, seconds)
    if rounds:
        source = DynamicSampling(source, size, rounds)
    if advantage.needs_greedy_score:
        source = GreedyBaselines(source, generator, reward)
    # A run that needs no reward is like one that has had its first.
    has_scored = not advantage.needs_reward or any(start.reward_moments)
    return StopWhenAllFail(source, steps_left, has_scored)


@dataclass
class PromptSource:
    """Samples the next prompts in the data's order, passing over those that `is_wanted` refuses."""

    prompts: Prompts
    generator: Generator
    reward: Reward
    size: int
    samples: int
    seed: int
    is_wanted: Callable[[int], bool] | None = None

    def collect(self, position: int) -> Rollout[Episode]:
        batch = self.prompts.draw(position, self.size, self.seed, self.is_wanted)
        rollout = collect(self.generator, self.reward, batch, self.samples)
        rollout.position = batch[-1].group + 1
        return rollout


@dataclass
class DynamicSampling:
    """DAPO's filter: a group whose scores are all equal teaches nothing, so another replaces it.

    If `max_rounds` rounds of sampling do not fill the step, it trains on the groups it has.
    """

    source: RolloutSource[Episode]
    size: int
    max_rounds: int

    def collect(self, position: int) -> Rollout[Episode]:
        useful_groups: list[int] = []
        episodes: list[Episode] = []
        outcomes: list[Outcome] = []
        groups: list[PromptGroup] = []
        metrics: dict[str, float] = {}
        versions: dict[int, list[int]] = {}
        oldest = []
        rounds = 0
        while len(useful_groups) < self.size and rounds < self.max_rounds:
            rounds += 1
            rollout = self.source.collect(position)
            position = rollout.position
            episodes += rollout.episodes
            outcomes += rollout.outcomes
            groups += rollout.groups
            metrics |= rollout.source_metrics
            versions |= rollout.versions
            oldest.append(rollout.policy_version)
            useful_groups += _with_differing_scores(rollout.outcomes)
        if not useful_groups:
            self._end_training(outcomes)
        kept_groups = set(useful_groups[: self.size])
        kept = [episode for episode in episodes if episode.group in kept_groups]
        return replace(
            rollout,
            samples=kept,
            episodes=episodes,
            outcomes=outcomes,
            groups=groups,
            versions=versions,
            policy_version=min(oldest),
            source_metrics=metrics | {"rollout/rounds": float(rounds)},
        )

    def _end_training(self, sampled: list[Outcome]) -> NoReturn:
        """Nothing is left to learn from. That is a success, unless the policy solves nothing."""
        scores = [outcome.filter_score for outcome in sampled if outcome.filter_score is not None]
        finding = f"In {self.max_rounds} rounds of sampling, no group had scores that differ"
        if any(score > 0 for score in scores):
            raise StopTraining(f"{finding}. The mean score is {fmean(scores):.3g}.")
        raise RunError(
            f"{finding}, and no response scored above 0: the prompts are too hard for the policy, "
            "or the reward never pays. Check the reward, or raise algorithm.resample_rounds or "
            "rollout.samples."
        )


def _with_differing_scores(outcomes: list[Outcome]) -> list[int]:
    """Return the groups in which not all scores are equal."""
    scores_by_group = defaultdict(set)
    for outcome in outcomes:
        if outcome.filter_score is not None:
            scores_by_group[outcome.group].add(outcome.filter_score)
    return [group for group, scores in scores_by_group.items() if len(scores) > 1]


@dataclass
class GreedyBaselines:
    """ReMax's baseline: the score of each prompt's greedy response, which is not trained on."""

    source: RolloutSource[Episode]
    generator: Generator
    reward: Reward

    def collect(self, position: int) -> Rollout[Episode]:
        rollout = self.source.collect(position)
        greedy = collect(self.generator, self.reward, rollout.groups, temperature=0.0).outcomes
        shaper = RewardShaper(self.reward.options, self.generator.options.max_new_tokens)
        scores = shaper.scores(greedy).tolist()
        index_of_group = {outcome.group: index for index, outcome in enumerate(greedy)}
        for episode in rollout.samples:
            index = index_of_group[episode.group]
            episode.score.baseline = scores[index]
            if greedy[index].reward is None:  # without a baseline there is no advantage
                episode.score.reward = None
                episode.score.failures += greedy[index].failures
        rollout.outcomes = gather_outcomes(rollout.episodes, self.generator.world)
        rollout.has_baselines = True
        return rollout


@dataclass
class OptimalBaselines:
    """A rollout source that gives each episode its prompt's V* as baseline.

    `first_metrics` go out with the first rollout, since a run may log no record before that.
    """

    source: RolloutSource[Episode]
    value_of: Callable[[PromptGroup], float]
    first_metrics: dict[str, float] = field(default_factory=dict)

    def collect(self, position: int) -> Rollout[Episode]:
        rollout = self.source.collect(position)
        values = {group.group: self.value_of(group) for group in rollout.groups}
        for episode in rollout.samples:
            episode.score.baseline = values[episode.group]
        rollout.has_baselines = True
        rollout.source_metrics |= self.first_metrics
        self.first_metrics = {}
        return rollout


@dataclass
class StopWhenAllFail:
    """A rollout source that stops the run once several steps in a row have no reward.

    Those are steps that are lost to failures, or any steps before the run's first score. A run with
    fewer steps left stops when all of them are lost, so that it never passes for a finished one
    without having made an update.
    """

    source: RolloutSource[Episode]
    steps_left: int
    has_scored: bool
    lost_steps: int = 0
    lost_responses: int = 0

    def collect(self, position: int) -> Rollout[Episode]:
        rollout = self.source.collect(position)
        causes = [outcome.failure_cause for outcome in rollout.outcomes if outcome.failures]
        has_a_reward = any(outcome.reward is not None for outcome in rollout.outcomes)
        self.has_scored |= has_a_reward
        if has_a_reward or (self.has_scored and not causes):
            self.lost_steps = 0
            return rollout
        self.lost_steps += 1
        self.lost_responses += len(rollout.outcomes)
        is_evident = bool(causes) or self.lost_responses >= _FEWEST_UNSCORED
        if self.lost_steps < self.steps_left and not (
            is_evident and self.lost_steps >= _MOST_LOST_STEPS
        ):
            return rollout
        cause = causes[0] if causes else "The reward gave None, as a function without `return` does"
        raise UserError(
            f"{cause}.\nNo response of the last {self.lost_steps} steps has a reward, so there is "
            "nothing to train on. Mend it and repeat the command."
        )
