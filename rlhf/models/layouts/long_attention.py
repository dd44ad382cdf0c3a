"""Masked attention over a long sequence on the CPU, in memory that grows only with its length."""

import torch
from torch import Tensor

from rlhf.models.layouts.attention import AttentionSpec, attention

# A smaller mask is cheaper to store than to avoid.
_MAX_MASK_CELLS = 2**22


def mask_is_too_large(layer: AttentionSpec, query: Tensor, key: Tensor) -> bool:
    """Whether `long_attention` should serve. A soft cap needs every score in memory anyway."""
    num_cells = query.shape[2] * key.shape[2]
    return num_cells > _MAX_MASK_CELLS and query.is_cpu and not layer.softcap


def long_attention(layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return causal attention, (batch, heads, queries, dim), of queries that end with the keys."""
    num_queries = query.shape[2]
    num_keys = key.shape[2]
    # With the queries in reverse, each row of the mask is the one above it shifted by one. So all
    # rows can be views of a single vector, and the CPU's kernel reads them where they lie.
    distance = num_keys - 1 - torch.arange(num_queries + num_keys - 1)
    is_hidden = (distance < 0) | (distance >= (layer.window or num_keys))
    vector = query.new_zeros(len(distance)).masked_fill(is_hidden, -torch.inf)
    bias = vector.unfold(0, num_keys, 1)
    return attention(layer, query.flip(2), key, value, bias).flip(2)
