"""Where a step's episodes come from. An algorithm that needs more than plain sampling wraps the plain source."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from rlhf.algorithms.shaping import Moments, penalize
from rlhf.config.schema import Config, RolloutConfig
from rlhf.data.episode import Episode
from rlhf.data.prompts import PromptSet
from rlhf.errors import RunError
from rlhf.rollout.collector import PromptGroup, RolloutCollector
from rlhf.utils.seeding import derive_seed


@dataclass
class Rollout:
    episodes: list[Episode]  # to train on
    sampled: list[
        Episode
    ]  # those, and any that were filtered out; of a choice policy, the episodes that ended
    draws: list[PromptGroup]
    position: int  # in the prompt order, after this rollout
    metrics: dict[str, float] = field(default_factory=dict)
    bookmarks: list[Any] = field(
        default_factory=list
    )  # where each environment stands, for a resume


class RolloutSource(Protocol):
    def collect(self, position: int) -> Rollout:
        """Collective: the rollout that starts at `position` in the prompt order."""


class Publisher(Protocol):
    def publish(self, version: int, exclusive: bool) -> None:
        """Collective: sample from the policy as it is now. `exclusive` keeps the sampler free for an evaluation."""


def penalized_scores(
    episodes: list[Episode], config: Config, moments: Moments | None = None
) -> torch.Tensor:
    """(B,) what the algorithm sees of each episode's reward; 0 where it has none."""
    reward = config.reward
    scores = torch.tensor([episode.reward or 0.0 for episode in episodes], dtype=torch.float64)
    if reward.normalize and moments is not None:
        scores = moments.standardize(scores)
    scores = penalize(
        (scores if reward.clip is None else scores.clamp(-reward.clip, reward.clip)).float(),
        torch.tensor([len(episode.tokens) - episode.start for episode in episodes]),
        torch.tensor([episode.finished for episode in episodes]),
        max_length=config.rollout.max_new_tokens,
        unfinished_score=reward.unfinished_score,
        unfinished_penalty=reward.unfinished_penalty,
        min_length=reward.min_length,
        overlong_buffer=reward.overlong_buffer,
        overlong_factor=reward.overlong_factor,
    )
    return scores * torch.tensor([episode.reward is not None for episode in episodes])


@dataclass
class PromptSource:
    """Samples the next prompts, passing over those that `is_wanted` refuses."""

    generator: RolloutCollector
    prompts: PromptSet
    options: RolloutConfig
    seed: int
    is_wanted: Callable[[int], bool] = lambda index: True

    def collect(self, position: int) -> Rollout:
        draws: list[PromptGroup] = []
        while len(draws) < self.options.prompts:
            index = self.prompts.index_at(position, self.seed)
            if self.is_wanted(index):
                draws.append(
                    PromptGroup(
                        self.prompts[index],
                        index,
                        position,
                        derive_seed(self.seed, "sample", position),
                    )
                )
            position += 1
        episodes = self.generator.run(draws, self.options.samples, self.options.temperature)
        return Rollout(episodes, episodes, draws, position)


@dataclass
class DynamicSampling:
    """DAPO: a group whose task scores are all equal teaches nothing, so further prompts take its place."""

    source: RolloutSource
    options: RolloutConfig
    max_rounds: int

    def collect(self, position: int) -> Rollout:
        total = Rollout([], [], [], position)
        wanted = self.options.prompts * self.options.samples
        for rounds in range(1, self.max_rounds + 1):
            part = self.source.collect(total.position)
            total = Rollout(
                total.episodes,
                total.sampled + part.sampled,
                total.draws + part.draws,
                part.position,
            )
            for start in range(0, len(part.episodes), self.options.samples):
                group = part.episodes[start : start + self.options.samples]
                if len({episode.filter_score for episode in group} - {None}) > 1:
                    total.episodes += group
            if len(total.episodes) >= wanted:
                return Rollout(
                    total.episodes[:wanted],
                    total.sampled,
                    total.draws,
                    total.position,
                    {"rollout/rounds": rounds},
                )
        raise RunError(
            f"After {self.max_rounds} rounds of sampling, only {len(total.episodes) // self.options.samples} of "
            f"{self.options.prompts} groups had scores that differ: the prompts are too hard or too easy for the "
            "policy. Raise algorithm.resample_rounds or rollout.samples, or lower rollout.prompts."
        )


@dataclass
class GreedyBaselines:
    """ReMax: the baseline of each prompt is the score of its greedy response, which is not trained on."""

    source: RolloutSource
    generator: RolloutCollector
    config: Config

    def collect(self, position: int) -> Rollout:
        rollout = self.source.collect(position)
        greedy = self.generator.run(rollout.draws, 1, 0.0)
        scores = dict(
            zip(
                (e.group for e in greedy),
                penalized_scores(greedy, self.config).tolist(),
                strict=True,
            )
        )
        unscored = {episode.group: episode.failures for episode in greedy if episode.reward is None}
        for episode in rollout.episodes:
            episode.baseline = scores[episode.group]
            if episode.group in unscored:  # without a baseline there is no advantage
                episode.reward, episode.failures = None, episode.failures + unscored[episode.group]
        return rollout
