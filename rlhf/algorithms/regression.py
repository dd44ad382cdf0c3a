"""A*-PO (arXiv 2505.20686) and REBEL (arXiv 2404.16767): regress a response's log-ratio onto its advantage.

Both losses are one number a response. Copied to each of its tokens, `seq_mean_token_mean` averages them.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms.batch import Batch
from rlhf.algorithms.masked import group_totals, select
from rlhf.algorithms.parts import Advantage, Loss, TokenLoss, require


def optimal_value(scores: Tensor, beta: float = 0.5) -> Tensor:
    """V* (...) from the scores (..., N) of responses sampled from the reference: between their mean and their best."""
    if beta <= 0 or scores.shape[-1] == 0:
        raise ValueError("V* needs a positive beta and at least one score.")
    return beta * (torch.logsumexp(scores / beta, -1) - math.log(scores.shape[-1]))


def _residual(
    logprobs: Tensor, anchor: Tensor, batch: Batch, ratio_scale: float, advantage_scale: float
) -> Tensor:
    """(B, 1): a response's summed log-ratio to `anchor` less its advantage, each scaled."""
    log_ratio = (select(logprobs, batch.mask) - select(anchor, batch.mask)).sum(-1, keepdim=True)
    lengths = batch.mask.sum(-1, keepdim=True).clamp(min=1)
    advantage = select(batch.advantages, batch.mask).sum(-1, keepdim=True) / lengths
    return ratio_scale * log_ratio - advantage_scale * advantage


@dataclass
class OptimalAdvantage(Advantage):
    """The score less V*. The options are those of stage 1, which estimates V*."""

    beta: float = 0.5
    samples: int = 8
    filter_unsolved: bool = False
    solved_score: float = 1.0  # a prompt is solved when one of its samples scores this much

    def __post_init__(self) -> None:
        require(
            self.beta > 0,
            "beta must be above 0; a large one gives the mean score, a small one the best.",
        )
        require(self.samples >= 1, "samples must be at least 1.")

    def __call__(self, batch: Batch) -> Tensor:
        return select((batch.rewards.sum(-1) - batch.baselines)[:, None], batch.mask)


@dataclass
class APO(Loss):
    beta: float = 1e-3

    needs_reference = True
    allows_kl = False
    needs_correction = False
    aggregation = "seq_mean_token_mean"

    def __post_init__(self) -> None:
        require(self.beta > 0, "beta must be above 0.")

    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        return TokenLoss(
            select(
                _residual(logprobs, batch.ref_logprobs, batch, self.beta, 1.0).square(), batch.mask
            )
        )


@dataclass
class REBEL(Loss):
    """The mean of (e - e')² over all pairs of a group, where e = log(policy / old) - eta * reward.

    That is twice the sample variance of e. With the group's mean of e known, each response's part stands alone.
    """

    eta: float = 1.0

    needs_groups = True
    needs_correction = False
    aggregation = "seq_mean_token_mean"

    def __post_init__(self) -> None:
        require(self.eta > 0, "eta must be above 0.")

    def prepare(self, logprobs: Tensor, batch: Batch) -> Tensor:
        residual = _residual(logprobs, batch.old_logprobs, batch, 1.0, self.eta)[:, 0]
        size = group_totals(batch.mask.any(-1).to(residual.dtype), batch.groups)
        mean = group_totals(residual, batch.groups) / size.clamp(min=1)
        pair_weight = torch.where(size > 1, 2 * size / (size - 1).clamp(min=1), 0.0)
        return torch.stack([mean, pair_weight], -1)[:, None]

    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        mean, pair_weight = batch.prepared.unbind(-1)
        residual = _residual(logprobs, batch.old_logprobs, batch, 1.0, self.eta)
        return TokenLoss(select(pair_weight * (residual - mean).square(), batch.mask))
