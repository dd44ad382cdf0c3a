"""Turn a task's scores into the rewards that the algorithm sees."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.algorithms.masked import select


class Moments(NamedTuple):
    """The running mean and spread of all scores so far, by Welford's method.

    Attributes:
        seen: The number of scores.
        mean: Their mean.
        squares: The sum of their squared distances from the mean.

    Examples:
        >>> Moments().add([1.0, 3.0])
        Moments(seen=2, mean=2.0, squares=2.0)
    """

    seen: float = 0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, scores: Sequence[float]) -> "Moments":
        """Take more scores into account.

        Args:
            scores: The new scores.

        Returns:
            The moments of the old and the new scores together.
        """
        seen, mean, squares = self
        for score in scores:
            seen += 1
            distance = score - mean
            mean += distance / seen
            squares += distance * (score - mean)
        return Moments(seen, mean, squares)

    def standardize(self, scores: Tensor) -> Tensor:
        """Subtract the mean from scores, and divide them by the sample deviation.

        Args:
            scores: A tensor of any shape.

        Returns:
            A tensor of the same shape.
        """
        variance = self.squares / max(self.seen - 1, 1)
        return (scores - self.mean) / (variance**0.5 + 1e-6)


def penalize(
    scores: Tensor,
    lengths: Tensor,
    finished: Tensor,
    *,
    max_length: int,
    unfinished_score: float | None = None,
    unfinished_penalty: float = 0.0,
    min_length: int = 0,
    overlong_buffer: int = 0,
    overlong_factor: float = 1.0,
) -> Tensor:
    """Apply the penalties on a response's length and ending.

    Args:
        scores: The task's scores, (B,).
        lengths: The responses' lengths in tokens, with the one that ends them, (B,).
        finished: False for a response that was cut off, (B,).
        max_length: The limit on a response's length.
        unfinished_score: If given, this replaces the score of a response that was cut off.
        unfinished_penalty: This is subtracted from the score of a response that was cut off.
        min_length: A shorter response scores `unfinished_score`, or -1 if that is None.
        overlong_buffer: A penalty grows linearly over this many tokens before `max_length`.
        overlong_factor: The size of that penalty at `max_length`.

    Returns:
        The penalised scores, (B,).

    Examples:
        >>> finished = torch.tensor([True, True])
        >>> penalize(torch.ones(2), torch.tensor([2, 6]), finished, max_length=8, overlong_buffer=4)
        tensor([1.0000, 0.5000])
    """
    too_short_score = -1.0 if unfinished_score is None else unfinished_score
    scores = torch.where(lengths < min_length, too_short_score, scores)
    if unfinished_score is not None:
        scores = torch.where(finished, scores, unfinished_score)
    scores = torch.where(finished, scores, scores - unfinished_penalty)
    if overlong_buffer:
        free_length = max_length - overlong_buffer
        excess = (lengths - free_length).clamp(min=0).to(scores.dtype)
        scores = scores - overlong_factor * excess / overlong_buffer
    return scores


def token_rewards(scores: Tensor, ref_log_ratio: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """Give each valid token its KL penalty, and the last one the response's score as well.

    Args:
        scores: The responses' scores, (B,).
        ref_log_ratio: Each token's log(policy / reference), or another estimate of KL, (B, T).
        mask: True at the valid tokens, (B, T).
        kl_coef: The weight of the KL penalty.

    Returns:
        The rewards, (B, T), which are 0 at masked tokens.

    Examples:
        >>> token_rewards(torch.tensor([5.0]), torch.ones(1, 3), torch.tensor([[1, 1, 0]]), 1.0)
        tensor([[-1.,  4.,  0.]])
    """
    lengths = mask.sum(-1, keepdim=True)
    is_last = mask.bool() & (mask.cumsum(-1) == lengths)
    return select(scores[:, None], is_last) - kl_coef * select(ref_log_ratio, mask)
