"""Keys and values for decoding: computed once for each prompt, then held in fixed buffers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.models.attention import AttentionSpec, Layout, attention, causal_bias
from rlhf.models.packing import Pack


class Prefill(Pack):
    """A pack of prompts that keeps each layer's keys and values, (heads, tokens, dim) each."""

    def __init__(self, prompts: Sequence[list[int]], device: torch.device) -> None:
        super().__init__(prompts, device)
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def attend(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend as any pack does, and keep the keys and values."""
        self.keys.append(key[0])
        self.values.append(value[0])
        return super().attend(layer, query, key, value)


class DecodeCache:
    """A slot for each response in flight.

    Attributes:
        keys: For each layer, (slots, heads, capacity, dim).
        values: The same for the values.
    """

    def __init__(self, like: Prefill, num_slots: int, capacity: int) -> None:
        """Allocate room for `capacity` tokens a slot, with the heads and dtype of a prefill."""
        self.num_slots = num_slots
        self.capacity = capacity
        self.keys = [self._allocate(states) for states in like.keys]
        self.values = [self._allocate(states) for states in like.values]

    def fill(self, slots: Tensor, prefill: Prefill, path: Tensor) -> None:
        """Copy the prompt that lies at `path` in `prefill` to each of `slots`."""
        pairs = zip(self.keys + self.values, prefill.keys + prefill.values, strict=True)
        for buffer, states in pairs:
            buffer[slots, :, : len(path)] = states[:, path]

    def move(self, source: int, target: int, length: int) -> None:
        """Copy the first `length` tokens of one slot to another."""
        for buffer in self.keys + self.values:
            buffer[target, :, :length] = buffer[source, :, :length]

    def layout(self, positions: Tensor, width: int) -> Layout:
        """Return the layout of a new token in each of the first slots.

        The tokens are at `positions` (rows,), all of which are below `width`.
        """
        return _DecodeStep(self, positions, width)

    def _allocate(self, states: Tensor) -> Tensor:
        heads, _, dim = states.shape
        # Even a masked NaN would spoil the attention, so the buffer starts as zeros.
        return states.new_zeros(self.num_slots, heads, self.capacity, dim)


class _DecodeStep:
    def __init__(self, cache: DecodeCache, positions: Tensor, width: int) -> None:
        self._cache = cache
        self._positions = positions
        self._width = width
        self._slots = torch.arange(len(positions), device=positions.device)
        self._biases: dict[int | None, Tensor] = {}

    def attend(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, heads, _, dim = query.shape
        keys = self._cache.keys[layer.index]
        values = self._cache.values[layer.index]
        keys[self._slots, :, self._positions] = key[:, :, 0]
        values[self._slots, :, self._positions] = value[:, :, 0]
        if layer.window not in self._biases:
            bias = causal_bias(self._positions, self._width, layer.window, query.dtype)
            self._biases[layer.window] = bias[:, None, None]
        # The query heads that share a key head stand in for its queries, so no key is repeated.
        grouped_query = query.reshape(rows, key.shape[1], -1, dim)
        output = attention(
            layer,
            grouped_query,
            keys[:rows, :, : self._width],
            values[:rows, :, : self._width],
            self._biases[layer.window],
        )
        return output.reshape(rows, 1, heads, -1)
