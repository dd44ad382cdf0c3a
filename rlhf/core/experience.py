"""From scored episodes to what the update trains on: log-probabilities, values and advantages.

In shapes, N counts the positions of this rank's responses, which are laid end to end.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, NamedTuple

import torch
from torch import Tensor

from rlhf.algorithms import GAE, Advantage, OptimalAdvantage, ZeroAdvantage, kl_estimate
from rlhf.algorithms.registry import ADVANTAGES
from rlhf.config.schema import RewardConfig
from rlhf.core.collators import Sample
from rlhf.core.critic import RidgeCritic
from rlhf.core.estimation import real_returns, wants_own_targets, with_advantages
from rlhf.core.kl import KL
from rlhf.core.microbatches import MicrobatchRunner
from rlhf.core.policy import Policy
from rlhf.core.ragged import RaggedBatch, end_to_end
from rlhf.core.rollout import Rollout
from rlhf.core.shaping import RewardShaper
from rlhf.data.episode import Episode
from rlhf.errors import refuse_first
from rlhf.models.actor_critic import Reference
from rlhf.utils.devices import memory_advice


class Scores(NamedTuple):
    """A rollout's shaped scores, before any KL penalty, over all ranks.

    Attributes:
        mean: The mean over prompts.
        variance: That of the mean.
        spread: The deviation among scores that are compared: those of one prompt, or all of them
            if each prompt has one. It is None if there are not two to compare.
    """

    mean: float = 0.0
    variance: float = 0.0
    spread: float | None = None

    @classmethod
    def of(cls, scores: Tensor, groups: Tensor) -> "Scores":
        """Summarise scores (B,), given the group of each."""
        if len(scores) < 2:
            return cls()
        _, group, sizes = groups.unique(return_inverse=True, return_counts=True)
        scores = scores.float().double()  # Equal scores then have exactly their mean.
        means = scores.new_zeros(len(sizes)).index_add_(0, group, scores) / sizes
        deviations = scores - (means[group] if sizes.max() > 1 else scores.mean())
        draws = means if len(means) > 1 else scores
        spread = deviations.square().mean().sqrt().item()
        return cls(means.mean().item(), draws.var().item() / len(draws), spread)


@dataclass(frozen=True)
class Experience(Generic[Sample]):
    """The one record that goes from the rollout to the update. Each rank holds its own rows.

    Attributes:
        samples: What the models read.
        batch: What advantages and losses read, without padding. Row i is sample i, and
            `batch.gather_padded()` gives all ranks' rows as a `Batch`.
        kl: The penalty that it was made with.
        has_reference: Whether its `ref_logprobs` are filled.
        max_new_tokens: The limit on a response, by which some aggregations divide.
        is_off_policy: Whether the samples come from older weights, or from another engine.
        awaits_logprobs: Whether the sampler's log-probabilities stand in for the old ones, which
            differ, until the update's first pass gives those.
        awaited: That pass leaves them here, by `places`, on the rank that ran each row.
        places: Where all ranks' rows were in the whole experience, of which this may be a part.
        scores: What `optim.lr=auto` and `kl.target` read of the scores.
        has_other_signal: Whether there is something to learn even where the scores are equal.
        metrics: What was measured, over all ranks, while it was made.
        ridge: The policy's ridge critic, refitted to this too. It takes over after the update.
    """

    samples: list[Sample]
    batch: RaggedBatch
    kl: KL
    has_reference: bool
    max_new_tokens: int
    is_off_policy: bool = False
    awaits_logprobs: bool = False
    awaited: dict[int, Tensor] = field(default_factory=dict)
    places: Sequence[int] = range(sys.maxsize)
    scores: Scores = field(default_factory=Scores)
    has_other_signal: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    ridge: RidgeCritic | None = None

    def take(self, indices: list[int]) -> "Experience[Sample]":
        """Return this rank's part of the rows that have these places in the whole batch."""
        samples = [self.samples[row] for row in self.batch.rows_among(indices)]
        places = [self.places[index] for index in indices]
        return replace(self, samples=samples, batch=self.batch.take(indices), places=places)

    def balanced(
        self, runner: MicrobatchRunner[Sample], passes: Iterable[list[int]]
    ) -> "Experience[Sample]":
        """Move rows away from the ranks that have more than their share of a pass's tokens.

        `passes` holds the rows of each pass. Every rank must call this, with equally many.
        """
        destinations: dict[int, int] = {}
        for rows in passes:
            destinations |= runner.destinations(self.samples, rows)
        samples, batch = self.batch.move(self.samples, destinations)
        return replace(self, samples=samples, batch=batch)


