"""Encoded rows, which are read when they are asked for, from one source or a weighted mixture."""

import bisect
import functools
import hashlib
import itertools
import json
import logging
import time
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar

import torch

from rlhf.config.schema import DataConfig
from rlhf.data.image_files import is_image
from rlhf.data.schemas import Fields
from rlhf.data.splits import STREAM, STREAM_FINGERPRINT_ROWS, Source
from rlhf.data.token_cache import Scan, TokenCache
from rlhf.errors import UserError
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256
_SECONDS_BETWEEN_REPORTS = 20

_TURNS_PER_ROUND = 1000


class ShuffledOrder:
    """The rows of one source as an endless line of epochs, each shuffled anew."""

    def __init__(self, size: int) -> None:
        self._size = size
        # A step may span two epochs, and its positions may be asked for more than once.
        self._permutation = functools.lru_cache(maxsize=2)(functools.partial(_shuffle, size))

    def index_at(self, position: int, seed: int) -> int:
        """Return the index of the row at `position`."""
        epoch, offset = divmod(position, self._size)
        return int(self._permutation(seed, epoch)[offset])


class StoredOrder:
    """The rows of one source as an endless line of epochs, each in the order of the data."""

    def __init__(self, size: int) -> None:
        self._size = size

    def index_at(self, position: int, seed: int) -> int:
        """Return the index of the row at `position`, whatever the seed."""
        return position % self._size


