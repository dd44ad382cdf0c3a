"""Where a step's samples come from.

An algorithm that needs more than plain sampling wraps the plain source, so the step has no branch
on the algorithm.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Generic, NoReturn, Protocol, TypeVar

from rlhf.config.schema import RolloutConfig
from rlhf.data.episode import Episode
from rlhf.data.outcome import Outcome
from rlhf.data.prompts import PromptSet
from rlhf.errors import RunError, StopTraining
from rlhf.inference.sampling import Limits
from rlhf.inference.truncation import Truncation
from rlhf.rollout.collector import PromptGroup, RolloutCollector
from rlhf.rollout.reward_shaping import RewardShaper
from rlhf.utils.seeding import derive_seed

# What becomes one row of a batch: a language model's episode, or a choice policy's decision.
Sample = TypeVar("Sample")


@dataclass
class Rollout(Generic[Sample]):
    """All that was sampled for one step.

    Attributes:
        samples: This rank's part of what the step trains on.
        episodes: This rank's episodes, for the logs. That includes any which were filtered out.
        outcomes: A few numbers about each such episode of all ranks.
        position: Where in the data's order the next rollout starts.
        policy_version: The oldest version of the policy that sampled.
        groups: The prompts that were drawn, on all ranks.
        metrics: What the source has to report.
        bookmarks: Where each Gymnasium environment stands, for a resume.
    """

    samples: list[Sample]
    episodes: list[Episode]
    outcomes: list[Outcome]
    position: int
    policy_version: int
    groups: list[PromptGroup] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    bookmarks: list[Any] = field(default_factory=list)


class RolloutSource(Protocol[Sample]):
    """Gives each step its rollout."""

    def collect(self, position: int) -> Rollout[Sample]:
        """Return the rollout that starts at `position`. Every rank must call this."""


class Publisher(Protocol):
    """Hands the policy's weights to whatever samples from them."""

    def publish(self, version: int, exclusive: bool) -> None:
        """Sample from the policy as it is now. Every rank must call this.

        `exclusive` also keeps the sampler free for an evaluation, until the next rollout.
        """


@dataclass
class PromptSource:
    """Samples the next prompts in the data's order, passing over those that `is_wanted` refuses."""

    collector: RolloutCollector
    prompts: PromptSet
    config: RolloutConfig
    seed: int
    is_wanted: Callable[[int], bool] = lambda index: True

    def collect(self, position: int) -> Rollout[Episode]:
        groups: list[PromptGroup] = []
        while len(groups) < self.config.prompts:
            index = self.prompts.index_at(position, self.seed)
            if self.is_wanted(index):
                seed = derive_seed(self.seed, "sample", position)
                # A prompt may be drawn twice, so its group's number is the position of the draw.
                groups.append(PromptGroup(self.prompts[index], index, group=position, seed=seed))
            position += 1
        config = self.config
        limits = Limits(Truncation(config.top_p, config.top_k, is_replayed=True))
        episodes = self.collector.collect(groups, config.samples, config.temperature, limits)
        outcomes = self.collector.outcomes(episodes)
        return Rollout(
            samples=episodes,
            episodes=episodes,
            outcomes=outcomes,
            position=position,
            policy_version=self.collector.policy_version,
            groups=groups,
        )


@dataclass
class DynamicSampling:
    """DAPO's filter: a group whose scores are all equal teaches nothing, so another replaces it.

    If `max_rounds` rounds of sampling do not fill the step, it trains on the groups it has.
    """

    source: RolloutSource[Episode]
    config: RolloutConfig
    max_rounds: int

    def collect(self, position: int) -> Rollout[Episode]:
        useful_groups: list[int] = []
        episodes: list[Episode] = []
        outcomes: list[Outcome] = []
        groups: list[PromptGroup] = []
        rounds = 0
        while len(useful_groups) < self.config.prompts and rounds < self.max_rounds:
            rounds += 1
            rollout = self.source.collect(position)
            position = rollout.position
            episodes += rollout.episodes
            outcomes += rollout.outcomes
            groups += rollout.groups
            useful_groups += _with_differing_scores(rollout.outcomes)
        if not useful_groups:
            self._end_training(outcomes)
        kept_groups = set(useful_groups[: self.config.prompts])
        kept = [episode for episode in episodes if episode.group in kept_groups]
        metrics = {"rollout/rounds": float(rounds)}
        return Rollout(kept, episodes, outcomes, position, rollout.policy_version, groups, metrics)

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
    collector: RolloutCollector
    shaper: RewardShaper

    def collect(self, position: int) -> Rollout[Episode]:
        rollout = self.source.collect(position)
        greedy_episodes = self.collector.collect(rollout.groups, group_size=1, temperature=0.0)
        greedy = self.collector.outcomes(greedy_episodes)
        scores = self.shaper.scores(greedy).tolist()
        index_of_group = {outcome.group: index for index, outcome in enumerate(greedy)}
        for episode in rollout.samples:
            index = index_of_group[episode.group]
            episode.baseline = scores[index]
            if greedy[index].reward is None:  # without a baseline there is no advantage
                episode.reward = None
                episode.failures += greedy[index].failures
        rollout.outcomes = self.collector.outcomes(rollout.episodes)
        return rollout
