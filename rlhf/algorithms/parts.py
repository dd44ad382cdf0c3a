"""The two parts of an algorithm that are code. Each is a dataclass whose fields are its options in the config."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from rlhf.algorithms.batch import Batch
from rlhf.errors import UserError


@dataclass(frozen=True)
class TokenLoss:
    values: Tensor  # (B, T) to be minimised; the updater masks, weights and sums it
    metrics: dict[str, Tensor] = field(
        default_factory=dict
    )  # each (B, T), logged as its mean over valid tokens


class Advantage(ABC):
    """Sees the whole rollout at once, from all ranks."""

    needs_critic: ClassVar[bool] = False
    needs_groups: ClassVar[bool] = False
    needs_greedy_score: ClassVar[bool] = False  # in `Batch.baselines`

    @abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """Advantages (B, T)."""

    def returns(self, batch: Batch) -> Tensor:
        """The critic's targets (B, T); called when `needs_critic`."""
        raise NotImplementedError


class Loss(ABC):
    """Sees one microbatch at a time, so a response's loss must depend on that response alone."""

    needs_reference: ClassVar[bool] = False
    needs_groups: ClassVar[bool] = False  # a minibatch then holds whole groups
    allows_kl: ClassVar[bool] = True  # false when the loss has an anchor of its own
    needs_correction: ClassVar[bool] = (
        True  # false when the loss is right for samples of another policy as it is
    )
    aggregation: ClassVar[str | None] = None  # set when only one mode gives the intended loss

    @abstractmethod
    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        """`logprobs` (B, T) are the current policy's, and carry the gradient."""

    def prepare(self, logprobs: Tensor, batch: Batch) -> Tensor:
        """Override to see the whole minibatch first, without gradient. Its rows become `batch.prepared`."""
        return batch.prepared

    @property
    def prepares(self) -> bool:
        return type(self).prepare is not Loss.prepare


def require(condition: bool, message: str) -> None:
    """For a part's `__post_init__`, to refuse an option's value."""
    if not condition:
        raise UserError(message)
