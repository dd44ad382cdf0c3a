"""The loss of each supervised stage, from one number for each response of N examples."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from rlhf.config.schema import SupervisedConfig


class ResponseTotals(NamedTuple):
    """What a stage's loss reads.

    The first three fields are (N, 1) for demonstrations, and (N, 2) for pairs, with the chosen
    response first.
    """

    model: Tensor  # a response's summed log-probability, or its score
    reference: Tensor  # the same under the reference, or 0 without one
    lengths: Tensor
    margins: Tensor  # (N,)


# A stage's loss gives metrics by name, (N,) each. The mean of the one called `loss` is minimised.
StageLoss = Callable[[ResponseTotals, SupervisedConfig], dict[str, Tensor]]


def sft(totals: ResponseTotals, config: SupervisedConfig) -> dict[str, Tensor]:
    """Return the cross-entropy in nats a token. Every token of the batch weighs the same."""
    return {"loss": -totals.model[:, 0] / totals.lengths.mean()}


def reward_model(totals: ResponseTotals, config: SupervisedConfig) -> dict[str, Tensor]:
    """Return the Bradley-Terry loss of the scores."""
    metrics = _bradley_terry(totals.model, totals.margins + config.margin)
    # That loss ignores a common offset, so a small term holds the scores around 0.
    centering_loss = config.centering * totals.model.sum(1).square()
    metrics["loss"] = metrics["loss"] + centering_loss
    metrics["score"] = totals.model.mean(1)
    return metrics


def dpo(totals: ResponseTotals, config: SupervisedConfig) -> dict[str, Tensor]:
    """Return the Bradley-Terry loss of the implicit rewards, beta * log(policy / reference)."""
    rewards = config.beta * (totals.model - totals.reference)
    metrics = _bradley_terry(rewards, totals.margins + config.margin)
    metrics["chosen_reward"] = rewards[:, 0]
    return metrics | likelihood_accuracy(totals, config)


def likelihood_accuracy(totals: ResponseTotals, config: SupervisedConfig) -> dict[str, Tensor]:
    """Return whether the chosen response is the likelier one, which needs no reference."""
    return {"likelihood_accuracy": _wins(totals.model[:, 0] - totals.model[:, 1])}


def _bradley_terry(scores: Tensor, margins: Tensor) -> dict[str, Tensor]:
    gaps = scores[:, 0] - scores[:, 1]
    return {"loss": F.softplus(margins - gaps), "accuracy": _wins(gaps), "gap": gaps}


def _wins(gaps: Tensor) -> Tensor:
    """Return 1 for a positive gap, 0 for a negative one, and 0.5 for a tie to within rounding."""
    signs = gaps.detach().round(decimals=4).sign()
    return (signs + 1) / 2
