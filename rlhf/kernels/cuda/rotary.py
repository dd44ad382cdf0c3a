"""The rotary embedding of queries and keys in four launches, where transformers takes twelve."""

from typing import Any

import torch
from torch import Tensor


def rotate_together(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Turn each entry in the first half of a head with its partner in the second half.

    Args:
        query: (batch, heads, tokens, dim).
        key: (batch, key heads, tokens, dim).
        cos: (batch, tokens, dim). It gets no gradient.
        sin: The same for the sines.
        dtype: That of the results, which are rounded to it only at the end.

    Returns:
        The turned queries and keys.
    """
    states = torch.cat([query.transpose(1, 2), key.transpose(1, 2)], 2)
    turned = _Rotation.apply(states, cos[:, :, None], sin[:, :, None], dtype)
    query, key = turned.split([query.shape[1], key.shape[1]], 2)
    return query.transpose(1, 2), key.transpose(1, 2)


def _rotate(
    states: Tensor, cos: Tensor, sines: tuple[Tensor, ...], sign: int, dtype: torch.dtype
) -> Tensor:
    output = states.new_empty(states.shape, dtype=dtype)
    first, second = states.chunk(2, -1)
    first_scaled, second_scaled = (states * cos).chunk(2, -1)
    first_output, second_output = output.chunk(2, -1)
    torch.addcmul(first_scaled, second, sines[0], value=-sign, out=first_output)
    torch.addcmul(second_scaled, first, sines[1], value=sign, out=second_output)
    return output


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.input_dtype = states.dtype
        return _rotate(states, cos, sin.chunk(2, -1), 1, dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        grad_states = _rotate(grad_output, cos, sin.chunk(2, -1)[::-1], -1, ctx.input_dtype)
        return grad_states, None, None, None
