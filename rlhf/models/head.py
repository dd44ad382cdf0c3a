"""From hidden states to log-probabilities, without ever holding all the logits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlhf.algorithms.distillation import generalized_jsd
from rlhf.kernels.cpu.head import sliced_logprobs
from rlhf.kernels.cpu.linear import is_available, is_sped_up, is_supported
from rlhf.kernels.cuda.head import BANNED_LOGIT, HeadSettings, fused_logprobs
from rlhf.kernels.cuda.self_check import SelfCheck, random_tensors, with_gradients
from rlhf.models.fused_layers import product_dtype
from rlhf.models.masks import TokenMasks
from rlhf.utils.devices import is_gpu

# A token that is this unlikely is as good as banned, and a divergence from it stays moderate.
_FOLDED_LOGPROB = -30.0

_Masked = Callable[[Tensor], Tensor]


class Entropy(Enum):
    """What a forward pass does about the entropy, which costs time and memory."""

    SKIP = auto()  # it is not computed, and reads 0
    MEASURE = auto()  # it is computed without a gradient, as a metric
    TRAIN = auto()  # it is computed with a gradient, for an entropy bonus


def output_logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """Turn states (N, hidden) into logits (N, vocabulary), with the family's scale and soft cap."""
    logits = model.get_output_embeddings()(hidden)
    scale, cap = _scale_and_cap(model)
    if scale != 1.0:
        logits = logits * scale
    if cap:
        logits = torch.tanh(logits / cap) * cap
    return _without_banned(model, logits)


def ban_tokens(model: PreTrainedModel, tokens: list[int]) -> None:
    """Give some tokens no probability, in the model's own logits and in `output_logits`.

    Copies of the model inherit the ban, so the sampler and the reference agree with the policy.
    """
    model.register_buffer("banned_tokens", torch.tensor(tokens), persistent=False)
    model.register_forward_hook(_ban_in_output)


def banned_tokens(model: PreTrainedModel) -> Tensor | None:
    """Return the ids that `ban_tokens` was given, if any. Whatever makes logits must heed them."""
    return getattr(model, "banned_tokens", None)


def _without_banned(model: PreTrainedModel, logits: Tensor) -> Tensor:
    tokens = banned_tokens(model)
    if tokens is None:
        return logits
    return logits.index_fill(-1, tokens, max(BANNED_LOGIT, torch.finfo(logits.dtype).min))


def _ban_in_output(model: PreTrainedModel, _: object, output: Any) -> None:
    output.logits = _without_banned(model, output.logits)


def _scale_and_cap(model: PreTrainedModel) -> tuple[float, float | None]:
    config = model.config.get_text_config()
    multiplier = getattr(config, "logit_scale", None) or 1.0
    multiplier *= getattr(config, "lm_head_multiplier", 1.0)
    divisor = getattr(config, "logits_scaling", None) or 1.0
    return multiplier / divisor, getattr(config, "final_logit_softcapping", None)


def output_logprobs(
    model: PreTrainedModel,
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    entropy: Entropy,
) -> tuple[Tensor, Tensor]:
    """Do what `chunked_logprobs` does under the model's own head, by the fastest way there is."""
    head = model.get_output_embeddings()
    scale, cap = _scale_and_cap(model)
    dtype = product_dtype(hidden)
    if _can_slice(head, dtype) and not cap and banned_tokens(model) is None:
        return sliced_logprobs(
            hidden.float() / (temperature / scale),
            head.weight,
            targets,
            dtype,
            with_entropy=entropy is not Entropy.SKIP,
            entropy_has_gradient=entropy is Entropy.TRAIN,
        )
    if is_gpu(hidden.device) and type(head) is nn.Linear and head.bias is None and not cap:
        settings = HeadSettings(
            dtype=product_dtype(head.weight),
            logit_scale=scale / temperature,
            chunk_size=chunk_size,
            banned_tokens=banned_tokens(model),
        )
        if FUSED_HEAD_CHECK.passes(hidden.device, settings.dtype, len(head.weight)):
            logprobs, entropies = fused_logprobs(hidden, head.weight, targets, settings)
            if entropy is Entropy.SKIP:
                entropies = torch.zeros_like(logprobs)
            return logprobs, entropies if entropy is Entropy.TRAIN else entropies.detach()
    logits_of = partial(output_logits, model)
    return chunked_logprobs(logits_of, hidden, targets, temperature, chunk_size, entropy)


def _can_slice(head: Any, dtype: torch.dtype) -> bool:
    """Whether the CPU's sliced head can stand in for this one, with products in `dtype`."""
    if dtype == torch.bfloat16:
        return is_supported(head) and is_available(dtype) and head.bias is None
    return is_sped_up(head) and head.bias is None


