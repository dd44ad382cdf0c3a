"""Score each token among the tokens that top-p or top-k had kept when it was sampled."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlhf.models.head import Entropy, tempered_logprobs


def replayed_logprobs(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    kept_sets: Tensor,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    entropy: Entropy,
) -> tuple[Tensor, Tensor]:
    """Do what `chunked_logprobs` does, with each softmax over a token's kept set alone.

    `kept_sets` (N, K) holds token ids, followed by -1. Each target is in its own set.
    """

    def kept_logits(hidden_chunk: Tensor, kept_chunk: Tensor) -> Tensor:
        return head(hidden_chunk).gather(-1, kept_chunk.long().clamp(min=0))

    chunks = [
        checkpoint(kept_logits, *chunk, use_reentrant=False, preserve_rng_state=False)
        for chunk in zip(hidden.split(chunk_size), kept_sets.split(chunk_size), strict=True)
    ]
    is_padding = kept_sets < 0
    logprobs = tempered_logprobs(torch.cat(chunks).masked_fill(is_padding, -torch.inf), temperature)
    places = (kept_sets == targets[:, None]).int().argmax(-1, keepdim=True)
    target_logprobs = logprobs.gather(-1, places)[:, 0]
    if entropy is Entropy.SKIP:
        return target_logprobs, torch.zeros_like(target_logprobs)
    if entropy is Entropy.MEASURE:
        logprobs = logprobs.detach()
    return target_logprobs, -logprobs.exp().mul(logprobs.masked_fill(is_padding, 0.0)).sum(-1)
