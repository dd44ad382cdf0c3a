"""Rows that are encoded when they are asked for, from one source or a weighted mixture."""

import bisect
import hashlib
import itertools
import json
import logging
import time
from array import array
from collections.abc import Callable, Collection
from typing import Any, Generic, Protocol, TypeVar

from rlhf.config.schema import DataConfig
from rlhf.data.order import MixtureOrder, index_at
from rlhf.data.schemas import Fields
from rlhf.data.splits import Source
from rlhf.errors import UserError

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256


class Encoded(Protocol):
    @property
    def size(self) -> int:
        """The tokens that a model must have room for."""

    @property
    def columns(self) -> dict[str, Any]: ...

    @property
    def identity(self) -> list[Any]:
        """All that training sees of it, the prompt's tokens first."""


T = TypeVar("T", bound=Encoded)


class EncodedSet(Generic[T]):
    """The rows of at most `max_tokens` tokens. All are checked once, and only their numbers are kept in memory."""

    def __init__(
        self,
        sources: list[Source],
        encode: Callable[[list[Fields], DataConfig], list[T]],
        name: str,
        max_tokens: int | None,
        advice: str,
        held_out: Collection[int] | None = None,
    ) -> None:
        """A training set is given the `prompt_hashes` of the evaluation sets as `held_out`."""
        self._sources, self._encode, self._name = sources, encode, name
        self._held_out, self._leaked = held_out, set[int]()
        self._digest = hashlib.sha256()
        self.columns: set[str] = set()
        self.prompt_hashes: set[int] = set()
        self._kept = [self._scan(source, max_tokens, advice) for source in sources]
        self._starts = [0, *itertools.accumulate(map(len, self._kept))]
        self._mixture = MixtureOrder([source.weight for source in sources])
        if len(sources) > 1:
            self._digest.update(str(self._mixture.counts).encode())
        self.fingerprint = self._digest.hexdigest()[:16]
        if self._leaked:
            logger.warning(
                "%d evaluation prompts also occur in the training data.", len(self._leaked)
            )

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> T:
        part = bisect.bisect(self._starts, index) - 1
        source = self._sources[part]
        row = source.table[self._kept[part][index - self._starts[part]]]
        return self._encode([Fields(row, source.data)], source.data)[0]

    def index_at(self, position: int, seed: int) -> int:
        """The row that training meets at `position`. Each source goes through shuffled epochs of its own."""
        part, own_position = self._mixture.locate(position)
        return self._starts[part] + index_at(own_position, len(self._kept[part]), seed)

    def first(self, limit: int | None) -> list[int]:
        """At most `limit` indices, taken from the sources in turn."""
        turns = itertools.zip_longest(*itertools.starmap(range, itertools.pairwise(self._starts)))
        return list(
            itertools.islice(
                (index for turn in turns for index in turn if index is not None), limit
            )
        )

    def _scan(self, source: Source, max_tokens: int | None, advice: str) -> "array[int]":
        kept, seen, rows, told = array("q"), 0, source.rows(), time.monotonic()
        while part := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            items = self._encode([Fields(row, source.data) for _, row in part], source.data)
            for (number, _), item in zip(part, items, strict=True):
                if max_tokens is None or item.size <= max_tokens:
                    kept.append(number)
                    self._note(item)
            seen += len(part)
            if time.monotonic() - told > 20:
                told = time.monotonic()
                logger.info(
                    "Checked %d of %d rows of %s", seen, len(source.table), source.data.path
                )
        if not kept:
            cause = (
                f"all are longer than {max_tokens} tokens. {advice}" if seen else "it has no rows."
            )
            raise UserError(f"The {self._name} of {source.data.path} cannot be used: {cause}")
        if len(kept) < seen:
            logger.warning(
                "Dropped %d of %d %s: they are longer than %d tokens.",
                seen - len(kept),
                seen,
                self._name,
                max_tokens,
            )
        return kept

    def _note(self, item: T) -> None:
        self.columns.update(item.columns)
        self._digest.update(json.dumps(item.identity, sort_keys=True, default=str).encode())
        prompt = hash(tuple(item.identity[0]))
        if self._held_out is None:
            self.prompt_hashes.add(prompt)
        elif prompt in self._held_out:
            self._leaked.add(prompt)
