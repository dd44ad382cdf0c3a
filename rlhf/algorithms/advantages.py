"""The built-in advantage estimators."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms.batch import Batch
from rlhf.algorithms.masked import group_totals, select
from rlhf.algorithms.parts import Advantage, WhitenedAdvantage, require
from rlhf.algorithms.returns import discounted_returns, gae


def group_advantages(
    totals: Tensor, groups: Tensor, normalize: bool = True, scored: Tensor | None = None
) -> Tensor:
    """Compare each response's reward with the mean of its group.

    Args:
        totals: Each response's summed reward, (B,).
        groups: The id of each response's group, (B,).
        normalize: If true, the difference is divided by the group's sample deviation.
        scored: False for a response that has no reward, (B,). It is left out of its group.

    Returns:
        The advantages, (B,), which are 0 for unscored responses.

    Examples:
        >>> group_advantages(torch.tensor([3.0, 1.0]), torch.tensor([0, 0]), normalize=False)
        tensor([ 1., -1.])
    """
    if scored is None:
        scored = torch.ones_like(groups, dtype=torch.bool)
    totals = select(totals, scored)
    # In float64, equal rewards leave no rounding residue to be divided by a tiny deviation.
    exact = totals.double()
    sizes = group_totals(scored.double(), groups)
    means = group_totals(exact, groups) / sizes.clamp(min=1)
    advantages = select(exact - means, scored)
    if normalize:
        variances = group_totals(advantages.square(), groups) / (sizes - 1).clamp(min=1)
        advantages = advantages / (variances.sqrt() + 1e-6)
    return advantages.to(totals.dtype)


def leave_one_out_advantages(
    totals: Tensor, groups: Tensor, scored: Tensor | None = None
) -> Tensor:
    """Compare each response's reward with the mean of the others in its group.

    Args:
        totals: Each response's summed reward, (B,).
        groups: The id of each response's group, (B,).
        scored: False for a response that has no reward, (B,). It is left out of its group.

    Returns:
        The advantages, (B,), which are 0 for unscored responses and for a group of one.

    Examples:
        >>> leave_one_out_advantages(torch.tensor([3.0, 1.0]), torch.tensor([0, 0]))
        tensor([ 2., -2.])
    """
    if scored is None:
        scored = torch.ones_like(groups, dtype=torch.bool)
    centred = group_advantages(totals, groups, normalize=False, scored=scored)
    sizes = group_totals(scored.to(centred.dtype), groups)
    # A reward is n / (n - 1) times as far from the mean of the others as from the mean of all n.
    return centred * sizes / (sizes - 1).clamp(min=1)


@dataclass
class GAE(WhitenedAdvantage):
    """PPO's advantage, which is generalised advantage estimation with a critic.

    The last two options are those of VAPO (arXiv 2504.05118), which sets them to 1 and 0.05.

    Args:
        gamma: The discount for each token.
        lam: GAE's lambda. At 1 no critic can bias the advantages. A lower one trusts it more.
        whiten: If true, the advantages are whitened over the whole rollout.
        whiten_rewards: If true, the rewards are first scaled to a variance of 1.
        critic_lam: The lambda of the critic's targets. None means `lam`, but the ridge critic
            always learns real returns.
        length_alpha: If given, the advantages of a response of L tokens use a lambda of
            1 - 1 / max(1, length_alpha * L), so that the score reaches the start of a long one.

    Examples:
        >>> batch = Batch.of(torch.ones(1, 2), rewards=torch.tensor([[0.0, 1.0]]))
        >>> estimator = GAE(lam=0.5, whiten=False, critic_lam=1.0)
        >>> estimator(batch), estimator.returns(batch)
        (tensor([[0.5000, 1.0000]]), tensor([[1., 1.]]))
    """

    gamma: float = 1.0
    lam: float = 1.0
    whiten: bool = True
    whiten_rewards: bool = False
    critic_lam: float | None = None
    length_alpha: float | None = None

    reads = "response"
    needs_critic = True

    def __post_init__(self) -> None:
        require(
            0 <= self.gamma <= 1 and 0 <= self.lam <= 1, "gamma and lam must lie between 0 and 1."
        )
        if self.critic_lam is not None:
            require(0 <= self.critic_lam <= 1, "critic_lam must lie between 0 and 1, or be null.")
        if self.length_alpha is not None:
            require(self.length_alpha > 0, "length_alpha must be above 0, or null.")

    def estimate(self, batch: Batch) -> Tensor:
        lam: float | Tensor = self.lam
        if self.length_alpha is not None:
            lengths = batch.mask.sum(-1).to(batch.rewards.dtype)
            lam = 1 - 1 / (self.length_alpha * lengths).clamp(min=1)
        advantages, _ = gae(batch.rewards, batch.old_values, batch.mask, self.gamma, lam)
        return advantages

    def targets(self, batch: Batch) -> Tensor:
        lam = self.lam if self.critic_lam is None else self.critic_lam
        _, returns = gae(batch.rewards, batch.old_values, batch.mask, self.gamma, lam)
        return returns


@dataclass
class GroupRelative(Advantage):
    """GRPO's advantage, which gives every token its response's `group_advantages`.

    Args:
        normalize: If true, it is divided by the group's deviation. Dr. GRPO turns this off.

    Examples:
        >>> rewards = torch.tensor([[3.0], [1.0]])
        >>> batch = Batch.of(torch.ones(2, 1), rewards=rewards, groups=torch.tensor([0, 0]))
        >>> GroupRelative(normalize=False)(batch).tolist()
        [[1.0], [-1.0]]
    """

    normalize: bool = True

    reads = "totals"
    needs_groups = True

    def __call__(self, batch: Batch) -> Tensor:
        totals = batch.rewards.sum(-1)
        advantages = group_advantages(totals, batch.groups, self.normalize, batch.scored)
        return select(advantages[:, None], batch.mask)


@dataclass
class LeaveOneOut(Advantage):
    """RLOO's advantage, which gives every token its response's `leave_one_out_advantages`.

    Examples:
        >>> rewards = torch.tensor([[3.0], [1.0]])
        >>> batch = Batch.of(torch.ones(2, 1), rewards=rewards, groups=torch.tensor([0, 0]))
        >>> LeaveOneOut()(batch).tolist()
        [[2.0], [-2.0]]
    """

    reads = "totals"
    needs_groups = True

    def __call__(self, batch: Batch) -> Tensor:
        totals = batch.rewards.sum(-1)
        advantages = leave_one_out_advantages(totals, batch.groups, batch.scored)
        return select(advantages[:, None], batch.mask)


@dataclass
class WhitenedReturn(WhitenedAdvantage):
    """The advantage of REINFORCE++, which is the reward to come, whitened over the rollout.

    Args:
        gamma: The discount for each token.

    Examples:
        >>> WhitenedReturn()(Batch.of(torch.ones(1, 3), rewards=torch.ones(1, 3)))
        tensor([[ 1.,  0., -1.]])
    """

    gamma: float = 1.0

    reads = "response"

    def __post_init__(self) -> None:
        require(0 <= self.gamma <= 1, "gamma must lie between 0 and 1.")

    def estimate(self, batch: Batch) -> Tensor:
        return discounted_returns(batch.rewards, batch.mask, self.gamma)


@dataclass
class WhitenedGroup(WhitenedAdvantage):
    """The advantage of REINFORCE++ with a baseline: the reward less its group's mean, whitened.

    Examples:
        >>> rewards = torch.tensor([[2.0], [4.0], [6.0]])
        >>> batch = Batch.of(torch.ones(3, 1), rewards=rewards, groups=torch.tensor([0, 0, 0]))
        >>> WhitenedGroup()(batch).tolist()
        [[-1.0], [0.0], [1.0]]
    """

    reads = "totals"
    needs_groups = True

    def estimate(self, batch: Batch) -> Tensor:
        return GroupRelative(normalize=False)(batch)


@dataclass
class GreedyBaseline(Advantage):
    """ReMax's advantage, which is the reward to come less the score of a greedy response.

    Examples:
        >>> rewards = torch.tensor([[0.0, 3.0]])
        >>> GreedyBaseline()(Batch.of(torch.ones(1, 2), rewards=rewards, baselines=torch.ones(1)))
        tensor([[2., 2.]])
    """

    reads = "response"
    needs_greedy_score = True

    def __call__(self, batch: Batch) -> Tensor:
        returns = discounted_returns(batch.rewards, batch.mask)
        return select(returns - batch.baselines[:, None], batch.mask)
