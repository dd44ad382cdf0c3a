"""The record that advantages and losses read."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """B responses by T positions, counted from each response's first token. Nothing here carries a gradient.

    A field that the run has no use for, such as `old_values` without a critic, holds zeros.
    """

    mask: Tensor  # (B, T) bool: the tokens to train on
    groups: Tensor  # (B,) the same for responses to one prompt
    scored: Tensor  # (B,) bool: false where the reward did not apply
    baselines: Tensor  # (B,) the greedy score or V*, for an advantage that needs one
    rewards: Tensor  # (B, T) KL shaping, and the score on the last token; 0 on padding
    sampler_logprobs: Tensor  # (B, T) under the weights that sampled
    old_logprobs: Tensor  # (B, T) under the policy at the start of this step's update
    ref_logprobs: Tensor  # (B, T) under the reference
    ref_choices: Tensor  # (B, 1, K) a choice policy's whole reference distribution
    episode_shares: (
        Tensor  # (B,) where a row is one step of an episode: that episode's length over its limit
    )
    old_values: Tensor  # (B, T) of the state before each token
    advantages: Tensor  # (B, T)
    returns: Tensor  # (B, T) the critic's targets
    prepared: Tensor  # (B,), (B, T) or (B, 1, K): what `Loss.prepare` returned

    @classmethod
    def of(cls, mask: Tensor, **given: Tensor) -> "Batch":
        """A batch with the given fields; each response is scored and alone in its group, and the rest is zero."""
        rows, device = len(mask), mask.device
        blank = dict.fromkeys((f.name for f in fields(cls)), torch.zeros(mask.shape, device=device))
        blank.update(
            mask=mask.bool(),
            groups=torch.arange(rows, device=device),
            scored=torch.ones(rows, dtype=torch.bool, device=device),
            episode_shares=torch.zeros(rows, device=device),
            baselines=torch.zeros(rows, device=device),
        )
        return cls(**blank | given)

    def take(self, rows: list[int], width: int | None = None) -> "Batch":
        """The given rows, cut to `width` positions."""
        index = torch.tensor(rows, dtype=torch.long)
        return Batch(
            **{k: v[index, :width] if v.ndim == 2 else v[index] for k, v in vars(self).items()}
        )

    def to(self, device: torch.device) -> "Batch":
        return Batch(
            **{k: v.to(device, non_blocking=device.type != "cpu") for k, v in vars(self).items()}
        )
