"""KL divergence, exact or estimated from sampled tokens, and its adaptive coefficient."""

import torch
from torch import Tensor

from rlhf.algorithms.masked import select


def log_ratio(logprobs: Tensor, other_logprobs: Tensor, mask: Tensor) -> Tensor:
    """Subtract log-probs, within bounds that keep the exponential and its gradient finite.

    Args:
        logprobs: The numerator's log-probs, (B, T).
        other_logprobs: The denominator's log-probs, (B, T).
        mask: True at the valid tokens, (B, T).

    Returns:
        The differences, (B, T). They lie between -20 and 20, and are 0 at masked tokens.

    Examples:
        >>> log_ratio(torch.tensor([[-1.0, -99.0]]), torch.tensor([[-3.0, 0.0]]), torch.ones(1, 2))
        tensor([[  2., -20.]])
    """
    difference = select(logprobs, mask) - select(other_logprobs, mask)
    return difference.clamp(-20, 20)


def kl_estimate(
    logprobs: Tensor,
    ref_logprobs: Tensor,
    mask: Tensor,
    estimator: str = "k3",
    old_logprobs: Tensor | None = None,
) -> Tensor:
    """Estimate KL(policy || reference) from each sampled token.

    As a loss, `k1` has no expected gradient, and `k3` has that of KL(reference || policy). The
    others have that of KL(policy || reference).

    Args:
        logprobs: The policy's log-probs, (B, T).
        ref_logprobs: The reference's log-probs, (B, T).
        mask: True at the valid tokens, (B, T).
        estimator: With d = log(policy / reference), `k1` is d, `k2` is d² / 2, and `k3` is
            exp(-d) - 1 + d. `k3_plus` has the value of `k3` and the gradient of `k2`. `k3_ratio`
            is `k3` times the ratio of the policy to the old one.
        old_logprobs: The old policy's log-probs for `k3_ratio`, (B, T). None means the policy's.

    Returns:
        The estimates in nats, (B, T).

    Examples:
        >>> kl_estimate(torch.tensor([[-1.0]]), torch.tensor([[-2.0]]), torch.ones(1, 1), "k2")
        tensor([[0.5000]])
    """
    if estimator == "k1":
        return select(logprobs, mask) - select(ref_logprobs, mask)
    gap = log_ratio(logprobs, ref_logprobs, mask)
    k2 = gap.square() / 2
    k3 = torch.expm1(-gap) + gap
    if estimator == "k2":
        return k2
    if estimator == "k3":
        return k3
    if estimator == "k3_plus":
        return k3.detach() + (k2 - k2.detach())
    if estimator == "k3_ratio":
        if old_logprobs is None:
            old_logprobs = logprobs.detach()
        return k3 * log_ratio(logprobs, old_logprobs, mask).exp()
    raise ValueError(f"Unknown KL estimator {estimator!r}: choose k1, k2, k3, k3_plus or k3_ratio.")


def exact_kl(logprobs: Tensor, ref_logprobs: Tensor, direction: str = "reverse") -> Tensor:
    """Compute the KL divergence between whole distributions over K choices.

    Args:
        logprobs: The policy's log-probs, (..., K), which are -inf at invalid choices.
        ref_logprobs: The reference's log-probs, (..., K), which are -inf at the same choices.
        direction: `reverse` is KL(policy || reference), and `forward` is KL(reference || policy).

    Returns:
        The divergences in nats, (...).

    Examples:
        >>> exact_kl(torch.tensor([0.9, 0.1]).log(), torch.tensor([0.5, 0.5]).log())
        tensor(0.3681)
    """
    orders = {"reverse": (logprobs, ref_logprobs), "forward": (ref_logprobs, logprobs)}
    log_p, log_q = orders[direction]
    valid = logprobs != -torch.inf
    gaps = select(log_p, valid) - select(log_q, valid)
    return (log_p.exp() * gaps).sum(-1)


def exact_entropy(logprobs: Tensor) -> Tensor:
    """Compute the entropy of whole distributions over K choices.

    Args:
        logprobs: The log-probs, (..., K), which are -inf at invalid choices.

    Returns:
        The entropies in nats, (...).

    Examples:
        >>> exact_entropy(torch.tensor([0.5, 0.5, 0.0]).log())
        tensor(0.6931)
    """
    valid = logprobs != -torch.inf
    return -(logprobs.exp() * select(logprobs, valid)).sum(-1)


def approx_kl(logprobs: Tensor, old_logprobs: Tensor, mask: Tensor) -> Tensor:
    """Estimate KL(old || policy), which is how far an update has moved the policy.

    Args:
        logprobs: The current policy's log-probs, (B, T).
        old_logprobs: The log-probs before the update, (B, T).
        mask: True at the valid tokens, (B, T).

    Returns:
        The estimates in nats, (B, T). None of them is negative.

    Examples:
        >>> approx_kl(torch.tensor([[-1.0]]), torch.tensor([[-2.0]]), torch.ones(1, 1))
        tensor([[0.7183]])
    """
    gap = log_ratio(logprobs, old_logprobs, mask)
    return torch.expm1(gap) - gap


def adapt_kl_coef(coef: float, kl: float, target: float, responses: int, horizon: int) -> float:
    """Move the KL coefficient so that the KL approaches its target.

    Args:
        coef: The coefficient that the rollout used.
        kl: The rollout's mean KL, in the units of `target`.
        target: The KL to approach.
        responses: The number of responses in the rollout.
        horizon: The number of responses over which the coefficient may change by about a fifth.

    Returns:
        The coefficient for the next rollout.

    Examples:
        >>> adapt_kl_coef(1.0, kl=12.0, target=6.0, responses=50, horizon=100)
        1.1
    """
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * responses / horizon)
