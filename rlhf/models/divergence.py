"""The policy's divergence from a teacher over the whole vocabulary, a few tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlhf.algorithms.distillation import generalized_jsd
from rlhf.models.head import tempered_logprobs

# A token that is this unlikely is as good as banned, and a divergence from it stays moderate.
_FOLDED_LOGPROB = -30.0


@dataclass(frozen=True)
class TeacherTargets:
    """A teacher's distribution at each of a microbatch's N actions, which is not spelt out yet.

    Attributes:
        states: (N, hidden).
        head: Turns states (n, hidden) into logits (n, vocabulary).
        beta: Picks the divergence. See `generalized_jsd`.
        num_ids: The ids from here on are not compared. None compares all that both heads have.
        ends: If the two end responses differently, the ids at which the policy stops, and all
            those that mean an end to either. Stopping is then compared as a single token.
    """

    states: Tensor
    head: Callable[[Tensor], Tensor]
    beta: float
    num_ids: int | None = None
    ends: tuple[Tensor, Tensor] | None = None


def chunked_divergence(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    teacher: TeacherTargets,
    temperature: float,
    chunk_size: int,
) -> Tensor:
    """Return the divergence (N,) at each of the policy's states (N, hidden).

    Only `chunk_size` tokens have logits at once, and the backward pass computes them again.
    """

    def divergence(hidden_chunk: Tensor, teacher_chunk: Tensor) -> Tensor:
        logits = head(hidden_chunk)
        teacher_logits = teacher.head(teacher_chunk)
        # What only one head has is padding, or a token that the policy cannot write.
        size = min(logits.shape[1], teacher.num_ids or teacher_logits.shape[1])
        if teacher.ends is None:
            logprobs = tempered_logprobs(logits[:, :size], temperature)
            teacher_logprobs = tempered_logprobs(teacher_logits[:, :size], temperature)
        else:
            stops, ends = teacher.ends
            logprobs = _with_one_end(tempered_logprobs(logits, temperature), stops, stops, size)
            teacher_logprobs = tempered_logprobs(teacher_logits, temperature)
            teacher_logprobs = _with_one_end(teacher_logprobs, ends, stops, size)
        return generalized_jsd(logprobs, teacher_logprobs, teacher.beta)

    chunks = [
        checkpoint(divergence, *chunk, use_reentrant=False, preserve_rng_state=False)
        for chunk in zip(hidden.split(chunk_size), teacher.states.split(chunk_size), strict=True)
    ]
    return torch.cat(chunks)


def _with_one_end(logprobs: Tensor, ends: Tensor, stops: Tensor, size: int) -> Tensor:
    """Move the probability of all `ends` to the first of `stops`, and return (n, size) anew."""
    total = logprobs[:, ends].logsumexp(1, keepdim=True)
    folded = logprobs.index_fill(1, ends, _FOLDED_LOGPROB).index_copy(1, stops[:1], total)
    return folded[:, :size].log_softmax(1)
