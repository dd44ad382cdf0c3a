"""Sequences laid end to end without padding, with their common prefixes held once.

The sequences form a tree: a system prompt, then each prompt, then each of its responses. A segment
of the tree attends to its ancestors and to itself.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rlhf.data.episode import common_length
from rlhf.kernels.cpu.attention import bf16_attention, pays_in_bf16
from rlhf.models.layouts.attention import AttentionSpec, attention, causal_bias
from rlhf.models.layouts.inputs import ModelInput, to_device
from rlhf.models.layouts.long_attention import long_attention, mask_is_too_large
from rlhf.models.layouts.varlen import Span, VarlenLayout
from rlhf.utils.devices import is_gpu

# Each segment has a cost of its own, so a prefix is shared only if that saves this many tokens.
_MIN_SAVING = 8


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens that the same sequences share."""

    offset: int  # of its first token in the pack
    position: int  # of its first token in its sequences
    length: int
    ancestors: tuple[int, ...]  # the indices of the segments before it, from the root down

    @property
    def tokens(self) -> range:
        """Where its tokens lie in the pack."""
        return range(self.offset, self.offset + self.length)


class Pack:
    """A layout of several sequences in a single row.

    Attributes:
        tokens: (1, N) token ids.
        positions: (1, N), each token's position in its own sequences.
        segments: The tree's segments, in depth-first order.
        paths: `paths[i][t]` is where token t of sequence i lies in `tokens`.
    """

    def __init__(self, sequences: Sequence[list[int]], device: torch.device) -> None:
        self.segments: list[Segment] = []
        self.paths: list[list[int]] = [[] for _ in sequences]
        tokens: list[int] = []
        positions: list[int] = []
        for segment, rows in _prefix_tree(sequences):
            end = segment.position + segment.length
            self.segments.append(segment)
            tokens += sequences[rows[0]][segment.position : end]
            positions += range(segment.position, end)
            for row in rows:
                self.paths[row] += segment.tokens
        self.tokens = to_device([tokens], device)
        self.positions = to_device([positions], device)
        self._biases: dict[tuple[Segment, int | None], Tensor] = {}

    def as_input(self) -> ModelInput:
        """Return the input of a forward pass over this pack."""
        return ModelInput(self.tokens, self.positions, self)

    def attend(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Compute attention, on CUDA in a single call. See `Layout.attend` for the shapes."""
        if is_gpu(query.device) and self.varlen.has_kernel(layer, query, key, value):
            return self.varlen.attend_at_once(layer, query, key, value)
        lengths = [segment.length for segment in self.segments]
        queries, keys, values = (states.split(lengths, 2) for states in (query, key, value))
        attend = self._attend_segment
        if query.dtype == torch.bfloat16 and not is_gpu(query.device):
            attend = self._attend_in_cpu_bf16
        outputs = []
        for index, segment in enumerate(self.segments):
            visible = (*segment.ancestors, index)
            states = (queries[index], _joined(keys, visible), _joined(values, visible))
            outputs.append(attend(segment, layer, *states).transpose(1, 2))
        return torch.cat(outputs, 1)

    @cached_property
    def varlen(self) -> VarlenLayout:
        """The same layout, as spans of queries that each have their ancestors' keys."""
        spans = []
        for segment in self.segments:
            ancestors = [self.segments[index].tokens for index in segment.ancestors]
            spans.append(Span(segment.length, [*ancestors, segment.tokens]))
        return VarlenLayout(spans, self.tokens.device)

    def _attend_segment(self, segment: Segment, layer: AttentionSpec, *states: Tensor) -> Tensor:
        query, key, value = states
        if not (segment.ancestors or layer.window or layer.softcap):
            return attention(layer, query, key, value, None)
        if (segment.ancestors or layer.window) and mask_is_too_large(layer, query, key):
            return long_attention(layer, query, key, value)
        return attention(layer, query, key, value, self._bias(segment, layer, query.dtype))

    def _attend_in_cpu_bf16(
        self, segment: Segment, layer: AttentionSpec, *states: Tensor
    ) -> Tensor:
        query, key, value = states
        with torch.autocast("cpu", enabled=False):
            if pays_in_bf16(query, key) and not layer.softcap:
                bias = self._bias(segment, layer, torch.float32)
                return bf16_attention(query, key, value, bias, layer.scale)
            return self._attend_segment(segment, layer, *map(Tensor.float, states)).bfloat16()

    def _bias(self, segment: Segment, layer: AttentionSpec, dtype: torch.dtype) -> Tensor:
        """Return a segment's mask, which the layers share."""
        if (segment, layer.window) not in self._biases:
            positions = self.positions[0, segment.offset : segment.offset + segment.length]
            num_keys = segment.position + segment.length
            bias = causal_bias(positions, num_keys, layer.window, dtype)
            self._biases[segment, layer.window] = bias
        return self._biases[segment, layer.window]


def _joined(parts: Sequence[Tensor], indices: Sequence[int]) -> Tensor:
    if len(indices) == 1:
        return parts[indices[0]]
    return torch.cat([parts[index] for index in indices], 2)


def _prefix_tree(sequences: Sequence[list[int]]) -> list[tuple[Segment, list[int]]]:
    """Return the segments in depth-first order, each with the sequences that pass through it."""
    tree: list[tuple[Segment, list[int]]] = []
    offset = 0
    # Among sorted sequences, the first and the last have exactly the prefix that all share.
    all_rows = sorted(range(len(sequences)), key=sequences.__getitem__)
    pending: list[tuple[list[int], int, tuple[int, ...]]] = [(all_rows, 0, ())]
    while pending:
        rows, start, ancestors = pending.pop()
        end = common_length(sequences[rows[0]], sequences[rows[-1]])
        longer_rows = [row for row in rows if len(sequences[row]) > end]
        ends_a_sequence = len(longer_rows) < len(rows)
        saving = (len(rows) - 1) * (end - start)
        if end > start and (ends_a_sequence or saving >= _MIN_SAVING):
            tree.append((Segment(offset, start, end - start, ancestors), rows))
            offset += end - start
            ancestors = (*ancestors, len(tree) - 1)
            start = end
        branches = itertools.groupby(longer_rows, key=lambda row: sequences[row][end])
        pending += reversed([(list(branch), start, ancestors) for _, branch in branches])
    return tree


def split_by_tokens(
    sequences: Sequence[list[int]], rows: list[int], budget: int, key_cost: float = 0.0
) -> list[list[int]]:
    """Cut `rows` into parts whose packs hold at most `budget` tokens.

    A sequence that is longer than the budget gets a part of its own.
    """
    parts: list[list[int]] = []
    used = 0
    for row, cost in zip(rows, added_tokens(sequences, rows, key_cost), strict=True):
        if parts and used + cost <= budget:
            parts[-1].append(row)
            used += cost
        else:
            parts.append([row])
            used = len(sequences[row])
    return parts


def added_tokens(
    sequences: Sequence[list[int]], rows: list[int], key_cost: float = 0.0
) -> list[int]:
    """For each of `rows`, bound the tokens that it adds to a pack that holds the row before.

    Each token that it shares counts as `key_cost` of one, for the copy of its key and value.
    """
    costs = []
    previous: list[int] = []
    for row in rows:
        shared = common_length(previous, sequences[row])
        cost = len(sequences[row]) - shared
        if shared:
            cost += _MIN_SAVING  # a prefix that saves less than this is repeated
            cost += int(key_cost * shared)
        costs.append(cost)
        previous = sequences[row]
    return costs