def make_experience(
    rollout: Rollout[Episode],
    policy: Policy,
    reference: Reference | None = None,
    advantage: Advantage | None = None,
    kl: KL | None = None,
) -> Experience[Episode]:
    """Run the models over a rollout, shape its rewards, and estimate the advantages.

    Every rank must call this.

    Args:
        rollout: What `collect` returned.
        policy: The policy that sampled it.
        reference: `policy.reference`, or None if nothing needs one.
        advantage: The estimator. None means `GAE()`.
        kl: The KL penalty. None means no penalty.

    Returns:
        What `Updater.update` trains on. Its `metrics` hold `kl/ref` and
        `critic/explained_variance`.

    Example:
        ```python
        experience = rlhf.make_experience(rollout, policy, policy.reference, GAE(), kl)
        print(experience.batch.gather_padded().advantages)
        ```
    """
    advantage = advantage or GAE()
    kl = kl or KL(0.0)
    _check_fit(rollout, policy, reference, advantage, kl)
    generator, reward, world = rollout.generator, rollout.reward, policy.world
    assert generator is not None
    assert reward is not None
    max_new_tokens = generator.options.max_new_tokens
    reward.moments = reward.moments.add(
        [outcome.reward for outcome in rollout.outcomes if outcome.reward is not None]
    )
    shaper = RewardShaper(reward.options, max_new_tokens, reward.moments)

    # Rows change ranks here, so that each rank has about as many tokens to run.
    batch = _sampled_batch(rollout, shaper, advantage, step=policy.version + 1)
    destinations = policy.runner.destinations(rollout.samples, batch.trained_rows())
    episodes, batch = batch.move(rollout.samples, destinations)

    is_off_policy = generator.is_off_policy or rollout.policy_version != policy.version
    teacher = policy.teacher if policy.teacher and policy.teacher.is_sampled else None
    source = _source_of_old_logprobs(policy, kl, is_off_policy)
    # Our own pass then stands in for the sampler altogether, so that a run can be repeated.
    rescores = source == "sampler" and getattr(generator.interaction, "is_batched_by_clock", False)
    recomputes, awaits_logprobs = source == "own pass" or rescores, source == "update"

    with memory_advice("Lower update.microbatch_tokens."):
        old_logprobs, old_values, states = policy.score(episodes, with_logprobs=recomputes)
        if not recomputes:
            old_logprobs = batch["sampler_logprobs"]
        ref_logprobs = torch.zeros_like(old_logprobs)
        if reference is not None:
            with world.phase("reference"), reference() as network:
                ref_logprobs = policy.runner.score(network, episodes).logprobs

    penalties = kl_estimate(old_logprobs, ref_logprobs, _actions(episodes), kl.options.estimator)
    earned = shaper.token_rewards(episodes, torch.zeros_like(penalties))
    batch = batch.with_tokens(
        old_logprobs=old_logprobs,
        ref_logprobs=ref_logprobs,
        old_values=old_values,
        rewards=earned - kl.coef_in("reward") * penalties,
    )
    metrics: dict[str, float] = {}
    ridge = None
    if advantage.needs_critic:
        returns, predictions = real_returns(advantage, batch), old_values
        if policy.ridge is not None:
            with world.phase("critic"):
                by_row = _states_by_row(states, episodes, batch)
                predictions, values, ridge = policy.ridge.value(batch, by_row, returns)
            batch = batch.with_tokens(old_values=values)
            metrics["critic/loss"] = batch.mean((returns - predictions).square()).item() / 2
        variance, left = batch.variance(returns), batch.variance(returns - predictions)
        metrics["critic/explained_variance"] = (
            float(1 - left / variance) if variance > 1e-12 else 0.0
        )
    is_trained = batch.gather_rows(batch.row_sums(batch["mask"])) > 0
    scores = batch.gather_rows(batch.row_sums(earned))[is_trained]
    batch = with_advantages(advantage, batch, scores_differ=len(scores.unique()) > 1)

    drawn = old_logprobs
    if rollout.versions:
        drawn = as_drawn(old_logprobs, batch["sampler_logprobs"], batch["ages"])
        metrics["rollout/stale_fraction"] = batch.mean((batch["ages"] > 0).float()).item()
        metrics["rollout/token_staleness"] = batch.mean(batch["ages"]).item()
    gaps = (drawn - batch["sampler_logprobs"]).abs()
    metrics["policy/logprob_gap"] = max(world.gather(gaps.max().item() if len(gaps) else 0.0))
    if rescores:
        batch = batch.with_tokens(sampler_logprobs=old_logprobs)
    if reference is not None and not awaits_logprobs:
        kl_of_rows = batch.gather_rows(batch.row_sums(drawn - ref_logprobs))
        metrics["kl/ref"] = kl_of_rows.mean().item()
    if teacher is not None:
        batch, metrics["teacher/kl"] = teacher.add_to_advantages(episodes, batch)
    return Experience(
        samples=episodes,
        batch=batch,
        kl=kl,
        has_reference=reference is not None,
        max_new_tokens=max_new_tokens,
        is_off_policy=is_off_policy,
        awaits_logprobs=awaits_logprobs,
        scores=Scores.of(scores, batch.gather_rows(batch["groups"])[is_trained]),
        has_other_signal=teacher is not None or _has_own_aim(advantage, batch),
        metrics=metrics,
        ridge=ridge,
    )


