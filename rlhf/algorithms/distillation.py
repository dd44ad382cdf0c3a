"""The mathematics of on-policy distillation (arXiv 2306.13649)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms.batch import Batch
from rlhf.algorithms.parts import Advantage


@dataclass
class ZeroAdvantage(Advantage):
    """The advantage of a run that learns from a teacher alone. It ignores the rewards.

    Examples:
        >>> ZeroAdvantage()(Batch.of(torch.ones(1, 2), rewards=torch.tensor([[0.0, 1.0]])))
        tensor([[0., 0.]])
    """

    reads = "response"
    needs_reward = False

    def __call__(self, batch: Batch) -> Tensor:
        return torch.zeros_like(batch.rewards)


def generalized_jsd(logprobs: Tensor, teacher_logprobs: Tensor, beta: float) -> Tensor:
    """Compute beta * KL(teacher || m) + (1 - beta) * KL(policy || m) over a whole vocabulary.

    The mixture m is beta * teacher + (1 - beta) * policy. The formula vanishes at either end, so
    there the result is the KL divergence that it becomes proportional to.

    Args:
        logprobs: The policy's finite log-probs, (..., vocabulary). They carry the gradient.
        teacher_logprobs: The teacher's finite log-probs, (..., vocabulary).
        beta: From 0, which gives KL(teacher || policy), to 1, which gives KL(policy || teacher).

    Returns:
        The divergences in nats, (...).

    Examples:
        >>> policy = torch.tensor([0.9, 0.1]).log()
        >>> teacher = torch.tensor([0.5, 0.5]).log()
        >>> torch.stack([generalized_jsd(policy, teacher, beta) for beta in (0, 0.5, 1)])
        tensor([0.5108, 0.1017, 0.3681])
    """
    if beta == 0:
        return _kl(teacher_logprobs, logprobs)
    if beta == 1:
        return _kl(logprobs, teacher_logprobs)
    mixture = torch.logaddexp(teacher_logprobs + math.log(beta), logprobs + math.log1p(-beta))
    return beta * _kl(teacher_logprobs, mixture) + (1 - beta) * _kl(logprobs, mixture)


def _kl(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    return (logprobs.exp() * (logprobs - other_logprobs)).sum(-1)