def tempered_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """Return the log-softmax of `logits / temperature`, in at least float32."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if temperature != 1.0:
        logits = logits / temperature
    return logits.log_softmax(-1)


def _chunks(
    hidden: Tensor, other: Tensor, masks: TokenMasks | None, size: int
) -> Iterator[tuple[Tensor, Tensor, _Masked]]:
    """Cut two tensors (N, ...) into chunks, each with what applies its masks to logits."""
    for index, pair in enumerate(zip(hidden.split(size), other.split(size), strict=True)):
        steps = slice(index * size, (index + 1) * size)
        yield *pair, (lambda logits: logits) if masks is None else masks[steps].apply


def chunked_logprobs(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    entropy: Entropy,
    masks: TokenMasks | None = None,
) -> tuple[Tensor, Tensor]:
    """Score tokens a chunk at a time. The backward pass computes each chunk's logits again.

    Args:
        head: Turns states (n, hidden) into logits (n, vocabulary).
        hidden: (N, hidden).
        targets: (N,) token ids.
        temperature: Divides the logits.
        chunk_size: The most tokens whose logits exist at once.
        entropy: Whether to compute the entropies, and their gradient.
        masks: Each softmax is over the tokens that these allow.

    Returns:
        The targets' log-probabilities (N,) and the entropies (N,).
    """

    def score(hidden_chunk: Tensor, target_chunk: Tensor, masked: _Masked) -> tuple[Tensor, Tensor]:
        logprobs = tempered_logprobs(masked(head(hidden_chunk)), temperature)
        target_logprobs = logprobs.gather(-1, target_chunk[:, None])[:, 0]
        if entropy is Entropy.SKIP:
            return target_logprobs, torch.zeros_like(target_logprobs)
        if entropy is Entropy.MEASURE:
            logprobs = logprobs.detach()
        return target_logprobs, -logprobs.exp().mul(logprobs).sum(-1)

    chunks = [
        checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False)
        for chunk in _chunks(hidden, targets, masks, chunk_size)
    ]
    logprob_chunks, entropy_chunks = zip(*chunks, strict=True)
    return torch.cat(logprob_chunks), torch.cat(entropy_chunks)


def _compare_heads(
    device: torch.device, dtype: torch.dtype, vocabulary: int
) -> tuple[list[Tensor], list[Tensor]]:
    """The kernels are compiled for each size of vocabulary."""
    targets = (torch.arange(50, device=device) * (vocabulary - 1)) // 49

    def fused(hidden: Tensor, weight: Tensor) -> Tensor:
        return torch.stack(fused_logprobs(hidden, weight, targets, HeadSettings(dtype, 1 / 4, 32)))

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        head = partial(nn.functional.linear, weight=weight)
        return torch.stack(chunked_logprobs(head, hidden, targets, 4.0, 32, Entropy.TRAIN))

    random = random_tensors(device, dtype)
    tensors = (random(len(targets), 64).float(), random(vocabulary, 64).float())
    return with_gradients(fused, *tensors), with_gradients(plain, *tensors)


FUSED_HEAD_CHECK = SelfCheck("The fused log-probability head", _compare_heads)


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
    masks: TokenMasks | None = None,
) -> Tensor:
    """Return the divergence (N,) at each of the policy's states (N, hidden).

    Only `chunk_size` tokens have logits at once, and the backward pass computes them again.
    Under `masks`, both models choose among the tokens that are allowed.
    """

    def divergence(hidden_chunk: Tensor, teacher_chunk: Tensor, masked: _Masked) -> Tensor:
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
        if masks is not None:
            logprobs = masked(logprobs).log_softmax(1)
            teacher_logprobs = masked(teacher_logprobs).log_softmax(1)
        return generalized_jsd(logprobs, teacher_logprobs, teacher.beta)

    chunks = [
        checkpoint(divergence, *chunk, use_reentrant=False, preserve_rng_state=False)
        for chunk in _chunks(hidden, teacher.states, masks, chunk_size)
    ]
    return torch.cat(chunks)


def _with_one_end(logprobs: Tensor, ends: Tensor, stops: Tensor, size: int) -> Tensor:
    """Move the probability of all `ends` to the first of `stops`, and return (n, size) anew."""
    total = logprobs[:, ends].logsumexp(1, keepdim=True)
    folded = logprobs.index_fill(1, ends, _FOLDED_LOGPROB).index_copy(1, stops[:1], total)
    return folded[:, :size].log_softmax(1)
