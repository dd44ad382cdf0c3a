"""A*-PO (arXiv 2505.20686) and REBEL (arXiv 2404.16767).

Both regress a response's log-ratio onto its advantage, so their loss is one number a response. It
is copied to each of the response's tokens, and `seq_mean_token_mean` averages the copies.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms.batch import Batch
from rlhf.algorithms.masked import group_totals, select
from rlhf.algorithms.parts import Advantage, Loss, TokenLoss, require


def optimal_value(scores: Tensor, beta: float = 0.5) -> Tensor:
    """Estimate V*, the value of the best KL-regularised policy, as beta log mean exp(score / beta).

    Args:
        scores: The scores of N responses sampled from the reference, (..., N).
        beta: A large one gives the mean score, and a small one the best score.

    Returns:
        The estimates, (...).

    Examples:
        >>> optimal_value(torch.tensor([0.0, 1.0]))
        tensor(0.7169)
    """
    samples = scores.shape[-1]
    if beta <= 0 or samples == 0:
        raise ValueError("V* needs a positive beta and at least one score.")
    return beta * (torch.logsumexp(scores / beta, -1) - math.log(samples))


def _response_log_ratio(logprobs: Tensor, other_logprobs: Tensor, mask: Tensor) -> Tensor:
    """Return the log-ratio of each whole response, (B, 1)."""
    return (select(logprobs, mask) - select(other_logprobs, mask)).sum(-1, keepdim=True)


def _response_advantage(batch: Batch) -> Tensor:
    """Return the mean advantage of each response's tokens, (B, 1)."""
    lengths = batch.mask.sum(-1, keepdim=True).clamp(min=1)
    return select(batch.advantages, batch.mask).sum(-1, keepdim=True) / lengths


@dataclass
class OptimalAdvantage(Advantage):
    """A*-PO's advantage, which is the reward less V*. Its options are those of estimating V*.

    Args:
        beta: The temperature of `optimal_value`, in units of the reward.
        samples: How many responses are sampled from the reference for each prompt.
        filter_unsolved: If true, a prompt that none of those responses solved is not trained on.
        solved_score: The score from which a response solves its prompt.

    Examples:
        >>> rewards = torch.tensor([[0.0, 3.0]])
        >>> OptimalAdvantage()(Batch.of(torch.ones(1, 2), rewards=rewards, baselines=torch.ones(1)))
        tensor([[2., 2.]])
    """

    beta: float = 0.5
    samples: int = 8
    filter_unsolved: bool = False
    solved_score: float = 1.0

    reads = "totals"

    def __post_init__(self) -> None:
        require(
            self.beta > 0,
            "beta must be above 0; a large one gives the mean score, a small one the best.",
        )
        require(self.samples >= 1, "samples must be at least 1.")

    def __call__(self, batch: Batch) -> Tensor:
        advantages = batch.rewards.sum(-1) - batch.baselines
        return select(advantages[:, None], batch.mask)


@dataclass
class APO(Loss):
    """A*-PO's loss, which is (beta * log(policy / reference) - A)² for each whole response.

    Args:
        beta: The strength of the anchor to the reference, in units of the reward.

    Examples:
        >>> batch = Batch.of(torch.ones(1, 2), advantages=torch.ones(1, 2))
        >>> APO(beta=0.5)(torch.tensor([[-1.0, -1.0]]), batch).values
        tensor([[4., 4.]])
    """

    beta: float = 1e-3

    needs_reference = True
    allows_kl = False
    needs_correction = False
    aggregation = "seq_mean_token_mean"

    def __post_init__(self) -> None:
        require(self.beta > 0, "beta must be above 0.")

    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        log_ratio = _response_log_ratio(logprobs, batch.ref_logprobs, batch.mask)
        residual = self.beta * log_ratio - _response_advantage(batch)
        return TokenLoss(select(residual.square(), batch.mask))


@dataclass
class REBEL(Loss):
    """REBEL's loss, which is the mean of (e - e')² over all pairs of responses in a group.

    A response's residual e is log(policy / old) - eta * A. The mean over pairs is twice the sample
    variance of e, so once the group's mean is known, each response's part stands alone.

    Args:
        eta: How far a unit of advantage should move a response's log-probability.

    Examples:
        >>> from dataclasses import replace
        >>> advantages = torch.tensor([[1.0], [-1.0]])
        >>> batch = Batch.of(torch.ones(2, 1), advantages=advantages, groups=torch.tensor([0, 0]))
        >>> logprobs = torch.zeros(2, 1)
        >>> batch = replace(batch, prepared=REBEL().prepare(logprobs, batch))
        >>> REBEL()(logprobs, batch).values.mean()
        tensor(4.)
    """

    eta: float = 1.0

    reads = "totals"
    needs_groups = True
    needs_correction = False
    aggregation = "seq_mean_token_mean"

    def __post_init__(self) -> None:
        require(self.eta > 0, "eta must be above 0.")

    def prepare(self, logprobs: Tensor, batch: Batch) -> Tensor:
        """Return the mean residual of each response's group, and its weight, (B, 1, 2)."""
        residuals = self._residuals(logprobs, batch)[:, 0]
        is_trained = batch.mask.any(-1)
        sizes = group_totals(is_trained.to(residuals.dtype), batch.groups)
        means = group_totals(residuals, batch.groups) / sizes.clamp(min=1)
        pair_weights = torch.where(sizes > 1, 2 * sizes / (sizes - 1).clamp(min=1), 0.0)
        return torch.stack([means, pair_weights], -1)[:, None]

    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        means, pair_weights = batch.prepared.unbind(-1)
        deviations = self._residuals(logprobs, batch) - means
        return TokenLoss(select(pair_weights * deviations.square(), batch.mask))

    def _residuals(self, logprobs: Tensor, batch: Batch) -> Tensor:
        log_ratio = _response_log_ratio(logprobs, batch.old_logprobs, batch.mask)
        return log_ratio - self.eta * _response_advantage(batch)
