"""The decoding cache on a CPU, where one token's attention is fastest as two weighted sums of table rows.

`embedding_bag` does those at the speed of memory. Values are rows already. Keys are stored in transposed pages, so that
a query's entries weigh a page's rows into that page's scores.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.inference.cache import DecodeCache, Prefill
from rlhf.models.attention import Layer, visibility_bias

_PAGE = 64


def _pages(tokens: int) -> int:
    return -(-tokens // _PAGE)


class CpuCache(DecodeCache):
    def __init__(self, like: Prefill, slots: int, capacity: int) -> None:
        super().__init__(like, slots, _pages(capacity) * _PAGE)
        # (slots, heads, pages, dim, tokens of a page)
        self.keys = [
            buffer.view(*buffer.shape[:2], -1, buffer.shape[3], _PAGE)
            for buffer in self.buffers[::2]
        ]
        # For each slot, a number that slots with the same prompt share, and that prompt's length.
        self.prompts = torch.zeros(slots, 2, dtype=torch.long)

    def fill(self, slots: Tensor, prefill: Prefill, path: Tensor) -> None:
        pages = _pages(len(path))
        padded = F.pad(path, (0, pages * _PAGE - len(path))).view(pages, _PAGE)
        for index, keys in enumerate(self.keys):
            keys[slots, :, :pages] = prefill.states[2 * index][:, padded].mT
            self.buffers[2 * index + 1][slots, :, : len(path)] = prefill.states[2 * index + 1][
                :, path
            ]
        self.prompts[slots] = torch.tensor([int(self.prompts[:, 0].max()) + 1, len(path)])

    def move(self, source: int, target: int, length: int) -> None:
        super().move(source, target, _pages(length) * _PAGE)
        self.prompts[target] = self.prompts[source]

    def layout(self, positions: Tensor, width: int) -> "_CpuStep":
        return _CpuStep(self, positions, _pages(width))


class _CpuStep:
    def __init__(self, cache: CpuCache, positions: Tensor, pages: int) -> None:
        self._cache, self._positions, self._pages = cache, positions, pages
        self._slots, self._page, self._column = (
            torch.arange(len(positions)),
            positions // _PAGE,
            positions % _PAGE,
        )
        self._plans: dict[tuple[object, ...], tuple[Tensor, Tensor, Tensor]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, heads, _, dim = query.shape
        keys, values = self._cache.keys[layer.index], self._cache.buffers[2 * layer.index + 1]
        keys[self._slots, :, self._page, :, self._column] = key[:, :, 0]
        values[self._slots, :, self._positions] = value[:, :, 0]
        if (kind := (heads, keys.shape, layer.window)) not in self._plans:
            self._plans[kind] = self._plan(heads, keys, layer.window)
        key_rows, value_rows, bias = self._plans[kind]

        weights = (query.expand(-1, -1, self._pages, -1) * layer.scale).reshape(-1, dim)
        scores = F.embedding_bag(
            key_rows, keys.view(-1, _PAGE), mode="sum", per_sample_weights=weights
        )
        if layer.softcap:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        shares = scores.view(rows, heads, -1).add_(bias).softmax(-1).flatten(0, 1)
        output = F.embedding_bag(
            value_rows, values.flatten(0, 2), mode="sum", per_sample_weights=shares
        )
        return output.view(rows, 1, heads, -1)

    def _plan(self, heads: int, keys: Tensor, window: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """The table rows to sum, and the mask. To spare memory traffic, a prompt is read from the first slot that holds
        it, and what is masked anyway from a row that has just been read."""
        _, key_heads, all_pages, dim, _ = keys.shape
        prompts, lengths = self._cache.prompts[: len(self._slots), :, None].unbind(1)
        first_holders = (prompts == prompts.T).byte().argmax(1, keepdim=True)
        key_head = (torch.arange(heads) // (heads // key_heads))[:, None]

        def table_rows(count: int, last: Tensor, shared: Tensor, stride: int) -> Tensor:
            """(slots, heads, count)"""
            wanted = torch.arange(count).minimum(last[:, None])
            holders = torch.where(wanted < shared, first_holders, self._slots[:, None])
            return (holders * key_heads * stride + wanted)[:, None] + key_head * stride

        pages = table_rows(self._pages, self._page, lengths // _PAGE, all_pages)
        tokens = table_rows(self._pages * _PAGE, self._positions, lengths, all_pages * _PAGE)
        bias = visibility_bias(self._positions, self._pages * _PAGE, window, keys.dtype)
        return pages.view(-1, 1) * dim + torch.arange(dim), tokens.flatten(0, 1), bias[:, None]
