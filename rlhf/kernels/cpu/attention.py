"""Attention over a short sequence, with bf16 products.

torch's own kernel takes longer in bf16 than in float32. This one rounds where flash attention on
a GPU does: the scores and their softmax are in float32, and every other product is in bf16.
"""

from typing import Any

import torch
from torch import Tensor

# The backward pass keeps a weight for each key, which would soon outgrow the other activations.
_MAX_KEYS = 640
_MIN_QUERIES = 64  # with fewer, torch's single call in float32 is as quick


def pays_in_bf16(query: Tensor, key: Tensor) -> bool:
    """Whether `bf16_attention` is the better choice for these states."""
    return query.shape[2] >= _MIN_QUERIES and key.shape[2] <= _MAX_KEYS


def bf16_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Return (1, heads, queries, dim), for states of that form and a bias (queries, keys)."""
    # The query heads that share a key head stand in for more queries of that head.
    grouped = query.reshape(key.shape[1], -1, query.shape[3])
    output = _Attention.apply(grouped, key[0], value[0], bias, scale)
    return output.view(*query.shape[:3], -1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float
    ) -> Tensor:
        scores = query.float() @ key.float().mul_(scale).mT
        scores.view(-1, *bias.shape).add_(bias)
        weights = scores.softmax(-1).to(value.dtype)
        ctx.save_for_backward(query, key, value, weights)
        ctx.scale = scale
        return weights @ value

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights = ctx.saved_tensors
        grad_weights = grad_output @ value.mT
        grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
        grad_query = (grad_scores @ key).mul_(ctx.scale)
        grad_key = (grad_scores.mT @ query).mul_(ctx.scale)
        return grad_query, grad_key, weights.mT @ grad_output, None, None
