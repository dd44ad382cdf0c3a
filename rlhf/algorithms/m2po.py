"""M2PO (arXiv 2510.01161), as in the paper: drop the most off-policy tokens instead of clipping."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms.batch import Batch
from rlhf.algorithms.kl import log_ratio
from rlhf.algorithms.losses import importance_ratio
from rlhf.algorithms.masked import select
from rlhf.algorithms.parts import Loss, TokenLoss, require


def m2po_keep(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, mask: Tensor, tau: float = 0.04
) -> Tensor:
    """Which tokens (B, T) stay in the loss.

    Among the tokens that have moved the way their advantage points, those with the largest squared log-ratio are
    dropped until the mean over the rest is at most `tau`.
    """
    gap = log_ratio(logprobs.detach(), sampler_logprobs, mask)
    constrained = select(advantages, mask) * gap > 0
    moments, order = gap[constrained].double().square().sort(stable=True)
    within = moments.cumsum(0) <= tau * torch.arange(
        1, len(moments) + 1, device=gap.device, dtype=moments.dtype
    )
    keep = mask.bool().clone()
    keep[constrained] = within[order.argsort()]
    return keep


@dataclass
class M2PO(Loss):
    tau: float = 0.04

    needs_correction = False

    def __post_init__(self) -> None:
        require(self.tau > 0, "tau must be above 0.")

    def prepare(self, logprobs: Tensor, batch: Batch) -> Tensor:
        return m2po_keep(logprobs, batch.sampler_logprobs, batch.advantages, batch.mask, self.tau)

    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        keep = batch.prepared.bool()
        ratio = importance_ratio(logprobs, batch.sampler_logprobs, keep)
        return TokenLoss(-ratio * select(batch.advantages, keep), {"dropped_fraction": ~keep})
