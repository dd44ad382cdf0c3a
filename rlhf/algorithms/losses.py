"""Policy-gradient losses with a clipped ratio, and the critic's loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms.batch import Batch
from rlhf.algorithms.kl import log_ratio
from rlhf.algorithms.masked import select
from rlhf.algorithms.parts import Loss, TokenLoss, require


def importance_ratio(logprobs: Tensor, old_logprobs: Tensor, mask: Tensor) -> Tensor:
    """Divide each token's probability under the policy by that under the old policy.

    Args:
        logprobs: The current policy's log-probs, (B, T).
        old_logprobs: The old policy's log-probs, (B, T).
        mask: True at the valid tokens, (B, T).

    Returns:
        The ratios, (B, T), which are 1 at masked tokens.

    Examples:
        >>> importance_ratio(torch.tensor([[-1.0]]), torch.tensor([[-2.0]]), torch.ones(1, 1))
        tensor([[2.7183]])
    """
    return log_ratio(logprobs, old_logprobs, mask).exp()


def sequence_ratio(logprobs: Tensor, old_logprobs: Tensor, mask: Tensor) -> Tensor:
    """Compute GSPO's ratio, which is the geometric mean of a response's importance ratios.

    Args:
        logprobs: The current policy's log-probs, (B, T).
        old_logprobs: The old policy's log-probs, (B, T).
        mask: True at the valid tokens, (B, T).

    Returns:
        The ratios, (B, T). Each token has its response's value, and its own gradient.

    Examples:
        >>> sequence_ratio(torch.tensor([[1.0, 4.0]]).log(), torch.zeros(1, 2), torch.ones(1, 2))
        tensor([[2., 2.]])
    """
    logprobs = select(logprobs, mask)
    gaps = logprobs.detach() - select(old_logprobs, mask)
    lengths = mask.sum(-1, keepdim=True).clamp(min=1)
    mean_gap = gaps.sum(-1, keepdim=True) / lengths
    zero_with_gradient = logprobs - logprobs.detach()
    return select(mean_gap + zero_with_gradient, mask).clamp(max=10).exp()


def clip_loss(
    ratio: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
) -> TokenLoss:
    """Compute PPO's clipped surrogate loss.

    Args:
        ratio: The importance ratios, (B, T). They carry the gradient.
        advantages: The advantages, (B, T).
        mask: True at the valid tokens, (B, T).
        clip_low: A token with a negative advantage has no gradient below a ratio of 1 - clip_low.
        clip_high: A token with a positive advantage has none above a ratio of 1 + clip_high.
        dual_clip: If given, a token with a negative advantage also has none above this ratio.

    Returns:
        The losses, with the metrics `clip_fraction` and `dual_clip_fraction`.

    Examples:
        >>> clip_loss(torch.tensor([[1.1, 2.0]]), torch.ones(1, 2), torch.ones(1, 2)).values
        tensor([[-1.1000, -1.2000]])
    """
    advantages = select(advantages, mask)
    ratio = select(ratio, mask)
    rose_too_far = (advantages > 0) & (ratio > 1 + clip_high)
    fell_too_far = (advantages < 0) & (ratio < 1 - clip_low)
    clipped = rose_too_far | fell_too_far
    bounded = torch.where(clipped, ratio.clamp(1 - clip_low, 1 + clip_high), ratio)
    dual_clipped = torch.zeros_like(clipped)
    if dual_clip is not None:
        dual_clipped = (advantages < 0) & (ratio > dual_clip)
        bounded = torch.where(dual_clipped, dual_clip, bounded)
    metrics = {"clip_fraction": clipped, "dual_clip_fraction": dual_clipped}
    return TokenLoss(-advantages * bounded, metrics)


def cispo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip_low: float,
    clip_high: float,
) -> TokenLoss:
    """Compute REINFORCE's loss weighted by the clipped ratio, so a clipped token has a gradient.

    Args:
        logprobs: The current policy's log-probs, (B, T). They carry the gradient.
        old_logprobs: The old policy's log-probs, (B, T).
        advantages: The advantages, (B, T).
        mask: True at the valid tokens, (B, T).
        clip_low: The weight is at least 1 - clip_low.
        clip_high: The weight is at most 1 + clip_high.

    Returns:
        The losses, with the metric `clip_fraction`.

    Examples:
        >>> ones = torch.ones(1, 1)
        >>> cispo_loss(-ones, -2 * ones, ones, ones, clip_low=1.0, clip_high=0.2).values
        tensor([[1.2000]])
    """
    ratio = importance_ratio(logprobs.detach(), old_logprobs, mask)
    weight = ratio.clamp(1 - clip_low, 1 + clip_high)
    losses = -weight * select(advantages, mask) * select(logprobs, mask)
    return TokenLoss(losses, {"clip_fraction": weight != ratio})


def value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    mask: Tensor,
    clip: float | None = None,
    huber_delta: float | None = None,
) -> TokenLoss:
    """Compute the critic's loss, which is half of its squared error.

    Args:
        values: The critic's current values, (B, T). They carry the gradient.
        old_values: Its values before the update, (B, T).
        returns: Its targets, (B, T).
        mask: True at the valid tokens, (B, T).
        clip: If given, a second loss holds each value within this distance of the old one, and
            the larger of the two losses counts.
        huber_delta: If given, the loss grows only linearly beyond an error of this size.

    Returns:
        The losses, with the metric `clip_fraction`.

    Examples:
        >>> ones = torch.ones(1, 1)
        >>> value_loss(values=ones, old_values=ones, returns=3 * ones, mask=ones).values
        tensor([[2.]])
    """
    values = select(values, mask)
    old_values = select(old_values, mask)
    returns = select(returns, mask)
    losses = _regression_loss(values, returns, huber_delta)
    clipped_losses = losses
    if clip is not None:
        clipped_values = values.clamp(old_values - clip, old_values + clip)
        clipped_losses = _regression_loss(clipped_values, returns, huber_delta)
    is_clipped = clipped_losses > losses
    return TokenLoss(torch.where(is_clipped, clipped_losses, losses), {"clip_fraction": is_clipped})


def _regression_loss(predictions: Tensor, targets: Tensor, huber_delta: float | None) -> Tensor:
    error = (predictions - targets).abs()
    quadratic_part = error if huber_delta is None else error.clamp(max=huber_delta)
    return quadratic_part * (error - quadratic_part / 2)


@dataclass
class _RatioBounds(Loss):
    clip_low: float = 0.2
    clip_high: float = 0.2

    def __post_init__(self) -> None:
        require(0 < self.clip_low <= 1, "clip_low must be above 0 and at most 1.")
        require(self.clip_high > 0, "clip_high must be above 0.")


@dataclass
class Clip(_RatioBounds):
    """The loss of PPO and GRPO, which is `clip_loss` on each token's importance ratio.

    Args:
        clip_low: The ratio is clipped at 1 - clip_low where the advantage is negative.
        clip_high: The ratio is clipped at 1 + clip_high where the advantage is positive.
        dual_clip: If given, the ratio is also clipped at this where the advantage is negative.
        ratio_cap: If given, the loss is averaged over only the tokens with a ratio below this.

    Examples:
        >>> batch = Batch.of(torch.ones(1, 2), advantages=torch.ones(1, 2))
        >>> Clip()(torch.tensor([[1.1, 2.0]]).log(), batch).values
        tensor([[-1.1000, -1.2000]])
    """

    dual_clip: float | None = 3.0
    ratio_cap: float | None = None

    reads = "tokens"
    is_proportional = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.dual_clip is None or self.dual_clip > 1, "dual_clip must be above 1, or null.")
        require(self.ratio_cap is None or self.ratio_cap > 1, "ratio_cap must be above 1, or null.")

    @property
    def prepares(self) -> bool:
        return self.ratio_cap is not None or type(self).prepare is not Clip.prepare

    def prepare(self, logprobs: Tensor, batch: Batch) -> Tensor:
        """Return weights, (B, T), that turn a mean over all tokens into one over those kept."""
        assert self.ratio_cap is not None
        ratio = importance_ratio(logprobs, batch.old_logprobs, batch.mask)
        kept = batch.mask & (ratio < self.ratio_cap)
        return kept.to(logprobs.dtype) * batch.mask.sum() / kept.sum().clamp(min=1)

    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        ratio = importance_ratio(logprobs, batch.old_logprobs, batch.mask)
        loss = clip_loss(
            ratio, batch.advantages, batch.mask, self.clip_low, self.clip_high, self.dual_clip
        )
        if self.ratio_cap is None:
            return loss
        weights = batch.prepared
        return TokenLoss(loss.values * weights, loss.metrics | {"dropped_fraction": weights == 0})


@dataclass
class GSPO(_RatioBounds):
    """GSPO's loss, which is `clip_loss` on each response's `sequence_ratio`.

    Args:
        clip_low: The ratio is clipped at 1 - clip_low where the advantage is negative.
        clip_high: The ratio is clipped at 1 + clip_high where the advantage is positive.

    Examples:
        >>> batch = Batch.of(torch.ones(1, 2), advantages=torch.ones(1, 2))
        >>> GSPO()(torch.tensor([[1.0, 4.0]]).log(), batch).values
        tensor([[-1.0004, -1.0004]])
    """

    clip_low: float = 3e-4
    clip_high: float = 4e-4

    is_proportional = True

    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        ratio = sequence_ratio(logprobs, batch.old_logprobs, batch.mask)
        return clip_loss(ratio, batch.advantages, batch.mask, self.clip_low, self.clip_high)


@dataclass
class CISPO(_RatioBounds):
    """CISPO's loss, which is `cispo_loss`.

    Args:
        clip_low: A token's weight is at least 1 - clip_low, so 1 leaves it no lower bound.
        clip_high: A token's weight is at most 1 + clip_high.

    Examples:
        >>> batch = Batch.of(torch.ones(1, 1), advantages=torch.ones(1, 1))
        >>> CISPO()(torch.tensor([[-1.0]]), batch).values
        tensor([[0.3679]])
    """

    clip_low: float = 1.0

    is_proportional = True

    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        return cispo_loss(
            logprobs,
            batch.old_logprobs,
            batch.advantages,
            batch.mask,
            self.clip_low,
            self.clip_high,
        )
