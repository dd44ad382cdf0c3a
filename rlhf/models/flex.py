"""A pack that attends through one block-sparse kernel, in place of one call for each segment."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from rlhf.models.attention import Layer
from rlhf.models.packing import Pack, to_device


@functools.cache
def _fused(function: Callable[..., Any], on_cuda: bool) -> Callable[..., Any]:
    """Uncompiled, both functions build the dense mask; that serves only to check the results on a CPU."""
    return torch.compile(function, dynamic=True) if on_cuda else function


class FlexPack(Pack):
    def __init__(self, sequences: Sequence[list[int]], device: torch.device) -> None:
        super().__init__(sequences, device)
        # Segments lie in depth-first order, so those that see a token are the tokens from it to its subtree's end.
        ends = [0] * len(self.segments)
        for index, segment in enumerate(self.segments):
            for seen in (*segment.ancestors, index):
                ends[seen] = segment.offset + segment.length
        spread = [
            end
            for end, segment in zip(ends, self.segments, strict=True)
            for _ in range(segment.length)
        ]
        self._subtree_ends = to_device(spread, device)
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cap = layer.softcap or 0.0

        def soft_cap(score: Tensor, batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return torch.tanh(score / cap) * cap

        attention = _fused(flex_attention, query.is_cuda)
        mask = self._mask(layer.window)
        output = attention(
            query, key, value, soft_cap if cap else None, mask, scale=layer.scale, enable_gqa=True
        )
        return output.transpose(1, 2).contiguous()

    def _mask(self, window: int | None) -> BlockMask:
        ends, positions = self._subtree_ends, self.positions[0]

        def visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            in_subtree = (k <= q) & (q < ends[k])
            return (
                in_subtree
                if window is None
                else in_subtree & (positions[q] - positions[k] < window)
            )

        if window not in self._masks:
            create = _fused(create_block_mask, ends.is_cuda)
            self._masks[window] = create(
                visible, None, None, len(ends), len(ends), device=ends.device
            )
        return self._masks[window]
