"""SAPO (arXiv 2511.20347), which replaces PPO's clip by a smooth gate."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms.batch import Batch
from rlhf.algorithms.losses import importance_ratio
from rlhf.algorithms.masked import select
from rlhf.algorithms.parts import Loss, TokenLoss, require


@dataclass
class SAPO(Loss):
    """SAPO's loss, which is -A * (4 / tau) * sigmoid(tau * (ratio - 1)).

    At a ratio of 1 its gradient is that of PPO. It fades as the ratio moves away to either side,
    and the metric `gate` is the share of it that is left.

    Args:
        tau_positive: How fast the gradient fades where the advantage is positive.
        tau_negative: How fast it fades where the advantage is not.

    Examples:
        >>> batch = Batch.of(torch.ones(1, 2), advantages=torch.ones(1, 2))
        >>> SAPO()(torch.tensor([[1.0, 3.0]]).log(), batch).metrics["gate"]
        tensor([[1.0000, 0.4200]])
    """

    tau_positive: float = 1.0
    tau_negative: float = 1.05

    is_proportional = True

    def __post_init__(self) -> None:
        require(self.tau_positive > 0, "tau_positive must be above 0.")
        require(self.tau_negative > 0, "tau_negative must be above 0.")

    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        ratio = importance_ratio(logprobs, batch.old_logprobs, batch.mask)
        advantages = select(batch.advantages, batch.mask)
        tau = torch.full_like(ratio, self.tau_negative)
        tau = tau.masked_fill(advantages > 0, self.tau_positive)
        sigmoid = torch.sigmoid(tau * (ratio - 1))
        gate = 4 * sigmoid * (1 - sigmoid)
        return TokenLoss(-advantages * (4 / tau) * sigmoid, {"gate": gate.detach()})
