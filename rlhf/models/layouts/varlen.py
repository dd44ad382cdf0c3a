"""Attention over many spans of tokens in one call of a kernel, with no mask in memory.

Each span's keys are gathered in the order of their positions, so that they end with those of the
span's own queries. Causal attention that is aligned at the lower right is then exact.
"""

import itertools
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.kernels.cuda.attention import Offsets, efficient_attention, fits_flash, flash_attention
from rlhf.kernels.cuda.self_check import SelfCheck, random_tensors, with_gradients
from rlhf.models.layouts.attention import AttentionSpec, attention, causal_bias
from rlhf.models.layouts.long_attention import long_attention, mask_is_too_large
from rlhf.utils.devices import is_gpu


class Span(NamedTuple):
    """Consecutive queries, and the keys that the last of them sees."""

    num_queries: int
    keys: Sequence[range]


class HeadShape(NamedTuple):
    """The numbers and sizes of a layer's heads."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor) -> "HeadShape":
        """Read it off tensors (batch, heads, tokens, dim)."""
        return cls(query.shape[1], key.shape[1], key.shape[3], value.shape[3])


class VarlenLayout:
    """A layout of spans whose queries lie end to end. See `Layout.attend` for the shapes."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._device = device
        self._query_lengths = [span.num_queries for span in spans]
        self._key_lengths = [sum(map(len, span.keys)) for span in spans]
        self._key_ranges = [part for span in spans for part in span.keys]
        self._biases: dict[tuple[int, int, int | None], Tensor] = {}

    def attend(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Compute attention at once where a kernel can, and otherwise span by span."""
        if self.has_kernel(layer, query, key, value):
            return self.attend_at_once(layer, query, key, value)
        return self.attend_by_span(layer, query, key, value)

    def has_kernel(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> bool:
        """Whether a kernel serves this layer, and has passed its check."""
        if not is_gpu(query.device) or layer.softcap:
            return False
        shape = HeadShape.of(query, key, value)
        has_window = self._window(layer) is not None
        # The other kernel's backward pass ignores a window.
        if has_window and not fits_flash(key, value):
            return False
        return KERNEL_CHECK.passes(query.device, query.dtype, shape, has_window)

    def attend_at_once(
        self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Compute attention in one call of a CUDA kernel."""
        states = (_by_token(query), self._gathered(key), self._gathered(value))
        if not fits_flash(key, value):
            return efficient_attention(*states, self._offsets, layer.scale)[None]
        # With a bound of 1, flash attention would take this for decoding, and regroup the heads.
        offsets = self._offsets._replace(max_queries=max(2, self._offsets.max_queries))
        return flash_attention(*states, offsets, layer.scale, self._window(layer))[None]

    def attend_by_span(
        self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Compute attention with a call and a mask for each span."""
        queries = query.split(self._query_lengths, 2)
        keys = self._gathered(key).transpose(0, 1)[None].split(self._key_lengths, 2)
        values = self._gathered(value).transpose(0, 1)[None].split(self._key_lengths, 2)
        outputs = []
        for span_query, span_key, span_value in zip(queries, keys, values, strict=True):
            if mask_is_too_large(layer, span_query, span_key):
                output = long_attention(layer, span_query, span_key, span_value)
            else:
                bias = self._bias(span_query.shape[2], span_key.shape[2], layer.window, query.dtype)
                output = attention(layer, span_query, span_key, span_value, bias)
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1)

    def _window(self, layer: AttentionSpec) -> int | None:
        """Return the layer's window, if it hides anything."""
        if layer.window is not None and layer.window < self._offsets.max_keys:
            return layer.window
        return None

    def _bias(
        self, num_queries: int, num_keys: int, window: int | None, dtype: torch.dtype
    ) -> Tensor:
        shape = (num_queries, num_keys, window)
        if shape not in self._biases:
            positions = torch.arange(num_keys - num_queries, num_keys, device=self._device)
            self._biases[shape] = causal_bias(positions, num_keys, window, dtype)
        return self._biases[shape]

    def _gathered(self, states: Tensor) -> Tensor:
        """Turn (1, heads, tokens, dim) into each span's states in turn, (keys, heads, dim)."""
        states = _by_token(states)
        if self._key_index is None:
            return states
        # Unlike that of `index_select`, this gradient is summed in float32 and in a fixed order.
        return F.embedding(self._key_index, states.flatten(1)).unflatten(1, states.shape[1:])

    @cached_property
    def _key_index(self) -> Tensor | None:
        """The tokens of all the ranges, or None if they are simply all tokens in order."""
        ranges = self._key_ranges
        starts = [0, *itertools.accumulate(map(len, ranges))]
        shifts = [part.start - start for part, start in zip(ranges, starts, strict=False)]
        if not any(shifts):
            return None
        lengths = torch.tensor([len(part) for part in ranges])
        token_shifts = torch.tensor(shifts).repeat_interleave(lengths, output_size=starts[-1])
        return (torch.arange(starts[-1]) + token_shifts).to(self._device, non_blocking=True)

    @cached_property
    def _offsets(self) -> Offsets:
        all_lengths = (self._query_lengths, self._key_lengths)
        starts = [[0, *itertools.accumulate(lengths)] for lengths in all_lengths]
        queries, keys = torch.tensor(starts, dtype=torch.int32).to(self._device, non_blocking=True)
        return Offsets(queries, keys, max(self._query_lengths), max(self._key_lengths))


def _by_token(states: Tensor) -> Tensor:
    """Turn (1, heads, tokens, dim) into (tokens, heads, dim). Its gradient too is only a view."""
    return states.squeeze(0).transpose(0, 1)


def _compare_on_a_tree(
    device: torch.device, dtype: torch.dtype, shape: HeadShape, has_window: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Attend over a root with two branches and a lone span, some longer than a kernel's tile."""
    root = range(150)
    spans = [
        Span(150, [root]),
        Span(1, [root, range(150, 151)]),
        Span(140, [root, range(151, 291)]),
        Span(9, [range(291, 300)]),
    ]
    layout = VarlenLayout(spans, device)
    # With this scale, a few keys decide each output, so that a single wrong one shows.
    layer = AttentionSpec(0, 2 * shape.key_dim**-0.5, 20 if has_window else None, None)
    random = random_tensors(device, dtype)
    query_and_key = random(1, 300, shape.heads + shape.key_heads, shape.key_dim).transpose(1, 2)
    value = random(1, 300, shape.key_heads, shape.value_dim).transpose(1, 2)
    states = [*query_and_key.split([shape.heads, shape.key_heads], 1), value]
    fast = with_gradients(partial(layout.attend_at_once, layer), *states)
    plain = with_gradients(partial(layout.attend_by_span, layer), *map(Tensor.float, states))
    return fast, plain


KERNEL_CHECK = SelfCheck("Attention over a whole pack", _compare_on_a_tree)
