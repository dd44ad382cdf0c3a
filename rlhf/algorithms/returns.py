"""Credit assignment over time: generalised advantage estimation, and discounted returns."""

import torch
from torch import Tensor

from rlhf.algorithms.masked import select


@torch.no_grad()
def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float | Tensor
) -> tuple[Tensor, Tensor]:
    """Run generalised advantage estimation along each response.

    Masked tokens are stepped over, and nothing is expected after a response's last valid token.

    Args:
        rewards: The reward of each token, (B, T).
        values: The critic's value of the state before each token, (B, T).
        mask: True at the valid tokens, (B, T).
        gamma: The discount for each token.
        lam: At 0 an advantage is the one-step TD error, and at 1 the return less the value. This
            is one number, or one for each response, (B,).

    Returns:
        The advantages and the critic's targets, each (B, T) and 0 at masked tokens.

    Examples:
        >>> rewards = torch.tensor([[0.0, 1.0]])
        >>> gae(rewards, torch.tensor([[0.5, 0.5]]), torch.ones(1, 2), gamma=1.0, lam=0.5)
        (tensor([[0.2500, 0.5000]]), tensor([[0.7500, 1.0000]]))
    """
    mask = mask.bool()
    rewards = select(rewards, mask)
    values = select(values, mask)
    advantages = torch.zeros_like(rewards + values)
    next_value = advantages.new_zeros(len(mask))
    next_advantage = advantages.new_zeros(len(mask))
    for t in reversed(range(mask.shape[1])):
        td_error = rewards[:, t] + gamma * next_value - values[:, t]
        advantage = td_error + gamma * lam * next_advantage
        advantages[:, t] = advantage
        next_advantage = torch.where(mask[:, t], advantage, next_advantage)
        next_value = torch.where(mask[:, t], values[:, t], next_value)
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
    """Run generalised advantage estimation over T steps of N Gymnasium environments.

    Args:
        rewards: The reward of each step, (T, N).
        values: The value of the state before each step, (T, N).
        next_values: The value of the state after each step, (T, N). After a truncation, that is
            the episode's final observation and not the first one of the next episode.
        terminated: True where an episode reached its end, so that no value follows, (T, N).
        truncated: True where an episode was cut off, so that the next value still counts, (T, N).
        gamma: The discount for each step.
        lam: GAE's lambda, as in `gae`.

    Returns:
        The advantages and the critic's targets, each (T, N).

    Examples:
        >>> ones = torch.ones(1, 2)
        >>> terminated = torch.tensor([[True, False]])
        >>> vector_gae(ones, ones, 5 * ones, terminated, ~terminated, gamma=1.0, lam=1.0)
        (tensor([[0., 5.]]), tensor([[1., 6.]]))
    """
    terminated = terminated.bool()
    ended = terminated | truncated.bool()
    td_errors = rewards + gamma * select(next_values, ~terminated) - values
    advantages = torch.zeros_like(td_errors)
    advantage = torch.zeros_like(td_errors[0])
    for t in reversed(range(len(td_errors))):
        advantage = td_errors[t] + gamma * lam * select(advantage, ~ended[t])
        advantages[t] = advantage
    return advantages, advantages + values


def discounted_returns(rewards: Tensor, mask: Tensor, gamma: float = 1.0) -> Tensor:
    """Add up each valid token's reward and the discounted rewards after it.

    Args:
        rewards: The reward of each token, (B, T).
        mask: True at the valid tokens, (B, T).
        gamma: The discount for each token.

    Returns:
        The returns, (B, T), which are 0 at masked tokens.

    Examples:
        >>> discounted_returns(torch.tensor([[0.0, 0.0, 4.0]]), torch.ones(1, 3), gamma=0.5)
        tensor([[1., 2., 4.]])
    """
    _, returns = gae(rewards, torch.zeros_like(rewards), mask, gamma, lam=1.0)
    return returns
