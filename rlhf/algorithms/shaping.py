"""From a task's scores to the rewards that the algorithm sees."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.algorithms.masked import select


class Moments(NamedTuple):
    """Of all scores so far, by Welford's update."""

    seen: float = 0
    mean: float = 0.0
    squares: float = 0.0  # of the distances from the mean

    def add(self, scores: Sequence[float]) -> "Moments":
        seen, mean, squares = self
        for score in scores:
            seen, before = seen + 1, mean
            mean += (score - before) / seen
            squares += (score - before) * (score - mean)
        return Moments(seen, mean, squares)

    def standardize(self, scores: Tensor) -> Tensor:
        return (scores - self.mean) / ((self.squares / max(self.seen - 1, 1)) ** 0.5 + 1e-6)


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
    """Scores (B,) after the penalties on how a response ended. `lengths` (B,) count the stop token.

    A response that is too short scores `unfinished_score`, or -1 when that is None.
    """
    scores = torch.where(
        lengths < min_length, -1.0 if unfinished_score is None else unfinished_score, scores
    )
    if unfinished_score is not None:
        scores = torch.where(finished, scores, unfinished_score)
    scores = torch.where(finished, scores, scores - unfinished_penalty)
    if overlong_buffer:
        excess = (lengths - (max_length - overlong_buffer)).clamp(min=0).to(scores.dtype)
        scores = scores - overlong_factor * excess / overlong_buffer
    return scores


def token_rewards(scores: Tensor, ref_log_ratio: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """Rewards (B, T): -kl_coef * log(policy / reference) on each valid token, plus the score (B,) on the last."""
    is_last = mask.bool() & (mask.cumsum(-1) == mask.sum(-1, keepdim=True))
    return select(scores[:, None], is_last) - kl_coef * select(ref_log_ratio, mask)
