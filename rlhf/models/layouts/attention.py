"""Our attention function for transformers.

A `Layout` that is passed to the model's forward call says which tokens attend to which.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from rlhf.utils.devices import is_gpu

IMPLEMENTATION = "rlhf"


@dataclass(frozen=True)
class AttentionSpec:
    """What one attention layer asks for."""

    index: int  # of the layer in the model
    scale: float  # multiplies the products of queries and keys
    window: int | None  # how many positions a query sees, its own included
    softcap: float | None  # bounds the scores through a tanh


class Layout(Protocol):
    """How the tokens of a forward pass are arranged into sequences."""

    def attend(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Compute one layer's attention.

        Args:
            layer: The layer's settings.
            query: (batch, heads, tokens, dim).
            key: (batch, key heads, tokens, dim).
            value: (batch, key heads, tokens, dim).

        Returns:
            The output, (batch, tokens, heads, dim).
        """


def causal_bias(
    query_positions: Tensor, num_keys: int, window: int | None, dtype: torch.dtype
) -> Tensor:
    """Return a bias (queries, keys) that is 0 where a query may see a key, and otherwise -inf."""
    key_positions = torch.arange(num_keys, device=query_positions.device)
    distance = query_positions[:, None] - key_positions
    is_hidden = distance < 0
    if window is not None:
        is_hidden |= distance >= window
    return torch.zeros_like(distance, dtype=dtype).masked_fill(is_hidden, -torch.inf)


def attention(
    layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> Tensor:
    """Return scaled dot-product attention, (batch, heads, queries, dim).

    Without a `bias` it is causal. A layer with a soft cap always needs a bias.
    """
    queries_per_key = query.shape[1] // key.shape[1]
    # CUDA's kernel for masked attention takes no grouped keys.
    if queries_per_key > 1 and (layer.softcap or is_gpu(query.device)):
        key = key.repeat_interleave(queries_per_key, 1)
        value = value.repeat_interleave(queries_per_key, 1)
    if not layer.softcap:
        is_grouped = query.shape[1] != key.shape[1]
        return F.scaled_dot_product_attention(
            query,
            key,
            value,
            bias,
            is_causal=bias is None,
            scale=layer.scale,
            enable_gqa=is_grouped,
        )
    assert bias is not None
    scores = torch.tanh(query @ key.mT * (layer.scale / layer.softcap)) * layer.softcap + bias
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))
    return weights.to(value.dtype) @ value


class _CausalRows:
    """The layout of a pass that names none, in which each row is one whole sequence."""

    def attend(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        length = query.shape[2]
        if key.shape[2] != length:
            raise NotImplementedError("our attention cannot read the cache of transformers")
        bias = None
        if layer.window or layer.softcap:
            positions = torch.arange(length, device=query.device)
            bias = causal_bias(positions, length, layer.window, query.dtype)
        return attention(layer, query, key, value, bias).transpose(1, 2).contiguous()


def _attend_through_layout(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or other.get("s_aux") is not None:
        raise NotImplementedError("its attention has sinks or a mask of its own")
    if scaling is None:
        scaling = query.shape[-1] ** -0.5
    index: Any = module.layer_idx
    layer = AttentionSpec(index, scaling, sliding_window or None, softcap)
    if layout is None:
        layout = _CausalRows()
    # Under autocast the rotary embedding leaves queries and keys in float32.
    return layout.attend(layer, query.to(value.dtype), key.to(value.dtype), value), None


AttentionInterface.register(IMPLEMENTATION, _attend_through_layout)
