"""The two parts of an algorithm that are code: its advantage and its loss.

Each is a dataclass, and its fields are its options in the config. One that learns something as the
run goes can define `state_dict()` and `load_state_dict(state)`, and checkpoints then hold that. The
state may be made of numbers, text, tensors, lists and dictionaries.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar

from torch import Tensor

from rlhf.algorithms.batch import Batch
from rlhf.algorithms.masked import whiten
from rlhf.errors import UserError


def require(condition: bool, message: str) -> None:
    """Refuse an option's value. Call this in the `__post_init__` of an advantage or a loss.

    Args:
        condition: What must hold.
        message: What the user is told if it does not.

    Raises:
        UserError: If the condition is false.

    Examples:
        >>> require(-1 > 0, "beta must be above 0.")
        Traceback (most recent call last):
        rlhf.errors.UserError: beta must be above 0.
    """
    if not condition:
        raise UserError(message)


@dataclass(frozen=True)
class TokenLoss:
    """What a loss returns: a value for each token, and metrics to log.

    Attributes:
        values: The numbers to minimise, (B, T). The updater masks, weights and sums them.
        metrics: Tensors of (B, T) by name. Each is logged as its mean over the valid tokens.

    Examples:
        >>> loss = TokenLoss(torch.tensor([[1.0, 3.0]]))
        >>> aggregate(loss.values, torch.ones(1, 2))
        tensor(2.)
    """

    values: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)


class Advantage(ABC):
    """The base class of advantage estimators.

    Attributes:
        reads: What it is shown. `everything` is the whole rollout, from all ranks. `response` is
            any few responses at a time, and `totals` is all of them, each as one token with its
            whole reward. Those two spare the ranks each other's tokens. It is not inherited.
        needs_reward: This is false if a response without a reward is trained on all the same.
        needs_critic: If true, the run trains a critic on `returns` and fills `Batch.old_values`.
        needs_groups: If true, the run must sample several responses for each prompt.
        needs_greedy_score: If true, `Batch.baselines` holds the score of a greedy response.
        needs_terms: If true, `Batch.term_scores` and `Batch.term_weights` are filled.

    Examples:
        >>> class TotalReward(Advantage):
        ...     def __call__(self, batch):
        ...         return batch.rewards.sum(-1, keepdim=True) * batch.mask
        >>> TotalReward()(Batch.of(torch.ones(1, 2), rewards=torch.tensor([[0.0, 1.0]])))
        tensor([[1., 1.]])
    """

    reads: ClassVar[str] = "everything"
    needs_reward: ClassVar[bool] = True
    needs_critic: ClassVar[bool] = False
    needs_groups: ClassVar[bool] = False
    needs_greedy_score: ClassVar[bool] = False
    needs_terms: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A subclass may look at more than its parent does.
        cls.reads = vars(cls).get("reads", "everything")
        kinds = ("everything", "response", "totals")
        require(cls.reads in kinds, f"{cls.__name__}.reads must be one of: {', '.join(kinds)}.")

    @abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """Estimate the advantages.

        Args:
            batch: The whole rollout, with its rewards.

        Returns:
            The advantage of each token, (B, T).
        """

    def returns(self, batch: Batch) -> Tensor:
        """Compute the critic's targets. This is called only if `needs_critic` is true.

        Args:
            batch: The whole rollout, with its rewards and values.

        Returns:
            The target for the value of the state before each token, (B, T).
        """
        raise NotImplementedError


class WhitenedAdvantage(Advantage):
    """An advantage that is whitened over the rollout. Its `reads` is about `estimate` alone.

    Attributes:
        whiten: Whether the estimates are whitened.
        whiten_rewards: Whether the rewards are first scaled to a variance of 1.

    Examples:
        >>> class Rewards(WhitenedAdvantage):
        ...     def estimate(self, batch):
        ...         return batch.rewards
        >>> Rewards()(Batch.of(torch.ones(1, 3), rewards=torch.tensor([[2.0, 4.0, 6.0]])))
        tensor([[-1.,  0.,  1.]])
    """

    whiten: bool = True
    whiten_rewards: bool = False

    @abstractmethod
    def estimate(self, batch: Batch) -> Tensor:
        """Return the advantages before they are whitened, (B, T)."""

    def targets(self, batch: Batch) -> Tensor:
        """Return the critic's targets, (B, T), given rewards that are whitened if that is asked."""
        raise NotImplementedError

    def __call__(self, batch: Batch) -> Tensor:
        advantages = self.estimate(self._scaled(batch))
        return whiten(advantages, batch.mask) if self.whiten else advantages

    def returns(self, batch: Batch) -> Tensor:
        return self.targets(self._scaled(batch))

    def _scaled(self, batch: Batch) -> Batch:
        if not self.whiten_rewards:
            return batch
        return replace(batch, rewards=whiten(batch.rewards, batch.mask, keep_mean=True))


