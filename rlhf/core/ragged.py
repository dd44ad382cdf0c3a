"""A batch without padding, of which each rank holds some rows.

In shapes, B counts the rows of all ranks, b those of this rank, and N their positions end to end.
A row's width is its number of positions. `rows` count from 0 on this rank, while `indices` are
places in the whole batch.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from rlhf.algorithms import Batch
from rlhf.algorithms.masked import select
from rlhf.distributed.world import World

T = TypeVar("T")


class Spans:
    """Where rows of the given widths lie when they are laid end to end."""

    def __init__(self, widths: Sequence[int]) -> None:
        self.widths = torch.tensor(widths, dtype=torch.long)
        self.total = sum(widths)
        self._starts = self.widths.cumsum(0) - self.widths

    def positions(self, rows: list[int]) -> Tensor:
        """Return the positions that the rows take up, row after row."""
        widths = self.widths[rows]
        shifts = self._starts[rows] - (widths.cumsum(0) - widths)
        return torch.arange(int(widths.sum())) + shifts.repeat_interleave(widths)

    def cells(self, rows: list[int], width: int) -> Tensor:
        """Return a mask (rows, width) that is False at the padding."""
        return torch.arange(width) < self.widths[rows, None]


@dataclass(frozen=True)
class RaggedRows:
    """Some rows of a batch, with the fields of a `Batch` by name. `padded` fills in any others.

    Attributes:
        indices: Each row's place in the whole batch.
        widths: Each row's number of positions.
        per_token: The fields with a number for each position, (N,).
        per_row: The other fields, (b, ...).
    """

    indices: list[int]
    widths: list[int]
    per_token: dict[str, Tensor]
    per_row: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def spans(self) -> Spans:
        return Spans(self.widths)

    @cached_property
    def row_at(self) -> dict[int, int]:
        """The row that has each of the `indices`."""
        return {index: row for row, index in enumerate(self.indices)}

    def take(self, rows: list[int]) -> "RaggedRows":
        """Return some of the rows."""
        positions = self.spans.positions(rows)
        return RaggedRows(
            [self.indices[row] for row in rows],
            [self.widths[row] for row in rows],
            {name: values[positions] for name, values in self.per_token.items()},
            {name: values[rows] for name, values in self.per_row.items()},
        )

    @classmethod
    def join(cls, parts: Sequence["RaggedRows"]) -> "RaggedRows":
        """Return the rows of all the parts, which must have the same fields."""
        first = parts[0]
        return cls(
            [index for part in parts for index in part.indices],
            [width for part in parts for width in part.widths],
            {name: torch.cat([part.per_token[name] for part in parts]) for name in first.per_token},
            {name: torch.cat([part.per_row[name] for part in parts]) for name in first.per_row},
        )

    def padded(self, rows: list[int], width: int) -> Batch:
        """Return some of the rows as advantages and losses read them, (rows, width)."""
        cells = self.spans.cells(rows, width)
        positions = self.spans.positions(rows)
        fields = {}
        # A user's `Loss.prepare` may have given a padded row of its own, which is cut to `width`.
        for name, values in self.per_row.items():
            fields[name] = values[rows, :width] if values.ndim == 2 else values[rows]
        for name, values in self.per_token.items():
            fields[name] = values.new_zeros(cells.shape).masked_scatter_(cells, values[positions])
        return Batch.of(**fields)


@dataclass(frozen=True)
class RaggedBatch:
    """This rank's rows of a batch, on the host, and the sums that span all ranks' rows.

    `batch["name"]` is a field of this rank's rows. Every rank must call a method that says so.

    Attributes:
        local: This rank's rows.
        size: The number of rows on all ranks, B.
        max_width: The width of the rollout's longest row.
        step: The step that it is for.
        columns: The data's columns for each group. Every rank has them all, so they never travel.
    """

    local: RaggedRows
    size: int
    max_width: int
    world: World
    step: int = 0
    columns: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        groups: list[int],
        widths: list[int],
        world: World,
        step: int = 0,
        columns: Mapping[int, Mapping[str, Any]] | None = None,
    ) -> "RaggedBatch":
        """Start a batch whose rows are in the order of their groups. Every rank must call this."""
        by_rank: list[dict[str, Any]] = world.gather(
            {"groups": groups, "max_width": max(widths, default=0)}
        )
        all_groups = [group for rank in by_rank for group in rank["groups"]]
        order = torch.tensor(all_groups).argsort(stable=True)
        all_indices = order.argsort().tolist()  # each row's place in that order
        first = sum(len(rank["groups"]) for rank in by_rank[: world.rank])
        indices = all_indices[first : first + len(groups)]
        per_row = {
            "groups": torch.tensor(groups, dtype=torch.long),
            "episode_shares": torch.zeros(len(groups)),
        }
        local = RaggedRows(indices, widths, per_token={}, per_row=per_row)
        max_width = max(rank["max_width"] for rank in by_rank)
        return cls(local, len(all_groups), max_width, world, step, columns or {})

    def __getitem__(self, name: str) -> Tensor:
        return (self.local.per_token | self.local.per_row)[name]

    def with_tokens(self, **fields: Tensor) -> "RaggedBatch":
        """Return the batch with more fields of (N,)."""
        return replace(self, local=replace(self.local, per_token=self.local.per_token | fields))

    def with_rows(self, **fields: Tensor) -> "RaggedBatch":
        """Return the batch with more fields of (b, ...)."""
        return replace(self, local=replace(self.local, per_row=self.local.per_row | fields))

    def rows_among(self, indices: list[int]) -> list[int]:
        """Return which of this rank's rows have one of these places in the whole batch."""
        row_at = self.local.row_at
        return [row_at[index] for index in indices if index in row_at]

    def take(self, indices: list[int]) -> "RaggedBatch":
        """Return a batch of the rows that have these places. Each stays on its rank."""
        local = self.local.take(self.rows_among(indices))
        new_index = {index: place for place, index in enumerate(indices)}
        local = replace(local, indices=[new_index[index] for index in local.indices])
        return replace(self, local=local, size=len(indices))

    def move(self, samples: list[T], destinations: dict[int, int]) -> tuple[list[T], "RaggedBatch"]:
        """Send rows, each with its sample, to the ranks that are given for them.

        Return the samples and the batch that this rank then holds. Every rank must call this.
        """
        if self.world.size == 1:
            return samples, self
        rows_by_rank: dict[int, list[int]] = {self.world.rank: []}
        for row in range(len(samples)):
            destination = destinations.get(row, self.world.rank)
            rows_by_rank.setdefault(destination, []).append(row)
        outgoing = {
            rank: ([samples[row] for row in rows], self.local.take(rows))
            for rank, rows in rows_by_rank.items()
        }
        sample_parts, row_parts = zip(*self.world.exchange(outgoing), strict=True)
        local = RaggedRows.join(row_parts)
        return list(itertools.chain(*sample_parts)), replace(self, local=local)

    def trained_rows(self) -> list[int]:
        """Return which of this rank's rows have a token to train on."""
        return self.row_sums(self["mask"]).nonzero()[:, 0].tolist()

    def padded(self, rows: list[int]) -> Batch:
        """Return some of this rank's rows, padded to the longest of them."""
        return self.labelled(self.local.padded(rows, max(self.local.widths[row] for row in rows)))

    def labelled(self, batch: Batch) -> Batch:
        """Return some padded rows with the step, and with the data's columns of their groups."""
        rows = [self.columns.get(group, {}) for group in batch.groups.tolist()]
        names = dict.fromkeys(name for row in self.columns.values() for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        return replace(batch, step=self.step, columns=columns)

    def map_rows(self, function: Callable[[Batch], Tensor]) -> Tensor:
        """Apply a function that treats each row of a padded batch alone, and return (N,)."""
        # Rows go together only if they are within a factor of two, which bounds the padding.
        rows_by_scale = defaultdict(list)
        for row, width in enumerate(self.local.widths):
            rows_by_scale[width.bit_length()].append(row)
        spans = self.local.spans
        result = torch.zeros(spans.total)
        for rows in rows_by_scale.values():
            grid = function(self.padded(rows))
            result[spans.positions(rows)] = grid[spans.cells(rows, grid.shape[1])]
        return result

    def row_sums(self, values: Tensor) -> Tensor:
        """Add up `values` (N,) over each of this rank's rows, and return (b,) in float64."""
        num_rows = len(self.local.widths)
        row_of_position = self.to_tokens(torch.arange(num_rows))
        sums = torch.zeros(num_rows, dtype=torch.float64)
        return sums.index_add_(0, row_of_position, values.double())

    def to_tokens(self, values: Tensor) -> Tensor:
        """Give each position its row's entry of `values` (b,), and return (N,)."""
        return values.repeat_interleave(self.local.spans.widths)

    def gather_rows(self, values: Tensor) -> Tensor:
        """Turn each rank's `values` (b, ...) into (B, ...) on all. Every rank must call this."""
        # Each entry is 0 on all ranks but one, so adding them up gathers them.
        whole = values.new_zeros(self.size, *values.shape[1:])
        whole[self.local.indices] = values
        return self.world.sum(whole)

    def keep_local(self, values: Tensor) -> Tensor:
        """Return this rank's entries (b, ...) of `values` (B, ...)."""
        return values[self.local.indices]

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean of `values` (N,) over all trained tokens. Every rank must call this."""
        total, count = self._total_and_count(values)
        return total / count.clamp(min=1)

    def variance(self, values: Tensor) -> Tensor:
        """Return the sample variance in the same way as `mean`. Every rank must call this."""
        total, count = self._total_and_count((values.double() - self.mean(values)).square())
        return total / (count - 1).clamp(min=1)

    def whiten(self, values: Tensor, keep_mean: bool = False) -> Tensor:
        """Do what `rlhf.algorithms.whiten` does, over all ranks. Every rank must call this."""
        mean = self.mean(values)
        whitened = (values.double() - mean) * torch.rsqrt(self.variance(values) + 1e-8)
        if keep_mean:
            whitened = whitened + mean
        return select(whitened, self["mask"]).to(values.dtype)

    def gather_padded(self) -> Batch:
        """Return the whole batch, (B, T), on all ranks. Every rank must call this.

        This and `gather_end_to_end` alone cost a rank memory for the others' tokens.
        """
        whole = self._gather(self.local)
        return self.labelled(whole.padded(list(range(self.size)), self.max_width))

    def gather_end_to_end(self, names: Sequence[str]) -> Batch:
        """Return some fields of all ranks' positions, as one row. Every rank must call this."""
        own = replace(self.local, per_token={name: self[name] for name in names}, per_row={})
        fields = {name: values[None] for name, values in self._gather(own).per_token.items()}
        return Batch.of(step=self.step, **fields)

    def keep_local_run(self, values: Tensor) -> Tensor:
        """Return this rank's positions (N,) of such a row. Every rank must call this."""
        widths = self.gather_rows(self.local.spans.widths).tolist()
        return values[Spans(widths).positions(self.local.indices)]

    def _gather(self, own: RaggedRows) -> RaggedRows:
        outgoing = dict.fromkeys(range(self.world.size), own)
        whole = RaggedRows.join(self.world.exchange(outgoing))
        return whole.take(sorted(range(self.size), key=whole.indices.__getitem__))

    def keep_local_tokens(self, grid: Tensor) -> Tensor:
        """Return this rank's positions (N,) of a grid (B, T)."""
        rows = list(range(len(self.local.widths)))
        return self.keep_local(grid)[self.local.spans.cells(rows, grid.shape[1])]

    def _total_and_count(self, values: Tensor) -> Tensor:
        mask = self["mask"]
        return self.world.sum(torch.stack([select(values.double(), mask).sum(), mask.sum()]))


def end_to_end(rows: Sequence[Sequence[float]], dtype: torch.dtype) -> Tensor:
    """Lay lists end to end in one tensor."""
    return torch.tensor(list(itertools.chain.from_iterable(rows)), dtype=dtype)
