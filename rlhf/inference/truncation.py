"""Top-p and top-k: sampling among only the likeliest tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Training stores each token's kept set, so top-p alone must not keep a whole vocabulary.
MAX_REPLAYED_TOKENS = 512


@dataclass(frozen=True)
class Truncation:
    """Which tokens may be sampled. As in transformers and vLLM, top-k applies before top-p.

    Attributes:
        top_p: The fewest tokens whose probabilities add up to this are kept.
        top_k: At most this many tokens are kept.
        is_replayed: Whether each token's kept set is recorded, so that training can score the token
            within the same set.
    """

    top_p: float = 1.0
    top_k: int | None = None
    is_replayed: bool = False

    @property
    def is_active(self) -> bool:
        """Whether it can leave out any token."""
        return self.top_p < 1 or self.top_k is not None

    def choose(self, logprobs: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sample from the truncated distribution, without waiting for the device.

        Args:
            logprobs: (N, vocabulary), at the sampling temperature.
            uniforms: (N,) random numbers in [0, 1).

        Returns:
            The tokens (N,), their log-probabilities within the kept sets (N,), and those sets
            (N, K) as token ids, followed by -1.
        """
        top_logprobs, top_tokens = logprobs.topk(self._most_tokens(logprobs.shape[-1]))
        if self.top_k is not None:
            top_logprobs = top_logprobs.log_softmax(-1)
        probabilities = top_logprobs.exp()
        is_kept = probabilities > 0
        if self.top_p < 1:
            is_kept &= probabilities.cumsum(-1) - probabilities < self.top_p
        is_kept[:, 0] = True  # Logits that are not finite then show in the log-probability.

        kept_logprobs = top_logprobs.masked_fill(~is_kept, -torch.inf).log_softmax(-1)
        cumulative = kept_logprobs.exp().cumsum(-1)
        places = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        places = places.minimum(is_kept.sum(-1, keepdim=True) - 1)
        return (
            top_tokens.gather(-1, places)[:, 0],
            kept_logprobs.gather(-1, places)[:, 0],
            top_tokens.int().masked_fill(~is_kept, -1),
        )

    def _most_tokens(self, vocabulary_size: int) -> int:
        if self.top_k is not None:
            return min(self.top_k, vocabulary_size)
        return min(MAX_REPLAYED_TOKENS, vocabulary_size) if self.is_replayed else vocabulary_size
