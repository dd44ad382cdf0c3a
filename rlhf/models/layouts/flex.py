"""A pack that attends through one block-sparse kernel, in place of a call for each segment."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from rlhf.models.layouts.attention import AttentionSpec
from rlhf.models.layouts.inputs import to_device
from rlhf.models.layouts.packing import Pack


@functools.cache
def _compiled_on_cuda(function: Callable[..., Any], on_cuda: bool) -> Callable[..., Any]:
    """Uncompiled, flex attention builds the dense mask, which serves only to test it on a CPU."""
    return torch.compile(function, dynamic=True) if on_cuda else function


class FlexPack(Pack):
    """The layout behind `model.attention=flex`."""

    def __init__(self, sequences: Sequence[list[int]], device: torch.device) -> None:
        super().__init__(sequences, device)
        # In depth-first order, a token is seen by the tokens from itself to its subtree's end.
        segment_ends = [0] * len(self.segments)
        for index, segment in enumerate(self.segments):
            for visible in (*segment.ancestors, index):
                segment_ends[visible] = segment.offset + segment.length
        token_ends: list[int] = []
        for segment, end in zip(self.segments, segment_ends, strict=True):
            token_ends += [end] * segment.length
        self._subtree_ends = to_device(token_ends, device)
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Compute attention for the whole pack at once. See `Layout.attend` for the shapes."""
        cap = layer.softcap or 0.0

        def soft_cap(score: Tensor, batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return torch.tanh(score / cap) * cap

        output = _compiled_on_cuda(flex_attention, query.is_cuda)(
            query,
            key,
            value,
            score_mod=soft_cap if cap else None,
            block_mask=self._block_mask(layer.window),
            scale=layer.scale,
            enable_gqa=True,
        )
        return output.transpose(1, 2).contiguous()

    def _block_mask(self, window: int | None) -> BlockMask:
        ends = self._subtree_ends
        positions = self.positions[0]

        def is_visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            in_subtree = (k <= q) & (q < ends[k])
            if window is None:
                return in_subtree
            return in_subtree & (positions[q] - positions[k] < window)

        if window not in self._masks:
            create = _compiled_on_cuda(create_block_mask, ends.is_cuda)
            size = len(ends)
            self._masks[window] = create(is_visible, None, None, size, size, device=ends.device)
        return self._masks[window]