def as_drawn(logprobs: Tensor, sampler_logprobs: Tensor, ages: Tensor) -> Tensor:
    """Return each token's log-probability under the weights that drew it, given the policy's.

    A log-ratio estimates a KL only on its numerator's own samples. On tokens that were carried
    over, the policy's would understate it, and would count learning as the sampler's error.
    """
    return torch.where(ages > 0, sampler_logprobs, logprobs)


def _has_own_aim(advantage: Advantage, batch: RaggedBatch) -> bool:
    """Whether the user's advantage, or a loss that needs none, goes by more than the scores."""
    if isinstance(advantage, ZeroAdvantage):
        return True
    if isinstance(advantage, GAE) or type(advantage) in ADVANTAGES.values():
        return False
    return bool(batch.mean(batch["advantages"].abs()) > 1e-4)  # above a KL penalty's rounding


def _source_of_old_logprobs(
    policy: Policy, kl: KL, is_off_policy: bool
) -> Literal["sampler", "own pass", "update"]:
    """Say where the old log-probabilities come from.

    The sampler's are exact, unless it rounds differently or has other weights.
    Otherwise a pass of their own computes them now, if anything reads them early.
    If nothing does, the update's first pass gives them for free.
    """
    if not (is_off_policy or policy.precision.is_mixed):
        return "sampler"
    has_sampled_teacher = policy.teacher is not None and policy.teacher.is_sampled
    are_read_now = kl.coef_in("reward") > 0 or kl.is_adaptive or has_sampled_teacher
    return "own pass" if are_read_now or not policy.updates_once else "update"


def _sampled_batch(
    rollout: Rollout[Episode], shaper: RewardShaper, advantage: Advantage, step: int
) -> RaggedBatch:
    """Return a batch with the fields that sampling and scoring have settled."""
    episodes = rollout.samples
    assert rollout.generator is not None
    assert rollout.reward is not None
    groups = [episode.group for episode in episodes]
    widths = [episode.response_width for episode in episodes]
    columns = {draw.group: draw.prompt.columns for draw in rollout.groups}
    batch = RaggedBatch.of(groups, widths, rollout.generator.world, step, columns)

    actions = _actions(episodes)
    is_trained_on = [shaper.is_trained_on(each, advantage.needs_reward) for each in episodes]
    logprobs = end_to_end([episode.logprobs for episode in episodes], torch.float32)
    batch = batch.with_tokens(
        tokens=end_to_end([episode.tokens[episode.start :] for episode in episodes], torch.long),
        mask=actions & batch.to_tokens(torch.tensor(is_trained_on, dtype=torch.bool)),
        sampler_logprobs=torch.zeros(len(actions)).masked_scatter(actions, logprobs),
    )
    if rollout.versions:
        fresh = [rollout.policy_version] * max((each.length for each in episodes), default=0)
        versions = [rollout.versions.get(each.group, fresh)[: each.length] for each in episodes]
        batch = batch.with_tokens(ages=step - 1 - end_to_end(versions, torch.float32))
    if advantage.needs_terms:
        term_scores, term_weights = shaper.terms(episodes, len(rollout.reward.terms))
        batch = batch.with_rows(term_scores=term_scores, term_weights=term_weights)
    return batch.with_rows(
        scored=torch.tensor([episode.reward is not None for episode in episodes], dtype=torch.bool),
        baselines=torch.tensor([episode.score.baseline or 0.0 for episode in episodes]),
    )


