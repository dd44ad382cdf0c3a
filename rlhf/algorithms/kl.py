"""KL divergence, exact or estimated from sampled tokens, and the adaptive coefficient."""

import torch
from torch import Tensor

from rlhf.algorithms.masked import select


def log_ratio(logprobs: Tensor, other_logprobs: Tensor, mask: Tensor) -> Tensor:
    """The difference (B, T), masked and bounded so that its exponential and that one's gradient are finite."""
    return (select(logprobs, mask) - select(other_logprobs, mask)).clamp(-20, 20)


def kl_estimate(
    logprobs: Tensor,
    ref_logprobs: Tensor,
    mask: Tensor,
    estimator: str = "k3",
    old_logprobs: Tensor | None = None,
) -> Tensor:
    """Per-token estimates (B, T) of KL(policy || reference).

    As a loss, k1 has no expected gradient and k3 has that of the forward KL. k2, k3_plus (k3's value with k2's
    gradient) and k3_ratio (k3 times the ratio to `old_logprobs`) have that of the reverse KL.
    """
    if estimator == "k1":
        return select(logprobs, mask) - select(ref_logprobs, mask)
    gap = log_ratio(logprobs, ref_logprobs, mask)
    k2, k3 = gap.square() / 2, torch.expm1(-gap) + gap
    match estimator:
        case "k2":
            return k2
        case "k3":
            return k3
        case "k3_plus":
            return k3.detach() + (k2 - k2.detach())
        case "k3_ratio":
            return (
                k3
                * log_ratio(
                    logprobs, logprobs.detach() if old_logprobs is None else old_logprobs, mask
                ).exp()
            )
    raise ValueError(f"Unknown KL estimator {estimator!r}: choose k1, k2, k3, k3_plus or k3_ratio.")


def exact_kl(logprobs: Tensor, ref_logprobs: Tensor, direction: str = "reverse") -> Tensor:
    """(...) from whole distributions (..., K) that are -inf at the same, invalid choices.

    `reverse` is KL(policy || reference), and `forward` is KL(reference || policy).
    """
    first, second = {"reverse": (logprobs, ref_logprobs), "forward": (ref_logprobs, logprobs)}[
        direction
    ]
    valid = logprobs != -torch.inf
    return (first.exp() * (select(first, valid) - select(second, valid))).sum(-1)


def exact_entropy(logprobs: Tensor) -> Tensor:
    """(...) from log-probabilities (..., K) that are -inf at invalid choices."""
    return -(logprobs.exp() * select(logprobs, logprobs != -torch.inf)).sum(-1)


def approx_kl(logprobs: Tensor, old_logprobs: Tensor, mask: Tensor) -> Tensor:
    """Per-token estimates (B, T) of KL(old || policy), never negative: how far this update has moved."""
    gap = log_ratio(logprobs, old_logprobs, mask)
    return torch.expm1(gap) - gap


def adapt_kl_coef(coef: float, kl: float, target: float, responses: int, horizon: int) -> float:
    """The coefficient after a rollout of `responses` whose mean KL was `kl`, in the units of `target`."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * responses / horizon)
