"""The keys and values of the sequences in flight, in pages that they may share."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.kernels.cuda.attention import (
    FLASH_PAGE_SIZE,
    HAS_PAGED_FLASH,
    Offsets,
    fits_flash,
    flash_attention,
)
from rlhf.kernels.cuda.self_check import SelfCheck, random_tensors
from rlhf.models.layouts.attention import AttentionSpec, Layout, attention, causal_bias
from rlhf.models.layouts.varlen import HeadShape
from rlhf.utils.devices import is_planned

SCRATCH_PAGE = 0  # slots that only pad a batch read and write here


class CachedTokens(NamedTuple):
    """The tokens whose keys and values lie in some pages, in order."""

    tokens: list[int]
    pages: list[int]


def count_pages(num_tokens: int, page_size: int) -> int:
    """Return how many pages this many tokens touch."""
    return math.ceil(num_tokens / page_size)


def pages_needed(
    prompts: Sequence[list[int]], max_new_tokens: int, num_slots: int, page_size: int
) -> int:
    """Bound the pages that any `num_slots` responses to these prompts hold at one time.

    The responses to one prompt share the pages that it fills completely.
    """
    own_pages = [
        count_pages(len(prompt) % page_size + max_new_tokens, page_size) for prompt in prompts
    ]
    shared_pages = [len(prompt) // page_size for prompt in set(map(tuple, prompts))]
    # One more prompt may hold its pages for responses that still wait.
    most_shared = heapq.nlargest(num_slots + 1, shared_pages)
    return sum(heapq.nlargest(num_slots, own_pages)) + sum(most_shared)


class PagePool:
    """Hands out pages from 1 to `num_pages`, and counts each one's users.

    The pages of an ended turn can be kept for the conversation's next one. When no page is free,
    the turn that has been kept longest gives up its own.
    """

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.page_size = page_size
        self._free = list(range(num_pages, SCRATCH_PAGE, -1))
        self._users = [0] * (num_pages + 1)
        self._kept: list[CachedTokens] = []

    def can_give(self, num_pages: int) -> bool:
        """Whether so many pages are free, or would be once the kept turns had given up theirs."""
        missing = num_pages - len(self._free)
        if missing <= 0:
            return True
        uses = Counter(page for kept in self._kept for page in kept.pages)
        return missing <= sum(count == self._users[page] for page, count in uses.items())

    def grow(self, pages: list[int], num_tokens: int) -> None:
        """Append pages to the list until it has room for `num_tokens`."""
        while len(pages) * self.page_size < num_tokens:
            while not self._free:
                self.release(self._kept.pop(0).pages)
            pages.append(self._free.pop())
            self._users[pages[-1]] = 1

    def share(self, pages: list[int]) -> list[int]:
        """Return the pages in a list for one more user."""
        for page in pages:
            self._users[page] += 1
        return list(pages)

    def release(self, pages: list[int]) -> None:
        """End one use of each page."""
        for page in pages:
            self._users[page] -= 1
            if self._users[page] == 0:
                self._free.append(page)

    def keep(self, tokens: list[int], pages: list[int]) -> None:
        """Take over the pages of a turn, for a prompt that will begin with its `tokens`."""
        self._kept.append(CachedTokens(tokens, pages))

    def find_kept(self, prompt: list[int]) -> CachedTokens | None:
        """Return the longest kept turn that the prompt goes on from."""
        matches = [kept for kept in self._kept if _goes_on_from(prompt, kept.tokens)]
        return max(matches, key=lambda kept: len(kept.tokens), default=None)

    def take_kept(self, prompt: list[int]) -> CachedTokens:
        """Free the pages of that turn, and return it, or an empty one if there is none.

        The pages must be read before anything else is written to the cache.
        """
        kept = self.find_kept(prompt)
        if kept is None:
            return CachedTokens([], [])
        self._kept.remove(kept)
        self.release(kept.pages)
        return kept


def _goes_on_from(prompt: list[int], tokens: list[int]) -> bool:
    length = len(tokens)
    # The last token rules most candidates out, and spares their copies.
    return len(prompt) > length and prompt[length - 1] == tokens[-1] and prompt[:length] == tokens


class LayerStates(NamedTuple):
    """What one layer has made of some prompts."""

    layer: AttentionSpec
    shape: HeadShape
    keys: Tensor  # (tokens, key heads, dim)
    values: Tensor  # (tokens, key heads, dim)


class CacheSize(NamedTuple):
    """How much a cache holds."""

    num_slots: int  # of a decode step
    capacity: int  # the most tokens in a slot
    num_pages: int
    page_size: int


class Placement(NamedTuple):
    """Tokens of a prefill that go into pages, from the start of the first page on."""

    path: Sequence[int]
    pages: list[int]


class PagedCache:
    """The keys and values of the responses in flight. Every tensor keeps its address.

    Args:
        like: Gives each layer's heads, dtype and device.
        size: How much to hold.
        use_kernel: Whether flash attention may read the pages where they lie. Otherwise each step
            gathers them.

    Attributes:
        keys: For each layer, (pages, page size, key heads, dim).
        values: The same for the values.
        page_table: (slots, pages of a slot), each slot's pages in order.
        position_shifts: (slots,), how far the model's position is ahead of a token's index.
            It is 0 but for a model that places images on a grid.
        pool: Says which pages are in use.
        reads_in_place: For each layer, whether flash attention serves it.
    """

    def __init__(
        self, like: Sequence[LayerStates], size: CacheSize, use_kernel: bool = False
    ) -> None:
        self.size = size
        self.pool = PagePool(size.num_pages, size.page_size)
        self.keys = [self._allocate_keys(states.keys) for states in like]
        self.values = [self._allocate_values(states.values) for states in like]
        pages_per_slot = count_pages(size.capacity, size.page_size)
        self.page_table = self.keys[0].new_zeros(size.num_slots, pages_per_slot, dtype=torch.int32)
        self.position_shifts = self.page_table.new_zeros(size.num_slots, dtype=torch.long)
        self.reads_in_place = [use_kernel and _has_paged_kernel(states) for states in like]

    def fill(self, prefill: Sequence[LayerStates], placements: Sequence[Placement]) -> None:
        """Copy tokens of a prefill into pages."""
        sources = torch.tensor([index for path, _ in placements for index in path])
        targets = self._locate([(pages, len(path)) for path, pages in placements])
        sources, pages, columns = self._upload(torch.stack([sources, *targets]))
        for keys, values, states in zip(self.keys, self.values, prefill, strict=True):
            keys[pages, columns] = states.keys[sources].to(keys.dtype)
            values[pages, columns] = states.values[sources].to(values.dtype)

    def locate(self, turns: Sequence[CachedTokens]) -> Tensor:
        """Return the page and the column of each token of the turns, (2, tokens)."""
        located = self._locate([(turn.pages, len(turn.tokens)) for turn in turns])
        return self._upload(located)

    def set_slots(self, pages_by_slot: Sequence[list[int]]) -> None:
        """Give the first slots of the next steps their pages. The others get the scratch page."""
        table = torch.full(self.page_table.shape, SCRATCH_PAGE, dtype=torch.int32)
        width = max(map(len, pages_by_slot))
        rows = [pages + [SCRATCH_PAGE] * (width - len(pages)) for pages in pages_by_slot]
        table[: len(rows), :width] = torch.tensor(rows, dtype=torch.int32)
        self.page_table.copy_(table, non_blocking=True)

    def set_position_shifts(self, shifts: list[int]) -> None:
        """Give the first slots of the next steps their `position_shifts`, and the others 0."""
        padding = [0] * (self.size.num_slots - len(shifts))
        self.position_shifts.copy_(torch.tensor(shifts + padding), non_blocking=True)

    def layout(self, positions: Tensor, num_pages: int) -> Layout:
        """Return the layout of a new token in each of the first slots.

        The tokens are at `positions` (slots,), all of which lie in a slot's first `num_pages`.
        """
        return DecodeStep(self, positions, num_pages)

    def _locate(self, spans: Sequence[tuple[list[int], int]]) -> Tensor:
        """Return (2, tokens) on the host, for spans that are a list of pages and a length."""
        page_size = self.size.page_size
        located = []
        for pages, length in spans:
            positions = torch.arange(length)
            token_pages = torch.tensor(pages, dtype=torch.long)[positions // page_size]
            located.append(torch.stack([token_pages, positions % page_size]))
        return torch.cat(located, 1)

    def _upload(self, indices: Tensor) -> Tensor:
        return indices.to(self.page_table.device, non_blocking=True)

    def _allocate_values(self, like: Tensor) -> Tensor:
        # Even a masked NaN would spoil the attention, so the pages start as zeros.
        return like.new_zeros(self.size.num_pages + 1, self.size.page_size, *like.shape[1:])

    def _allocate_keys(self, like: Tensor) -> Tensor:
        return self._allocate_values(like)


class DecodeStep:
    """The layout of one new token in each slot. See `Layout.attend` for the shapes."""

    def __init__(self, cache: PagedCache, positions: Tensor, num_pages: int) -> None:
        self._cache = cache
        self._positions = positions
        self._table = cache.page_table[: len(positions), :num_pages]
        self._width = num_pages * cache.size.page_size
        self._pages = self._table.gather(1, positions[:, None] // cache.size.page_size)[:, 0].long()
        self._columns = positions % cache.size.page_size
        self._biases: dict[int | None, Tensor] = {}
        if any(cache.reads_in_place):
            self._lengths = (positions + 1).int()
            starts = torch.arange(len(positions) + 1, dtype=torch.int32, device=positions.device)
            self._offsets = Offsets(starts, starts * self._width, 1, self._width)

    def attend(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store the new keys and values, and attend over each slot's pages."""
        keys = self._cache.keys[layer.index]
        values = self._cache.values[layer.index]
        keys[self._pages, self._columns] = key[:, :, 0]
        values[self._pages, self._columns] = value[:, :, 0]
        return self._read(layer, query[:, :, 0], keys, values)[:, None]

    def _read(self, layer: AttentionSpec, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return the attention (slots, heads, dim) of queries of that shape."""
        if self._cache.reads_in_place[layer.index]:
            paging = {"block_table": self._table, "seqused_k": self._lengths}
            return flash_attention(
                query, keys, values, self._offsets, layer.scale, layer.window, **paging
            )
        slots, heads, dim = query.shape
        # The query heads that share a key head stand in for its queries, so no key is repeated.
        output = attention(
            layer,
            query.reshape(slots, keys.shape[2], -1, dim),
            keys[self._table].flatten(1, 2).transpose(1, 2),
            values[self._table].flatten(1, 2).transpose(1, 2),
            self._bias(layer.window, query.dtype)[:, None, None],
        )
        return output.reshape(slots, heads, -1)

    def _bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return the mask (slots, tokens of a slot), which the layers share."""
        if window not in self._biases:
            self._biases[window] = causal_bias(self._positions, self._width, window, dtype)
        return self._biases[window]


def _has_paged_kernel(states: LayerStates) -> bool:
    layer, shape, keys, values = states
    if layer.softcap or not fits_flash(keys, values):
        return False
    if is_planned(keys.device) and not HAS_PAGED_FLASH:
        return False  # as the check would find on a real device
    return KERNEL_CHECK.passes(keys.device, keys.dtype, shape, layer.window is not None)


def _compare_on_scattered_pages(
    device: torch.device, dtype: torch.dtype, shape: HeadShape, has_window: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Decode slots that end at the start, in the middle and at the end of pages out of order."""
    random = random_tensors(device, dtype)
    layer = AttentionSpec(0, 2 * shape.key_dim**-0.5, 20 if has_window else None, None)
    sizes = [shape.heads, shape.key_heads, shape.key_heads]
    query, key, value = random(4, sum(sizes), 1, shape.key_dim).split(sizes, 1)
    size = CacheSize(4, 3 * FLASH_PAGE_SIZE, 7, FLASH_PAGE_SIZE)
    cache = PagedCache([LayerStates(layer, shape, key[:, :, 0], value[:, :, 0])], size)
    pages = random(2, *cache.keys[0].shape)
    cache.keys[0].copy_(pages[0])
    cache.values[0].copy_(pages[1])
    cache.set_slots([[5, 2, 7], [5, 1], [3], [6, 4]])
    positions = torch.tensor([600, FLASH_PAGE_SIZE, 4, 2 * FLASH_PAGE_SIZE - 1]).to(device)
    plain = list(cache.layout(positions, 3).attend(layer, query, key, value))
    cache.reads_in_place = [True]
    fast = list(cache.layout(positions, 3).attend(layer, query, key, value))
    # With few rows the kernel splits each row's keys, which is other code.
    fast += cache.layout(positions[:2], 3).attend(layer, query[:2], key[:2], value[:2]).unbind()
    return fast, plain + plain[:2]


KERNEL_CHECK = SelfCheck("Attention over the paged cache", _compare_on_scattered_pages)