def _states_by_row(
    passes: list[tuple[list[int], Tensor]], episodes: list[Episode], batch: RaggedBatch
) -> dict[int, Tensor]:
    """Cut each microbatch's states into those of its rows, and keep the rows that are trained."""
    by_row: dict[int, Tensor] = {}
    for rows, states in passes:
        by_row |= zip(rows, states.split([episodes[row].length for row in rows]), strict=True)
    return {row: by_row[row] for row in batch.trained_rows()}


def _actions(episodes: list[Episode]) -> Tensor:
    """Return which positions of the responses are actions, (N,)."""
    return end_to_end([episode.actions[episode.start :] for episode in episodes], torch.bool)


def _check_fit(
    rollout: Rollout[Any], policy: Policy, reference: Reference | None, advantage: Advantage, kl: KL
) -> None:
    """Refuse parts that would run without an error, and train on something else than is meant."""
    name = type(advantage).__name__
    assert rollout.generator is not None
    assert rollout.reward is not None
    check_advantage(advantage, rollout.group_size, rollout.reward.options)
    refuse_first(
        [
            (
                rollout.generator.policy is not policy,
                "This rollout was sampled from another policy. Collect it with a Generator of "
                "this one.",
            ),
            (
                not rollout.is_trainable,
                "This rollout was collected at a temperature of its own, so it cannot be trained "
                "on. Give the temperature to Policy.load instead.",
            ),
            (
                advantage.needs_critic and not policy.has_critic,
                f"{name} needs a critic. Load the policy with value_head=True.",
            ),
            (
                policy.has_critic and not advantage.needs_critic,
                f"{name} has no use for a critic. Load the policy without one.",
            ),
            (
                policy.ridge is not None and wants_own_targets(advantage),
                f"{name} sets the critic's targets, and the default critic learns real returns. "
                'Load the policy with value_head="gradient".',
            ),
            (
                kl.needs_reference and reference is None,
                "The KL penalty needs a reference. Load the policy with reference=True, and pass "
                "policy.reference; or use KL(coef=0).",
            ),
            (
                kl.options.is_exact,
                f"The estimator {kl.options.estimator} needs a choice policy. Use k1 or k3.",
            ),
            (
                needs_baselines(advantage) and not rollout.has_baselines,
                f"{name} needs a baseline for each prompt, which collect does not sample. Train "
                "it with a Trainer.",
            ),
        ]
    )


def check_advantage(advantage: Advantage, samples: int, reward: RewardConfig) -> None:
    """Refuse an advantage that does not suit the sampling or the reward's options."""
    name = type(advantage).__name__
    refuse_first(
        [
            (
                advantage.needs_groups and samples < 2,
                f"{name} compares the responses to one prompt, so it needs rollout.samples of 2 "
                "or more.",
            ),
            (
                needs_baselines(advantage) and reward.normalize,
                f"The baselines of {name} are in the reward's own units. Set "
                "reward.normalize=false.",
            ),
            (
                advantage.needs_terms and (reward.normalize or reward.clip is not None),
                f"{name} reads each term of the reward, while reward.normalize and reward.clip "
                "change only their sum. Set reward.normalize=false and reward.clip=null.",
            ),
        ]
    )


def needs_baselines(advantage: Advantage) -> bool:
    """Whether the advantage reads `Batch.baselines`."""
    return advantage.needs_greedy_score or isinstance(advantage, OptimalAdvantage)
