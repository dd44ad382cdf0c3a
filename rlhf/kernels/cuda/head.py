"""The output head as one autograd function, which holds two chunks of logits at most.

The products take 16-bit inputs and give float32, so neither the logits nor the weight's gradient
are ever rounded to 16 bits.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BANNED_LOGIT = -1e9  # with -inf, the entropy would be NaN


@dataclass(frozen=True)
class HeadSettings:
    """How `fused_logprobs` computes."""

    dtype: torch.dtype  # of the inputs of the products
    logit_scale: float  # it includes the temperature
    chunk_size: int  # the most tokens whose logits exist at once
    with_entropy: bool  # otherwise the entropies are 0
    entropy_has_gradient: bool
    banned_tokens: Tensor | None = None  # the ids of tokens that are to have no probability


def fused_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, settings: HeadSettings
) -> tuple[Tensor, Tensor]:
    """Score tokens under the logits `hidden @ weight.T`.

    Args:
        hidden: (N, hidden).
        weight: (vocabulary, hidden).
        targets: (N,) token ids.
        settings: How to compute.

    Returns:
        The targets' log-probabilities (N,) and the entropies (N,), in float32.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        return _FusedHead.apply(hidden, weight, targets[:, None], settings)


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == torch.float32:
        return torch.mm(left, right)
    return torch.mm(left, right, out_dtype=torch.float32)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    else:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def _logprobs(hidden: Tensor, weight: Tensor, settings: HeadSettings) -> Tensor:
    logits = _product(hidden, weight.T)
    if settings.logit_scale != 1.0:
        logits.mul_(settings.logit_scale)
    if settings.banned_tokens is not None:
        logits.index_fill_(1, settings.banned_tokens, BANNED_LOGIT)
    return logits.log_softmax(1)


def _chunks(num_tokens: int, settings: HeadSettings) -> list[slice]:
    size = settings.chunk_size
    return [slice(start, start + size) for start in range(0, num_tokens, size)]


class _FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, settings: HeadSettings
    ) -> tuple[Tensor, Tensor]:
        hidden = hidden.to(settings.dtype)
        matrix = weight.to(settings.dtype)
        target_logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        entropy = torch.zeros_like(target_logprobs)
        for chunk in _chunks(len(hidden), settings):
            logprobs = _logprobs(hidden[chunk], matrix, settings)
            torch.gather(logprobs, 1, targets[chunk], out=target_logprobs[chunk, None])
            if settings.with_entropy:
                torch.sum(logprobs.exp().mul_(logprobs), 1, out=entropy[chunk])
            del logprobs
        ctx.save_for_backward(hidden, weight, targets, entropy)
        ctx.settings = settings
        return target_logprobs, -entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor, grad_entropy: Tensor) -> tuple[Any, ...]:
        hidden, weight, targets, negative_entropy = ctx.saved_tensors
        settings = ctx.settings
        matrix = weight.to(settings.dtype)
        # With p the softmax and H its entropy, a logit's gradient is
        # grad_logprob * (is_target - p) - grad_entropy * p * (log p + H).
        target_term = grad_logprobs[:, None] * settings.logit_scale
        constant = -target_term
        if settings.entropy_has_gradient:
            slope = grad_entropy[:, None] * -settings.logit_scale
            constant = constant - slope * negative_entropy[:, None]

        grad_hidden = []
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        for chunk in _chunks(len(hidden), settings):
            logprobs = _logprobs(hidden[chunk], matrix, settings)
            grad_logits = logprobs.exp()
            if settings.entropy_has_gradient:
                grad_logits *= torch.addcmul(constant[chunk], logprobs, slope[chunk], out=logprobs)
            else:
                grad_logits *= constant[chunk]
            del logprobs
            # For a likely target the two terms nearly cancel, so they meet before any rounding.
            grad_logits.scatter_add_(1, targets[chunk], target_term[chunk])
            grad_logits = grad_logits.to(settings.dtype)
            grad_hidden.append(_product(grad_logits, matrix))
            if grad_weight is not None:
                _add_product(grad_weight, grad_logits.T, hidden[chunk])
            del grad_logits
        return torch.cat(grad_hidden), grad_weight, None, None
