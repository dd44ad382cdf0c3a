"""Keys and values for decoding: computed once for each prompt, then held in buffers that never grow."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.models.attention import Layer, Layout, visibility_bias, weigh_values
from rlhf.models.packing import Pack


class Prefill(Pack):
    """A pack of prompts that keeps each layer's keys and values, (heads, tokens, dim) each."""

    def __init__(self, prompts: Sequence[list[int]], device: torch.device) -> None:
        super().__init__(prompts, device)
        self.states: list[Tensor] = []

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.states += key[0], value[0]
        return super().attend(layer, query, key, value)


class DecodeCache:
    """One slot for each response in flight, (slots, heads, capacity, dim) for each layer's keys and values."""

    def __init__(self, like: Prefill, slots: int, capacity: int) -> None:
        # Zeros, since a masked NaN would still spoil the attention.
        self.buffers = [
            states.new_zeros(slots, states.shape[0], capacity, states.shape[2])
            for states in like.states
        ]

    def fill(self, slots: Tensor, prefill: Prefill, path: Tensor) -> None:
        """Copy the prompt that lies at `path` in `prefill` to each of `slots`."""
        for buffer, states in zip(self.buffers, prefill.states, strict=True):
            buffer[slots, :, : len(path)] = states[:, path]

    def move(self, source: int, target: int, length: int) -> None:
        for buffer in self.buffers:
            buffer[target, :, :length] = buffer[source, :, :length]

    def layout(self, positions: Tensor, width: int) -> Layout:
        return DecodeStep(self.buffers, positions, width)


class DecodeStep:
    """The layout of one new token in each of the first slots, at `positions`, all of which are below `width`."""

    def __init__(self, buffers: list[Tensor], positions: Tensor, width: int) -> None:
        self._buffers, self._positions, self._width = buffers, positions, width
        self._slots = torch.arange(len(positions), device=positions.device)
        self._biases: dict[int | None, Tensor] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, heads, _, dim = query.shape
        keys, values = self._buffers[2 * layer.index], self._buffers[2 * layer.index + 1]
        keys[self._slots, :, self._positions] = key[:, :, 0]
        values[self._slots, :, self._positions] = value[:, :, 0]
        if layer.window not in self._biases:
            bias = visibility_bias(self._positions, self._width, layer.window, query.dtype)
            self._biases[layer.window] = bias[:, None, None]
        # The query heads that share a key head stand in for its queries, so that no key is repeated.
        folded = query.reshape(rows, key.shape[1], -1, dim)
        seen_keys, seen_values = keys[:rows, :, : self._width], values[:rows, :, : self._width]
        return weigh_values(
            layer, folded, seen_keys, seen_values, self._biases[layer.window]
        ).reshape(rows, 1, heads, -1)
