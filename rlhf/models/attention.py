"""Our attention function for transformers. A `layout` passed to the model's forward says who attends to whom."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "rlhf"


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for."""

    index: int
    scale: float
    window: int | None
    softcap: float | None


class Layout(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """(batch, heads, tokens, dim) each, with fewer key heads, to (batch, tokens, heads, dim)."""


def visibility_bias(
    query_positions: Tensor, keys: int, window: int | None, dtype: torch.dtype
) -> Tensor:
    """(queries, keys): 0 where a query may see the key at that position, else -inf."""
    distance = query_positions[:, None] - torch.arange(keys, device=query_positions.device)
    hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
    return torch.zeros_like(distance, dtype=dtype).masked_fill(hidden, -torch.inf)


def weigh_values(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> Tensor:
    """Attention, (batch, heads, queries, dim). Without `bias` it is causal, which a soft-capped layer cannot be."""
    repeats = query.shape[1] // key.shape[1]
    # CUDA's kernel for masked attention takes no grouped keys.
    if repeats > 1 and (layer.softcap or query.is_cuda):
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if not layer.softcap:
        grouped = query.shape[1] != key.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, bias, is_causal=bias is None, scale=layer.scale, enable_gqa=grouped
        )
    assert bias is not None
    scores = torch.tanh(query @ key.mT * (layer.scale / layer.softcap)) * layer.softcap + bias
    return (
        scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype)
        @ value
    )


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or other.get("s_aux") is not None:
        raise NotImplementedError("its attention has sinks or a mask of its own")
    index: Any = module.layer_idx
    layer = Layer(
        index,
        query.shape[-1] ** -0.5 if scaling is None else scaling,
        sliding_window or None,
        softcap,
    )
    # Under autocast the rotary embedding leaves queries and keys in float32.
    return layout.attend(layer, query.to(value.dtype), key.to(value.dtype), value), None


AttentionInterface.register(IMPLEMENTATION, _attention)
