"""Sequences laid end to end without padding, with what they have in common at their start held once.

The sequences form a tree: a system prompt, then each prompt, then each of its responses. A segment of the tree
attends to its ancestors and to itself.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.data.episode import common_length
from rlhf.models.attention import Layer, visibility_bias, weigh_values

# A shared run gets a segment of its own only if that saves this many tokens: each segment costs an attention call.
_MIN_SAVING = 8


@dataclass(frozen=True)
class Segment:
    offset: int  # in the pack
    position: int  # in its sequences
    length: int
    ancestors: tuple[int, ...]


class Pack:
    """`paths[i][t]` is where token t of sequence i lies in `tokens` (1, N)."""

    def __init__(self, sequences: Sequence[list[int]], device: torch.device) -> None:
        self.segments: list[Segment] = []
        self.paths: list[list[int]] = [[] for _ in sequences]
        tokens: list[int] = []
        positions: list[int] = []
        pending = [(sorted(range(len(sequences)), key=sequences.__getitem__), 0, tuple[int, ...]())]
        while pending:
            rows, start, ancestors = pending.pop()
            end = common_length(sequences[rows[0]], sequences[rows[-1]])
            going_on = [row for row in rows if len(sequences[row]) > end]
            if end > start and (
                len(going_on) < len(rows) or (len(rows) - 1) * (end - start) >= _MIN_SAVING
            ):
                self.segments.append(Segment(len(tokens), start, end - start, ancestors))
                for row in rows:
                    self.paths[row] += range(len(tokens), len(tokens) + end - start)
                tokens += sequences[rows[0]][start:end]
                positions += range(start, end)
                start, ancestors = end, (*ancestors, len(self.segments) - 1)
            branches = itertools.groupby(going_on, key=lambda row: sequences[row][end])
            pending += reversed([(list(branch), start, ancestors) for _, branch in branches])
        self.tokens = to_device([tokens], device)
        self.positions = to_device([positions], device)
        self._biases: dict[tuple[int, int | None], Tensor] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        lengths = [segment.length for segment in self.segments]
        queries, keys, values = (states.split(lengths, 2) for states in (query, key, value))
        outputs = []
        for index, segment in enumerate(self.segments):
            seen_keys, seen_values = (
                torch.cat([parts[i] for i in (*segment.ancestors, index)], 2)
                if segment.ancestors
                else parts[index]
                for parts in (keys, values)
            )
            bias = self._bias(index, layer, query.dtype)
            outputs.append(
                weigh_values(layer, queries[index], seen_keys, seen_values, bias).transpose(1, 2)
            )
        return torch.cat(outputs, 1)

    def _bias(self, index: int, layer: Layer, dtype: torch.dtype) -> Tensor | None:
        segment = self.segments[index]
        if not (segment.ancestors or layer.window or layer.softcap):
            return None
        if (index, layer.window) not in self._biases:
            positions = self.positions[0, segment.offset : segment.offset + segment.length]
            bias = visibility_bias(
                positions, segment.position + segment.length, layer.window, dtype
            )
            self._biases[index, layer.window] = bias
        return self._biases[index, layer.window]


def to_device(integers: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """A copy that does not wait for the device's queue."""
    return torch.tensor(integers, dtype=torch.long).to(device, non_blocking=device.type != "cpu")


def split_by_tokens(
    sequences: Sequence[list[int]], rows: list[int], budget: int
) -> list[list[int]]:
    """Cut `rows` into runs whose packs hold at most `budget` tokens. A longer sequence is a run of its own."""
    runs: list[list[int]] = []
    used = budget
    for row, cost in zip(rows, added_tokens(sequences, rows), strict=True):
        if used + cost > budget:
            runs.append([])
            used, cost = 0, len(sequences[row])
        runs[-1].append(row)
        used += cost
    return runs


def added_tokens(sequences: Sequence[list[int]], rows: list[int]) -> list[int]:
    """For each of `rows`, a bound on the tokens that it adds to a pack that holds the row before."""
    ordered = [sequences[row] for row in rows]
    shared = (
        common_length(before, sequence)
        for before, sequence in zip([[], *ordered], ordered, strict=False)
    )
    return [
        len(sequence) - n + (_MIN_SAVING if n else 0)
        for sequence, n in zip(ordered, shared, strict=True)
    ]
