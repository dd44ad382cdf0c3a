"""Policy-gradient losses with a clipped ratio, and the value loss. Every tensor is (B, T)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms.batch import Batch
from rlhf.algorithms.kl import log_ratio
from rlhf.algorithms.masked import select
from rlhf.algorithms.parts import Loss, TokenLoss, require


def importance_ratio(logprobs: Tensor, old_logprobs: Tensor, mask: Tensor) -> Tensor:
    """policy / old for each token; 1 where masked."""
    return log_ratio(logprobs, old_logprobs, mask).exp()


def sequence_ratio(logprobs: Tensor, old_logprobs: Tensor, mask: Tensor) -> Tensor:
    """GSPO's ratio: on every token, the geometric mean of its response's ratios, with the token's own gradient."""
    logprobs = select(logprobs, mask)
    gaps = logprobs.detach() - select(old_logprobs, mask)
    mean_gap = gaps.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)
    return select(mean_gap + (logprobs - logprobs.detach()), mask).clamp(max=10).exp()


def clip_loss(
    ratio: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
) -> TokenLoss:
    """PPO's surrogate. `dual_clip` bounds the loss of a token whose advantage is negative and whose ratio is huge."""
    advantages, ratio = select(advantages, mask), select(ratio, mask)
    clipped = ((advantages > 0) & (ratio > 1 + clip_high)) | (
        (advantages < 0) & (ratio < 1 - clip_low)
    )
    bounded = torch.where(clipped, ratio.clamp(1 - clip_low, 1 + clip_high), ratio)
    dual_clipped = torch.zeros_like(clipped)
    if dual_clip is not None:
        dual_clipped = (advantages < 0) & (ratio > dual_clip)
        bounded = torch.where(dual_clipped, dual_clip, bounded)
    return TokenLoss(
        -advantages * bounded, {"clip_fraction": clipped, "dual_clip_fraction": dual_clipped}
    )


def cispo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip_low: float,
    clip_high: float,
) -> TokenLoss:
    """REINFORCE weighted by the clipped ratio, so a clipped token keeps its gradient."""
    ratio = importance_ratio(logprobs.detach(), old_logprobs, mask)
    weight = ratio.clamp(1 - clip_low, 1 + clip_high)
    return TokenLoss(
        -weight * select(advantages, mask) * select(logprobs, mask),
        {"clip_fraction": weight != ratio},
    )


def value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    mask: Tensor,
    clip: float | None = None,
    huber_delta: float | None = None,
) -> TokenLoss:
    """Half the squared error, or Huber's loss; with `clip`, the worse of it and that of the clipped value."""
    values, old_values, returns = (
        select(values, mask),
        select(old_values, mask),
        select(returns, mask),
    )

    def cost(prediction: Tensor) -> Tensor:
        error = (prediction - returns).abs()
        quadratic = error if huber_delta is None else error.clamp(max=huber_delta)
        return quadratic * (error - quadratic / 2)

    plain = cost(values)
    held = plain if clip is None else cost(values.clamp(old_values - clip, old_values + clip))
    return TokenLoss(torch.where(held > plain, held, plain), {"clip_fraction": held > plain})


@dataclass
class _RatioBounds(Loss):
    clip_low: float = 0.2
    clip_high: float = 0.2

    def __post_init__(self) -> None:
        require(0 < self.clip_low <= 1, "clip_low must be above 0 and at most 1.")
        require(self.clip_high > 0, "clip_high must be above 0.")


@dataclass
class Clip(_RatioBounds):
    """With `ratio_cap`, the loss is averaged over only the tokens whose ratio is below it."""

    dual_clip: float | None = 3.0
    ratio_cap: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.dual_clip is None or self.dual_clip > 1, "dual_clip must be above 1, or null.")
        require(self.ratio_cap is None or self.ratio_cap > 1, "ratio_cap must be above 1, or null.")

    @property
    def prepares(self) -> bool:
        return self.ratio_cap is not None

    def prepare(self, logprobs: Tensor, batch: Batch) -> Tensor:
        assert self.ratio_cap is not None
        kept = batch.mask & (
            importance_ratio(logprobs, batch.old_logprobs, batch.mask) < self.ratio_cap
        )
        return kept.to(logprobs.dtype) * batch.mask.sum() / kept.sum().clamp(min=1)

    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        ratio = importance_ratio(logprobs, batch.old_logprobs, batch.mask)
        loss = clip_loss(
            ratio, batch.advantages, batch.mask, self.clip_low, self.clip_high, self.dual_clip
        )
        if self.ratio_cap is None:
            return loss
        return TokenLoss(
            loss.values * batch.prepared, loss.metrics | {"dropped_fraction": batch.prepared == 0}
        )


@dataclass
class GSPO(_RatioBounds):
    clip_low: float = 3e-4
    clip_high: float = 4e-4

    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        ratio = sequence_ratio(logprobs, batch.old_logprobs, batch.mask)
        return clip_loss(ratio, batch.advantages, batch.mask, self.clip_low, self.clip_high)


@dataclass
class CISPO(_RatioBounds):
    clip_low: float = 1.0

    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        return cispo_loss(
            logprobs,
            batch.old_logprobs,
            batch.advantages,
            batch.mask,
            self.clip_low,
            self.clip_high,
        )
