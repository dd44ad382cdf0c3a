"""The decoding cache on a CPU, where one token's attention is fastest as two weighted sums.

`embedding_bag` adds up weighted rows of a table at the speed of memory. Values are such rows
already. Keys are stored in transposed pages, so that a query's entries weigh a page's rows into
the scores of that page's tokens.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.inference.cache import DecodeCache, Prefill
from rlhf.models.attention import AttentionSpec, Layout, causal_bias

_PAGE = 64


def _num_pages(tokens: int) -> int:
    return math.ceil(tokens / _PAGE)


class CpuCache(DecodeCache):
    """A float32 cache with paged keys.

    Attributes:
        key_pages: For each layer, the memory of `keys` as (slots, heads, pages, dim, page size).
        prompt_ids: (slots,), a number that the slots which hold the same prompt share.
        prompt_lengths: (slots,).
    """

    def __init__(self, like: Prefill, num_slots: int, capacity: int) -> None:
        super().__init__(like, num_slots, _num_pages(capacity) * _PAGE)
        self.key_pages = [
            keys.view(num_slots, keys.shape[1], -1, keys.shape[3], _PAGE) for keys in self.keys
        ]
        self.prompt_ids = torch.zeros(num_slots, dtype=torch.long)
        self.prompt_lengths = torch.zeros(num_slots, dtype=torch.long)

    def fill(self, slots: Tensor, prefill: Prefill, path: Tensor) -> None:
        pages = _num_pages(len(path))
        paged_path = F.pad(path, (0, pages * _PAGE - len(path))).view(pages, _PAGE)
        for key_pages, keys in zip(self.key_pages, prefill.keys, strict=True):
            key_pages[slots, :, :pages] = keys[:, paged_path].mT
        for buffer, values in zip(self.values, prefill.values, strict=True):
            buffer[slots, :, : len(path)] = values[:, path]
        self.prompt_ids[slots] = self.prompt_ids.max() + 1
        self.prompt_lengths[slots] = len(path)

    def move(self, source: int, target: int, length: int) -> None:
        super().move(source, target, _num_pages(length) * _PAGE)
        self.prompt_ids[target] = self.prompt_ids[source]
        self.prompt_lengths[target] = self.prompt_lengths[source]

    def layout(self, positions: Tensor, width: int) -> Layout:
        return _CpuDecodeStep(self, positions, _num_pages(width))


class _Lookup(NamedTuple):
    """The table rows that a step adds up, and its mask. Layers of the same shape share one."""

    key_rows: Tensor  # (slots * heads * pages, dim)
    value_rows: Tensor  # (slots * heads, tokens)
    bias: Tensor  # (slots, 1, tokens)


class _CpuDecodeStep:
    def __init__(self, cache: CpuCache, positions: Tensor, num_pages: int) -> None:
        self._cache = cache
        self._positions = positions
        self._num_pages = num_pages
        self._slots = torch.arange(len(positions))
        self._pages = positions // _PAGE
        self._columns = positions % _PAGE
        self._lookups: dict[tuple[object, ...], _Lookup] = {}

    def attend(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, heads, _, dim = query.shape
        keys = self._cache.key_pages[layer.index]
        values = self._cache.values[layer.index]
        keys[self._slots, :, self._pages, :, self._columns] = key[:, :, 0]
        values[self._slots, :, self._positions] = value[:, :, 0]
        layer_shape = (heads, keys.shape, layer.window)
        if layer_shape not in self._lookups:
            self._lookups[layer_shape] = self._make_lookup(heads, keys, layer.window)
        lookup = self._lookups[layer_shape]

        query_per_page = (query.expand(-1, -1, self._num_pages, -1) * layer.scale).reshape(-1, dim)
        scores = _weighted_sums(keys.view(-1, _PAGE), lookup.key_rows, query_per_page)
        if layer.softcap:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        weights = scores.view(rows, heads, -1).add_(lookup.bias).softmax(-1)
        output = _weighted_sums(values.flatten(0, 2), lookup.value_rows, weights.flatten(0, 1))
        return output.view(rows, 1, heads, -1)

    def _make_lookup(self, heads: int, keys: Tensor, window: int | None) -> _Lookup:
        _, key_heads, pages_per_slot, dim, _ = keys.shape
        prompt_ids = self._cache.prompt_ids[: len(self._slots), None]
        prompt_lengths = self._cache.prompt_lengths[: len(self._slots), None]
        first_slots = (prompt_ids == prompt_ids.T).byte().argmax(1, keepdim=True)
        key_head_of_head = (torch.arange(heads) // (heads // key_heads))[:, None]

        def table_rows(count: int, newest: Tensor, num_shared: Tensor, per_head: int) -> Tensor:
            """Return (slots, heads, count) indices into a table with `per_head` items a head."""
            # Two things spare memory traffic. An item that is masked anyway is read from the
            # newest one, and a prompt is read from the first slot that holds it.
            items = torch.arange(count).minimum(newest[:, None])
            slots = torch.where(items < num_shared, first_slots, self._slots[:, None])
            return (slots * key_heads * per_head + items)[:, None] + key_head_of_head * per_head

        width = self._num_pages * _PAGE
        pages = table_rows(self._num_pages, self._pages, prompt_lengths // _PAGE, pages_per_slot)
        tokens = table_rows(width, self._positions, prompt_lengths, pages_per_slot * _PAGE)
        return _Lookup(
            key_rows=pages.view(-1, 1) * dim + torch.arange(dim),
            value_rows=tokens.flatten(0, 1),
            bias=causal_bias(self._positions, width, window, keys.dtype)[:, None],
        )


def _weighted_sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Return (N, columns), the sums of the table's `rows` (N, M) times `weights` (N, M)."""
    return F.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)
