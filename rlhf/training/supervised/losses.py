"""The loss of each supervised stage, from one number for each response. N counts examples."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from rlhf.config.schema import SupervisedConfig


class Outputs(NamedTuple):
    """(N, 1) for demonstrations and (N, 2) for pairs, the chosen response first."""

    totals: Tensor  # a response's summed log-probability, or its score
    reference: Tensor  # the same under the reference; 0 without one
    lengths: Tensor
    margins: Tensor  # (N,)


# Each gives (N,) values whose means are the metrics. The mean of `loss` is minimised.
StageLoss = Callable[[Outputs, SupervisedConfig], dict[str, Tensor]]


def sft(outputs: Outputs, _: SupervisedConfig) -> dict[str, Tensor]:
    """Nats a token, with every token of the batch weighing the same."""
    return {"loss": -outputs.totals[:, 0] / outputs.lengths.mean()}


def reward_model(outputs: Outputs, options: SupervisedConfig) -> dict[str, Tensor]:
    """Bradley-Terry. That loss ignores a common offset, so a small term holds the scores around 0."""
    found = _preference(outputs.totals, outputs.margins + options.margin)
    centring = options.centering * outputs.totals.sum(1).square()
    return found | {"loss": found["loss"] + centring, "score": outputs.totals.mean(1)}


def dpo(outputs: Outputs, options: SupervisedConfig) -> dict[str, Tensor]:
    """Bradley-Terry on the implicit rewards, beta log(policy / reference)."""
    rewards = options.beta * (outputs.totals - outputs.reference)
    found = _preference(rewards, outputs.margins + options.margin)
    return found | {"chosen_reward": rewards[:, 0]} | dpo_without_reference(outputs, options)


def dpo_without_reference(outputs: Outputs, _: SupervisedConfig) -> dict[str, Tensor]:
    return {"likelihood_accuracy": _wins(outputs.totals[:, 0] - outputs.totals[:, 1])}


def _preference(scores: Tensor, margins: Tensor) -> dict[str, Tensor]:
    gaps = scores[:, 0] - scores[:, 1]
    return {"loss": F.softplus(margins - gaps), "accuracy": _wins(gaps), "gap": gaps}


def _wins(gaps: Tensor) -> Tensor:
    """A tie, to within rounding, counts half."""
    return (gaps.detach().round(decimals=4).sign() + 1) / 2


STAGE_LOSSES: dict[str, StageLoss] = {"sft": sft, "reward_model": reward_model, "dpo": dpo}