def _shuffle(size: int, seed: int, epoch: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(derive_seed(seed, "prompts", epoch))
    return torch.randperm(size, generator=generator)


class MixtureOrder:
    """Sources that take turns in proportion to their weights, rounded to a thousandth."""

    def __init__(self, weights: list[float]) -> None:
        total = sum(weights)
        self.counts = [max(round(_TURNS_PER_ROUND * weight / total), 1) for weight in weights]
        # Spread each source's turns evenly over a round of length 1, and take all in order of time.
        schedule = [
            ((turn + 0.5) / count, source, turn)
            for source, count in enumerate(self.counts)
            for turn in range(count)
        ]
        self._turns = [(source, turn) for _, source, turn in sorted(schedule)]

    def locate(self, position: int) -> tuple[int, int]:
        """Return the source whose turn `position` is, and how many turns it has had before."""
        rounds, offset = divmod(position, len(self._turns))
        source, turn = self._turns[offset]
        return source, rounds * self.counts[source] + turn


class Encoded(Protocol):
    """A row as training uses it: a prompt, a demonstration or a pair."""

    @property
    def size(self) -> int:
        """The number of tokens that a model must have room for."""

    @property
    def columns(self) -> dict[str, Any]:
        """The row's values, as a reward gets them."""

    @property
    def identity(self) -> list[Any]:
        """All that training sees of the row."""


T = TypeVar("T", bound=Encoded)


class EncodedSet(Generic[T]):
    """The usable rows of some sources. All are checked once, and only their indices are kept.

    Args:
        sources: The tables to read, with their weights.
        encode: Turns rows into what training uses.
        name: What messages call the rows, such as "training prompts".
        max_tokens: Longer rows are dropped and counted.
        advice: What to tell the user if every row is too long.
        cache: Keeps the encoded rows on disk. Without it, a row is encoded whenever it is read.
    """

    def __init__(
        self,
        sources: list[Source],
        encode: Callable[[list[Fields], DataConfig], list[T]],
        name: str,
        max_tokens: int | None,
        advice: str,
        cache: TokenCache | None = None,
    ) -> None:
        self._sources = sources
        self._encode = encode
        self._mixture = MixtureOrder([source.weight for source in sources])

        def scan_rows(keep: Callable[[T], None]) -> Scan:
            scanner = _Scanner(encode, name, max_tokens, advice, keep)
            return scanner.scan(sources, self._mixture)

        self._stored = cache.open(sources, [name, max_tokens], scan_rows) if cache else None
        scan = self._stored.scan if self._stored else scan_rows(keep=lambda item: None)
        self._kept = [array("q", kept) for kept in scan.kept]
        self._starts = [0, *itertools.accumulate(map(len, self._kept))]
        self._orders = [
            ShuffledOrder(len(kept)) if source.data.shuffle else StoredOrder(len(kept))
            for source, kept in zip(sources, self._kept, strict=True)
        ]
        self.fingerprint = scan.fingerprint
        self.columns = set(scan.columns)
        self._max_tokens = max_tokens
        self._has_warnings = bool(scan.warnings)
        for warning in scan.warnings:
            logger.warning("%s", warning)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> T:
        source_index, row_index = self._locate(index)
        source = self._sources[source_index]
        row = Fields(source.table[row_index], source.data)
        stored = self._stored.read(index, row) if self._stored else None
        return stored or self._encode([row], source.data)[0]

    def index_at(self, position: int, seed: int) -> int:
        """Return the index that training meets at `position`. Each source has its own epochs."""
        source_index, source_position = self._mixture.locate(position)
        offset = self._orders[source_index].index_at(source_position, seed)
        return self._starts[source_index] + offset

    def first(self, limit: int | None) -> list[int]:
        """Return at most `limit` indices, taken from the sources in turn."""
        ranges = [range(start, end) for start, end in itertools.pairwise(self._starts)]
        interleaved = itertools.chain.from_iterable(itertools.zip_longest(*ranges))
        indices = (index for index in interleaved if index is not None)
        return list(itertools.islice(indices, limit))

    def refuse_overlong(self, key: str) -> None:
        """Stop at a strict source's first row that was too long. `key` asks for such drops."""
        if not self._has_warnings:  # Then none was dropped, and no row need be read.
            return
        for source, kept in zip(self._sources, map(set, self._kept), strict=True):
            for index, row in source.rows() if source.data.strict else ():
                if index not in kept:
                    raise UserError(
                        f"{row.where}: it is longer than the {self._max_tokens} tokens that the "
                        f"model has room for. Shorten it, or drop such rows with {key}="
                        f"{self._max_tokens} or data.strict=false."
                    )

    def where(self, index: int) -> str:
        """Return a row's file and line."""
        source_index, row_index = self._locate(index)
        return self._sources[source_index].table[row_index].where

    def prompt_key(self, index: int) -> bytes:
        """Return a digest that the rows of one prompt share."""
        source_index, row_index = self._locate(index)
        return self._prompt_keys[source_index][row_index]

    @cached_property
    def dropped(self) -> list[bytes]:
        """The `prompt_key` of each row that is left out, as too long or as trained on."""
        dropped = []
        for keys, kept in zip(self._prompt_keys, map(set, self._kept), strict=True):
            dropped += [key for index, key in keys.items() if index not in kept]
        return dropped

    @cached_property
    def _prompt_keys(self) -> list[dict[int, bytes]]:
        return [replace(source, trained=()).prompt_keys() for source in self._sources]

    def _locate(self, index: int) -> tuple[int, int]:
        """Return the number of a row's source, and the row's index in that source's table."""
        source_index = bisect.bisect(self._starts, index) - 1
        return source_index, self._kept[source_index][index - self._starts[source_index]]


class _Scanner(Generic[T]):
    """Encodes and checks every row of a set, and hands those that fit to `keep`."""

    def __init__(
        self,
        encode: Callable[[list[Fields], DataConfig], list[T]],
        name: str,
        max_tokens: int | None,
        advice: str,
        keep: Callable[[T], None],
    ) -> None:
        self._encode = encode
        self._name = name
        self._max_tokens = max_tokens
        self._advice = advice
        self._keep = keep
        self._digest = hashlib.sha256()
        self._columns: set[str] = set()
        self._warnings: list[str] = []

    def scan(self, sources: list[Source], mixture: MixtureOrder) -> Scan:
        kept = [self._scan_source(source).tobytes() for source in sources]
        if len(sources) > 1:
            self._digest.update(str(mixture.counts).encode())
        fingerprint = self._digest.hexdigest()[:16]
        return Scan(kept, fingerprint, list(self._columns), b"", self._warnings)

    def _scan_source(self, source: Source) -> "array[int]":
        """Encode every row of a source once, and return the indices of those that fit."""
        path = source.data.path
        max_tokens = self._max_tokens
        kept = array("q")
        num_seen = 0
        notices = _Notices()
        reported_at = time.monotonic()
        if not source.data.shuffle:
            self._digest.update(b"in order")  # A saved position means other rows then.
        rows = source.rows()
        while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            fields = [Fields(row, source.data) for _, row in batch]
            items = self._encode(fields, source.data)
            for (index, _), row, item in zip(batch, fields, items, strict=True):
                if max_tokens is None or item.size <= max_tokens:
                    kept.append(index)
                    notices.add(row)
                    self._record(item, path != STREAM or index < STREAM_FINGERPRINT_ROWS)
            num_seen += len(batch)
            if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
                reported_at = time.monotonic()
                logger.info("Checked %d of %d rows of %s", num_seen, len(source.table), path)

        if not num_seen:
            raise UserError(f"The {self._name} of {path} cannot be used: it has no rows.")
        if not kept:
            raise UserError(
                f"The {self._name} of {path} cannot be used: all are longer than {max_tokens} "
                f"tokens. {self._advice}"
            )
        if len(kept) < num_seen:
            self._warnings.append(
                f"Dropped {num_seen - len(kept)} of {num_seen} {self._name}: they are longer than "
                f"{max_tokens} tokens."
            )
        self._warnings += notices.warnings()
        return kept

    def _record(self, item: T, in_fingerprint: bool) -> None:
        """Add a row to the columns and the fingerprint."""
        self._columns.update(item.columns)
        if in_fingerprint:
            self._digest.update(json.dumps(item.identity, sort_keys=True, default=_spell).encode())
        self._keep(item)


def _spell(value: Any) -> str:
    """Spell what JSON cannot. An image prints as its address, and its tokens already tell it."""
    return "image" if is_image(value) else str(value)


class _Notices:
    """What encoding said about the rows of one source. Each thing is logged once, with a count."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_rows: dict[str, str] = {}

    def add(self, row: Fields) -> None:
        for notice in sorted(row.notices):
            self._counts[notice] += 1
            self._first_rows.setdefault(notice, row.where)

    def warnings(self) -> list[str]:
        warnings = []
        for notice, count in self._counts.items():
            others = f" and {count - 1:,} more" if count > 1 else ""
            warnings.append(f"{self._first_rows[notice]}{others}: {notice}")
        return warnings
