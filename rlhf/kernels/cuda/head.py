"""The output head as one autograd function, which holds one chunk of logits at a time.

The products take 16-bit inputs and give float32, so neither the logits nor the weight's gradient
are ever rounded to 16 bits. Between the products, one kernel reads the logits in each direction.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf.kernels.cuda.logits import score, score_backward

BANNED_LOGIT = -1e9  # with -inf, the entropy would be NaN


@dataclass(frozen=True)
class HeadSettings:
    """How `fused_logprobs` computes."""

    dtype: torch.dtype  # of the inputs of the products
    logit_scale: float  # it includes the temperature
    chunk_size: int  # the most tokens whose logits exist at once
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
        return _FusedHead.apply(hidden, weight, targets, settings)


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == torch.float32:
        return torch.mm(left, right)
    return torch.mm(left, right, out_dtype=torch.float32)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    else:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def _logits(hidden: Tensor, weight: Tensor, settings: HeadSettings) -> Tensor:
    logits = _product(hidden, weight.T)
    if settings.banned_tokens is not None:
        logits.index_fill_(1, settings.banned_tokens, BANNED_LOGIT)
    return logits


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
        scale = settings.logit_scale
        scores = hidden.new_empty(len(hidden), 4, dtype=torch.float32)
        for chunk in _chunks(len(hidden), settings):
            scores[chunk] = score(_logits(hidden[chunk], matrix, settings), targets[chunk], scale)
        ctx.save_for_backward(hidden, weight, targets, scores)
        ctx.settings = settings
        return scores[:, 0].clone(), scores[:, 1].clone()

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor, grad_entropy: Tensor) -> tuple[Any, ...]:
        hidden, weight, targets, scores = ctx.saved_tensors
        settings = ctx.settings
        matrix = weight.to(settings.dtype)
        slopes = torch.stack([grad_logprobs, grad_entropy], 1)
        grad_hidden = torch.empty_like(hidden, dtype=torch.float32)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        for chunk in _chunks(len(hidden), settings):
            logits = _logits(hidden[chunk], matrix, settings)
            rows = (targets[chunk], scores[chunk], slopes[chunk])
            grad_logits = score_backward(logits, settings.dtype, *rows, settings.logit_scale)
            del logits
            grad_hidden[chunk] = _product(grad_logits, matrix)
            if grad_weight is not None:
                _add_product(grad_weight, grad_logits.T, hidden[chunk])
            del grad_logits
        return grad_hidden, grad_weight, None, None
