"""Advantage estimators."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms.batch import Batch
from rlhf.algorithms.masked import group_totals, select, whiten
from rlhf.algorithms.parts import Advantage, require


@torch.no_grad()
def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Advantages and returns, (B, T) like the inputs. Masked tokens are stepped over, and the last one is terminal."""
    mask = mask.bool()
    rewards, values = select(rewards, mask), select(values, mask)
    advantages = torch.zeros_like(rewards + values)
    next_value = running = advantages.new_zeros(len(mask))
    for t in reversed(range(mask.shape[1])):
        delta = rewards[:, t] + gamma * next_value - values[:, t]
        running = torch.where(mask[:, t], delta + gamma * lam * running, running)
        next_value = torch.where(mask[:, t], values[:, t], next_value)
        advantages[:, t] = running
    return select(advantages, mask), select(advantages + values, mask)


@torch.no_grad()
def vector_gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    gamma: float,
    lam: float,
) -> tuple[Tensor, Tensor]:
    """Advantages and returns for T steps of N environments, (T, N) like the inputs.

    `next_values` are those of each step's true successor: after a truncation the final observation, not the reset's.
    """
    terminated, ended = terminated.bool(), terminated.bool() | truncated.bool()
    deltas = rewards + gamma * select(next_values, ~terminated) - values
    advantages, running = torch.zeros_like(deltas), torch.zeros_like(deltas[0])
    for t in reversed(range(len(deltas))):
        advantages[t] = running = deltas[t] + gamma * lam * select(running, ~ended[t])
    return advantages, advantages + values


def discounted_returns(rewards: Tensor, mask: Tensor, gamma: float = 1.0) -> Tensor:
    """The discounted sum (B, T) of each valid token's reward and those after it."""
    return gae(rewards, torch.zeros_like(rewards), mask, gamma, 1.0)[1]


def group_advantages(
    totals: Tensor, groups: Tensor, normalize: bool = True, scored: Tensor | None = None
) -> Tensor:
    """Each total (B,) less its group's mean, over the group's deviation if `normalize`. Unscored rows get 0."""
    scored = torch.ones_like(groups, dtype=torch.bool) if scored is None else scored
    totals = select(totals, scored)
    exact = (
        totals.double()
    )  # so that equal rewards leave no residue to be divided by a tiny deviation
    size = group_totals(scored.double(), groups)
    centred = select(exact - group_totals(exact, groups) / size.clamp(min=1), scored)
    if normalize:
        centred = centred / (
            (group_totals(centred.square(), groups) / (size - 1).clamp(min=1)).sqrt() + 1e-6
        )
    return centred.to(totals.dtype)


def leave_one_out_advantages(
    totals: Tensor, groups: Tensor, scored: Tensor | None = None
) -> Tensor:
    """Each total (B,) less the mean of the others in its group."""
    centred = group_advantages(totals, groups, normalize=False, scored=scored)
    size = group_totals(
        torch.ones_like(centred) if scored is None else scored.to(centred.dtype), groups
    )
    return centred * size / (size - 1).clamp(min=1)


@dataclass
class GAE(Advantage):
    gamma: float = 1.0
    lam: float = 0.95
    whiten: bool = True
    whiten_rewards: bool = False

    needs_critic = True

    def __post_init__(self) -> None:
        require(
            0 <= self.gamma <= 1 and 0 <= self.lam <= 1, "gamma and lam must lie between 0 and 1."
        )

    def __call__(self, batch: Batch) -> Tensor:
        advantages, _ = self._estimate(batch)
        return whiten(advantages, batch.mask) if self.whiten else advantages

    def returns(self, batch: Batch) -> Tensor:
        return self._estimate(batch)[1]

    def _estimate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        rewards = (
            whiten(batch.rewards, batch.mask, keep_mean=True)
            if self.whiten_rewards
            else batch.rewards
        )
        return gae(rewards, batch.old_values, batch.mask, self.gamma, self.lam)


@dataclass
class GroupRelative(Advantage):
    """GRPO; Dr. GRPO without `normalize`."""

    normalize: bool = True

    needs_groups = True

    def __call__(self, batch: Batch) -> Tensor:
        advantages = group_advantages(
            batch.rewards.sum(-1), batch.groups, self.normalize, batch.scored
        )
        return select(advantages[:, None], batch.mask)


@dataclass
class LeaveOneOut(Advantage):
    """RLOO."""

    needs_groups = True

    def __call__(self, batch: Batch) -> Tensor:
        return select(
            leave_one_out_advantages(batch.rewards.sum(-1), batch.groups, batch.scored)[:, None],
            batch.mask,
        )


@dataclass
class WhitenedReturn(Advantage):
    """REINFORCE++."""

    gamma: float = 1.0

    def __post_init__(self) -> None:
        require(0 <= self.gamma <= 1, "gamma must lie between 0 and 1.")

    def __call__(self, batch: Batch) -> Tensor:
        return whiten(discounted_returns(batch.rewards, batch.mask, self.gamma), batch.mask)


@dataclass
class WhitenedGroup(Advantage):
    """REINFORCE++ with the group baseline."""

    needs_groups = True

    def __call__(self, batch: Batch) -> Tensor:
        return whiten(GroupRelative(normalize=False)(batch), batch.mask)


@dataclass
class GreedyBaseline(Advantage):
    """ReMax."""

    needs_greedy_score = True

    def __call__(self, batch: Batch) -> Tensor:
        return select(
            discounted_returns(batch.rewards, batch.mask) - batch.baselines[:, None], batch.mask
        )