class Loss(ABC):
    """The base class of policy losses.

    A loss sees one microbatch at a time, so a response's loss must depend on that response alone.
    Override `prepare` to compute what depends on the others.

    Attributes:
        needs_entropy: If true, `Batch.entropy` is filled, and carries a gradient.
        needs_reference: If true, `Batch.ref_logprobs` is filled even without a KL term.
        needs_groups: If true, a minibatch holds whole groups.
        allows_kl: This is false if the loss has an anchor of its own, so a KL term is refused.
        needs_correction: This is false if the loss is right as it is for another policy's samples.
        aggregation: The only aggregation mode that gives the intended loss, or None for any.
        is_proportional: If true, a token whose advantage is 0 has no gradient, so a response of
            such tokens needs no backward pass. It is not inherited.
        reads: What `prepare` is shown of the minibatch. `everything` is all of it, padded. The
            others show only the advantages, and the current, old and sampler's log-probs: `tokens`
            as one row of all tokens, and `totals` as one token a response, with the sums of its
            log-probs and its mean advantage. It is not inherited.

    Examples:
        >>> class Reinforce(Loss):
        ...     def __call__(self, logprobs, batch):
        ...         return TokenLoss(-batch.advantages * logprobs)
        >>> batch = Batch.of(torch.ones(1, 1), advantages=torch.tensor([[2.0]]))
        >>> Reinforce()(torch.tensor([[-0.5]]), batch).values
        tensor([[1.]])
    """

    needs_entropy: ClassVar[bool] = False
    needs_reference: ClassVar[bool] = False
    needs_groups: ClassVar[bool] = False
    allows_kl: ClassVar[bool] = True
    needs_correction: ClassVar[bool] = True
    aggregation: ClassVar[str | None] = None
    is_proportional: ClassVar[bool] = False
    reads: ClassVar[str] = "everything"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A subclass may add a term to its parent's loss, or look at more than its parent does.
        cls.is_proportional = vars(cls).get("is_proportional", False)
        cls.reads = vars(cls).get("reads", "everything")
        kinds = ("everything", "tokens", "totals")
        require(cls.reads in kinds, f"{cls.__name__}.reads must be one of: {', '.join(kinds)}.")

    @abstractmethod
    def __call__(self, logprobs: Tensor, batch: Batch) -> TokenLoss:
        """Compute the loss of each token.

        Args:
            logprobs: The current policy's log-probs, (B, T). They carry the gradient.
            batch: The microbatch, with its advantages.

        Returns:
            The losses, and any metrics. Those are logged under `policy/`.
        """

    def prepare(self, logprobs: Tensor, batch: Batch) -> Tensor:
        """Look at the whole minibatch before its microbatches are trained on.

        Args:
            logprobs: The current policy's log-probs, (B, T), without gradient.
            batch: The whole minibatch, from all ranks.

        Returns:
            A tensor of (B,), (B, T) or (B, 1, K). `__call__` finds its rows in `batch.prepared`.
        """
        return batch.prepared

    @property
    def prepares(self) -> bool:
        """Whether `prepare` must be called, which may cost a forward pass."""
        return type(self).prepare is not Loss.prepare
