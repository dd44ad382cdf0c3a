"""The decoding cache on a CPU, where one token's attention is fastest as two weighted sums.

`embedding_bag` adds up weighted rows of a table at the speed of memory. Values are such rows
already. Keys are stored in transposed pages, so that a query's entries weigh a page's rows into
the scores of that page's tokens.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.inference.cache import DecodeStep, PagedCache
from rlhf.models.layouts.attention import AttentionSpec, Layout


class CpuCache(PagedCache):
    """A cache whose tensors have the usual shapes, but another order in memory.

    Keys lie as (pages, heads, dim, page size), and values as (pages, heads, page size, dim). Keys
    are float32 for a model in bf16 too, since scores that are rounded to bf16 would be too coarse.
    """

    def layout(self, positions: Tensor, num_pages: int) -> Layout:
        return _CpuDecodeStep(self, positions, num_pages)

    def _allocate_keys(self, like: Tensor) -> Tensor:
        _, heads, dim = like.shape
        pages = torch.zeros(self.size.num_pages + 1, heads, dim, self.size.page_size)
        return pages.permute(0, 3, 1, 2)

    def _allocate_values(self, like: Tensor) -> Tensor:
        _, heads, dim = like.shape
        pages = like.new_zeros(self.size.num_pages + 1, heads, self.size.page_size, dim)
        return pages.transpose(1, 2)


class _Lookup(NamedTuple):
    """The table rows that a step adds up. Layers of the same shape share them."""

    key_rows: Tensor  # (slots * heads * pages, dim)
    value_rows: Tensor  # (slots * heads, tokens)


class _CpuDecodeStep(DecodeStep):
    def __init__(self, cache: CpuCache, positions: Tensor, num_pages: int) -> None:
        super().__init__(cache, positions, num_pages)
        self._lookups: dict[tuple[int, ...], _Lookup] = {}

    def attend(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return super().attend(layer, query.float(), key.float(), value)

    def _read(self, layer: AttentionSpec, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        slots, heads, dim = query.shape
        layer_shape = (heads, *keys.shape)
        if layer_shape not in self._lookups:
            self._lookups[layer_shape] = self._make_lookup(heads, keys)
        lookup = self._lookups[layer_shape]

        query_per_page = query[:, :, None].expand(-1, -1, self._table.shape[1], -1) * layer.scale
        key_table = keys.permute(0, 2, 3, 1).flatten(0, 2)
        scores = _weighted_sums(key_table, lookup.key_rows, query_per_page.reshape(-1, dim))
        if layer.softcap:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        bias = self._bias(layer.window, keys.dtype)[:, None]
        weights = scores.view(slots, heads, -1).add_(bias).softmax(-1)
        value_table = values.transpose(1, 2).flatten(0, 2)
        weights = weights.flatten(0, 1).to(values.dtype)
        output = _weighted_sums(value_table, lookup.value_rows, weights)
        return output.view(slots, heads, -1)

    def _make_lookup(self, heads: int, keys: Tensor) -> _Lookup:
        _, page_size, key_heads, dim = keys.shape
        key_head_of_head = (torch.arange(heads) // (heads // key_heads))[:, None]
        # A token that is masked anyway is read from the newest one, which spares memory traffic.
        tokens = torch.arange(self._width).minimum(self._positions[:, None])
        first_blocks = self._table.gather(1, tokens // page_size).long() * key_heads
        key_blocks = first_blocks[:, None, ::page_size] + key_head_of_head
        first_rows = first_blocks * page_size + tokens % page_size
        return _Lookup(
            key_rows=key_blocks.reshape(-1, 1) * dim + torch.arange(dim),
            value_rows=(first_rows[:, None] + key_head_of_head * page_size).flatten(0, 1),
        )


def _weighted_sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Return (N, columns), the sums of the table's `rows` (N, M) times `weights` (N, M)."""
    return F.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)
