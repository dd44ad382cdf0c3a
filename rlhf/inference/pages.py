"""Which pages of the cache hold which tokens. This is bookkeeping on the host, with no tensors."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

SCRATCH_PAGE = 0  # rows that only pad a batch read and write here


class CachedTokens(NamedTuple):
    """The tokens whose keys and values lie in some pages, in order."""

    tokens: list[int]
    pages: list[int]


def count_pages(num_tokens: int, page_size: int) -> int:
    """Return how many pages this many tokens touch."""
    return math.ceil(num_tokens / page_size)


def pages_needed(
    prompts: Sequence[list[int]], max_new_tokens: int, num_rows: int, page_size: int
) -> int:
    """Bound the pages that any `num_rows` responses to these prompts hold at one time.

    The responses to one prompt share the pages that it fills completely.
    """
    own_pages = [
        count_pages(len(prompt) % page_size + max_new_tokens, page_size) for prompt in prompts
    ]
    shared_pages = [len(prompt) // page_size for prompt in set(map(tuple, prompts))]
    # One more prompt may hold its pages for responses that still wait.
    most_shared = heapq.nlargest(num_rows + 1, shared_pages)
    return sum(heapq.nlargest(num_rows, own_pages)) + sum(most_shared)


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
