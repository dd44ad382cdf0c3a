"""Sample and score the responses to a batch of prompts."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic

from rlhf.core.carry_over import Backlog
from rlhf.core.collators import Sample
from rlhf.core.generator import Generator
from rlhf.core.prompts import PromptGroup
from rlhf.core.reward import Reward
from rlhf.data.episode import Episode, Outcome
from rlhf.data.prompts import Prompt
from rlhf.distributed.sharing import even_share
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.inference.sampling import Limits
from rlhf.tracking.rows import rollout_metrics
from rlhf.utils.devices import memory_advice


@dataclass
class Rollout(Generic[Sample]):
    """All that was sampled for one step. Each rank holds only its own episodes.

    Attributes:
        samples: This rank's part of what the step trains on.
        episodes: This rank's episodes, with any that a source has filtered out of `samples`.
        outcomes: A few numbers about each such episode of all ranks, in the order of the groups.
        policy_version: The oldest version of the policy that sampled.
        groups: The prompts that were drawn, on all ranks.
        group_size: The responses to each of them.
        generator: What sampled them, if that is a language model.
        reward: What scored them.
        is_trainable: Whether they were drawn from the distribution that training scores.
        has_baselines: Whether a source has given each sample its `baseline`.
        position: Where in the data's order the next rollout starts.
        bookmarks: Where each Gymnasium environment stands, for a resume.
        source_metrics: What the source has to report.
        versions: With `carry_over`, the version that drew each position of a group's responses.
        backlog: With `carry_over`, what it has left for later steps.
    """

    samples: list[Sample]
    episodes: list[Episode]
    outcomes: list[Outcome]
    policy_version: int
    groups: list[PromptGroup] = field(default_factory=list)
    group_size: int = 1
    generator: Generator | None = None
    reward: Reward | None = None
    is_trainable: bool = True
    has_baselines: bool = False
    position: int = 0
    bookmarks: list[Any] = field(default_factory=list)
    source_metrics: dict[str, float] = field(default_factory=dict)
    versions: dict[int, list[int]] = field(default_factory=dict)
    backlog: Backlog | None = None

    @cached_property
    def metrics(self) -> dict[str, float]:
        """`reward/mean`, `response/length` and the like, over all ranks and before any penalty."""
        needs_reward = self.reward is None or self.reward.is_needed
        return rollout_metrics(self.outcomes, needs_reward) | self.source_metrics


def collect(
    generator: Generator,
    reward: Reward,
    batch: Sequence[PromptGroup],
    samples: int = 1,
    *,
    temperature: float | None = None,
    limits: Limits | None = None,
) -> Rollout[Episode]:
    """Sample responses from the policy's current weights, and score them.

    Every rank must call this with the same batch. The ranks share the responses out. If the
    generator has `carry_over`, it returns as many groups as the batch has, but the oldest that have
    finished, and older weights may have begun them. A `temperature` turns that off for the call.

    Args:
        generator: Samples the responses.
        reward: Scores them.
        batch: One of the batches of `Prompts.batches`.
        samples: The number of responses to each prompt.
        temperature: Another one than the policy's, for a rollout that is only looked at. 0 decodes
            greedily.
        limits: With a `temperature`, other limits than the generator's.

    Returns:
        The rollout. Its `episodes` each have a `prompt`, a `response` and a `reward`.

    Example:
        ```python
        rollout = rlhf.collect(generator, reward, batch, samples=4)
        print(rollout.metrics["reward/mean"], rollout.episodes[0].response)
        ```
    """
    if samples < 1 or not batch:
        raise UserError("collect needs at least one prompt, and at least one sample of each.")
    policy = generator.policy
    world = policy.world
    reward.prepare(batch[0].prompts, policy, generator.options.max_new_tokens)
    if not generator.is_ahead:
        generator.publish()
    version = generator.version
    assert version is not None

    is_trainable = temperature is None
    if temperature is None:
        temperature, limits = policy.temperature, generator.training_limits
    finished = None
    if is_trainable and generator.backlog is not None:
        finished, prompts, episodes = generator.generate_with_backlog(batch, samples)
        batch = finished.groups
    else:
        prompts, episodes = generator.generate(batch, samples, temperature, limits or Limits())

    # A reward may compare a group's episodes, so they come together first. But the instances of
    # `env.factory`, which rewards read, cannot travel.
    scores_in_place = generator.interaction is not None and generator.interaction.has_instances
    if not scores_in_place:
        prompts, episodes = _reunite_groups(batch, samples, prompts, episodes, world)
    with world.phase("reward"), memory_advice("Lower update.microbatch_tokens."):
        reward.score(prompts, episodes, version)
    if is_trainable and (reward.options.normalize or reward.options.clip is not None):
        with world.propagate_errors():
            if any(episode.score.token_rewards for episode in episodes):
                raise UserError(
                    "The reward gives a number for each token, but reward.normalize and "
                    "reward.clip rescale the whole score, which would all go to the last token. "
                    "Set reward.normalize=false and reward.clip=null, or give one number in all."
                )
    for episode in episodes:
        episode.transcript.environment = None
    if scores_in_place:
        _, episodes = _reunite_groups(batch, samples, prompts, episodes, world)

    outcomes = gather_outcomes(episodes, world)
    rollout = Rollout(
        episodes, episodes, outcomes, version, list(batch), samples, generator, reward, is_trainable
    )
    if finished is not None:
        rollout.versions, rollout.source_metrics = finished.versions, finished.metrics
        rollout.policy_version = min(versions[0] for versions in finished.versions.values())
        rollout.backlog = generator.backlog
    return rollout


def gather_outcomes(episodes: list[Episode], world: World) -> list[Outcome]:
    """Return the outcomes of all ranks' episodes, given this rank's. Every rank must call this."""
    by_rank = world.gather([Outcome.of(episode) for episode in episodes])
    outcomes = [Outcome(*fields) for rank in by_rank for fields in rank]
    return sorted(outcomes, key=lambda outcome: outcome.group)


def _reunite_groups(
    groups: Sequence[PromptGroup],
    samples: int,
    prompts: list[Prompt],
    episodes: list[Episode],
    world: World,
) -> tuple[list[Prompt], list[Episode]]:
    """Move each group to the first rank that sampled one of its episodes."""
    first_rank: dict[int, int] = {}
    for rank in range(world.size):
        share = even_share(len(groups) * samples, rank, world.size)
        for request in range(share.start, share.stop):
            first_rank.setdefault(groups[request // samples].group, rank)

    # Every rank has the data's prompts. Their columns may hold anything, and do not travel.
    # So only a prompt that an environment has reworded is sent, and without them.
    prompt_of_group = {draw.group: draw.prompt for draw in groups}
    outgoing = defaultdict(list)
    for prompt, episode in zip(prompts, episodes, strict=True):
        reworded = None
        if prompt is not prompt_of_group[episode.group]:
            reworded = replace(prompt, columns={})
        outgoing[first_rank[episode.group]].append((reworded, episode))
    prompts = []
    episodes = []
    for reworded, episode in itertools.chain(*world.exchange(outgoing)):
        prompt = prompt_of_group[episode.group]
        prompts.append(replace(reworded, columns=prompt.columns) if reworded else prompt)
        episodes.append(episode)
    return prompts, episodes
