"""DPPO (arXiv 2602.04879), which bounds the change of a token's probability, not its ratio."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms.batch import Batch
from rlhf.algorithms.losses import importance_ratio
from rlhf.algorithms.masked import select
from rlhf.algorithms.parts import Loss, TokenLoss, require


@dataclass
class DPPO(Loss):
    """DPPO's loss, which is REINFORCE weighted by the importance ratio.

    A token is dropped once its probability has moved too far in the direction of its advantage. A
    rare token may therefore multiply its probability, where PPO would clip it.

    Args:
        delta: How far a token's probability may move from the old policy's.
        max_ratio: The bound on the weight, through which no gradient flows.

    Examples:
        >>> old_logprobs = torch.tensor([[0.01, 0.5]]).log()
        >>> ones = torch.ones(1, 2)
        >>> batch = Batch.of(ones, advantages=ones, old_logprobs=old_logprobs)
        >>> DPPO()(torch.tensor([[0.05, 0.8]]).log(), batch).metrics["dropped_fraction"]
        tensor([[False,  True]])
    """

    delta: float = 0.2
    max_ratio: float = 20.0

    is_proportional = True

    def __post_init__(self) -> None:
        require(0 < self.delta <= 1, "delta must be above 0 and at most 1.")
        require(self.max_ratio >= 1, "max_ratio must be at least 1.")

    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        logprobs = select(logprobs, batch.mask)
        old_logprobs = select(batch.old_logprobs, batch.mask)
        advantages = select(batch.advantages, batch.mask)
        change = logprobs.detach().exp() - old_logprobs.exp()
        dropped = torch.where(advantages > 0, change > self.delta, change < -self.delta)
        ratio = importance_ratio(logprobs.detach(), old_logprobs, batch.mask)
        losses = -ratio.clamp(max=self.max_ratio) * advantages * logprobs
        return TokenLoss(select(losses, ~dropped), {"dropped_fraction": dropped})
