"""M2PO (arXiv 2510.01161), which drops the most off-policy tokens instead of clipping."""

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
    """Choose the tokens that stay in M2PO's loss.

    Only tokens that have moved in the direction of their advantage can be dropped. Those with the
    largest squared log-ratio go first, until the mean over the rest of them is at most `tau`.

    Args:
        logprobs: The current policy's log-probs, (B, T).
        sampler_logprobs: The log-probs under the weights that sampled the tokens, (B, T).
        advantages: The advantages, (B, T).
        mask: True at the valid tokens, (B, T).
        tau: The bound on the mean squared log-ratio.

    Returns:
        True at the valid tokens that stay, (B, T).

    Examples:
        >>> ones = torch.ones(1, 3)
        >>> m2po_keep(torch.tensor([[0.1, 1.0, -1.0]]), torch.zeros(1, 3), ones, ones)
        tensor([[ True, False,  True]])
    """
    gaps = log_ratio(logprobs.detach(), sampler_logprobs, mask)
    is_candidate = select(advantages, mask) * gaps > 0
    squares, order = gaps[is_candidate].double().square().sort(stable=True)
    counts = torch.arange(1, len(squares) + 1, device=gaps.device, dtype=squares.dtype)
    # The running mean of sorted values never falls, so this is true for a prefix of them.
    within_bound = squares.cumsum(0) <= tau * counts
    keep = mask.bool().clone()
    keep[is_candidate] = within_bound[order.argsort()]
    return keep


@dataclass
class M2PO(Loss):
    """M2PO's loss, which is -ratio * A on the tokens that `m2po_keep` chooses.

    The ratio is against the sampler, and is never clipped.

    Args:
        tau: The bound on the mean squared log-ratio.

    Examples:
        >>> from dataclasses import replace
        >>> batch = Batch.of(torch.ones(1, 2), advantages=torch.ones(1, 2))
        >>> logprobs = torch.tensor([[1.1, 3.0]]).log()
        >>> batch = replace(batch, prepared=M2PO().prepare(logprobs, batch))
        >>> M2PO()(logprobs, batch).metrics["dropped_fraction"]
        tensor([[False,  True]])
    """

    tau: float = 0.04

    reads = "tokens"
    is_proportional = True
    needs_correction = False

    def __post_init__(self) -> None:
        require(self.tau > 0, "tau must be above 0.")

    def prepare(self, logprobs: Tensor, batch: Batch) -> Tensor:
        """Return which tokens of the whole minibatch stay, (B, T)."""
        return m2po_keep(logprobs, batch.sampler_logprobs, batch.advantages, batch.mask, self.tau)

    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        keep = batch.prepared.bool()
        ratio = importance_ratio(logprobs, batch.sampler_logprobs, keep)
        return TokenLoss(-ratio * select(batch.advantages, keep), {"dropped_fraction": ~keep})
