"""Encoded rows on disk, so that a machine tokenizes its data once and not on each rank and start.

A file's name is a digest of all that its content depends on, so it is never out of date: the rows,
their config, the tokenizer, the libraries' versions and the code in and below this folder.

Format 1 is each row's record, then the `Scan` with the records' ends, then the offset of that in
eight bytes. A record is written by `rlhf.utils.wire` and compressed by zlib, which also checks it.
"""

import datetime
import decimal
import functools
import hashlib
import json
import logging
import os
import re
import sys
import time
import weakref
import zlib
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from transformers import PreTrainedTokenizerBase

from rlhf.data.row_images import opened_columns
from rlhf.data.schemas import Fields
from rlhf.data.splits import Source
from rlhf.errors import RunError, UserError
from rlhf.utils import wire
from rlhf.utils.files import cache_folder, new_file, remove

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FOOTER_BYTES = 8
_UNUSED_SECONDS = 30 * 24 * 3600  # after which a file is deleted
_OUR_NAME = re.compile(r"\.?v\d+-[0-9a-f]{32}\.(lock|tokens((\.rlhf)?\.partial)?)")
_SPELT_IN_FULL = (bytes, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)


class Scan(NamedTuple):
    """What one pass over a set's rows found. Long lists of numbers are the bytes of int64.

    Attributes:
        kept: For each source, the indices of the rows that fit.
        fingerprint: A digest of all that training sees of those rows.
        columns: The names of their columns.
        prompt_hashes: Unused. It has a place in format 1.
        warnings: What the user is told about the rows.
    """

    kept: list[bytes]
    fingerprint: str
    columns: list[str]
    prompt_hashes: bytes
    warnings: list[str]


# Makes the pass, and hands each encoded row that fits to its argument.
Scanner = Callable[[Callable[[Any], None]], Scan]


class _NotCacheable(Exception):
    """Something decides the tokens that no digest covers, or a row cannot be stored."""


class StoredRows:
    """One file of the cache, from which rows are read as they are asked for."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        end = os.fstat(self._descriptor).st_size - _FOOTER_BYTES
        start = int.from_bytes(os.pread(self._descriptor, _FOOTER_BYTES, end), "little")
        self.scan, ends = self._record(min(start, end), end)
        self._ends = array("q", ends)

    def read(self, index: int, row: Fields) -> Any:
        """Return what was stored for `row`, or None if the disk has damaged it."""
        try:
            item, has_columns = self._record(self._ends[index], self._ends[index + 1])
        except zlib.error:
            return None
        if not has_columns:
            return item
        return replace(item, columns=row.columns() | opened_columns(row))

    def _record(self, start: int, end: int) -> Any:
        return wire.decode(zlib.decompress(os.pread(self._descriptor, end - start, start)))


class TokenCache:
    """Finds or makes the files of one tokenizer.

    Args:
        tokenizer: What encodes the rows.
        settings: Whatever else decides how a row is encoded, apart from its own config.
        has_images: Whether encoding has met an image. Such data is not cached, since the images
            lie outside the rows and may change.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, settings: Any, has_images: Callable[[], bool]
    ) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._has_images = has_images
        self._folder = cache_folder() / "tokens"

    def open(self, sources: list[Source], settings: Any, scanner: Scanner) -> StoredRows | None:
        """Return the stored rows, which may take a scan first, or None if they cannot be kept."""
        try:
            path = self._folder / f"v{FORMAT_VERSION}-{self._key(sources, settings)}.tokens"
            with suppress(OSError, zlib.error):
                return _open_and_touch(path)
            self._folder.mkdir(parents=True, exist_ok=True)
            # Of a machine's ranks, one scans while the others wait here.
            with FileLock(path.with_suffix(".lock")):
                with suppress(OSError, zlib.error):
                    return StoredRows(path)
                self._delete_unused(path.with_suffix(".lock"))
                self._write(path, scanner)
                return StoredRows(path)
        except _NotCacheable:
            return None
        except UserError:
            raise
        except (OSError, RunError) as error:
            logger.warning(
                "Tokens cannot be cached in %s, so each start encodes the data again. "
                "RLHF_CACHE_DIR names another folder. (%s)",
                self._folder,
                error.__cause__ or error,
            )
            return None

    def _key(self, sources: list[Source], settings: Any) -> str:
        digest = hashlib.sha256(_code_digest())

        def add(value: Any) -> None:
            digest.update(json.dumps(value, default=_spell).encode())

        add([self._settings, settings, _describe(self._tokenizer)])
        for source in sources:
            add([asdict(source.data), source.weight])
            for index, row in source.rows():
                add([index, row.values, row.where, row.is_padded])
        return digest.hexdigest()[:32]

    def _write(self, path: Path, scanner: Scanner) -> None:
        ends = array("q", [0])
        with new_file(path) as partial, partial.open("wb") as file:

            def append(record: Any) -> None:
                if self._has_images():
                    raise _NotCacheable
                try:
                    file.write(zlib.compress(wire.encode(record), level=1))
                except TypeError as error:
                    raise _NotCacheable from error

            def keep(item: Any) -> None:
                # The columns may hold any type, and are read from the row itself.
                append((replace(item, columns={}), bool(item.columns)))
                ends.append(file.tell())

            scan = scanner(keep)
            append((scan, ends.tobytes()))
            file.write(ends[-1].to_bytes(_FOOTER_BYTES, "little"))

    def _delete_unused(self, held_lock: Path) -> None:
        unused = []
        for path in self._folder.iterdir():
            with suppress(OSError):
                is_old = path.stat().st_mtime < time.time() - _UNUSED_SECONDS
                if is_old and _OUR_NAME.fullmatch(path.name) and path != held_lock:
                    unused.append(path.name)
        remove(self._folder.resolve(), unused)  # The lock that is held keeps the folder in place.


def _open_and_touch(path: Path) -> StoredRows:
    stored = StoredRows(path)
    with suppress(OSError):  # another user's cache can still be read
        os.utime(path)
    return stored


def _describe(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    """Return all that decides what a tokenizer does."""
    kind = type(tokenizer)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not kind.__module__.startswith("transformers."):
        raise _NotCacheable
    return [
        kind.__name__,
        backend.to_str(),
        tokenizer.chat_template,
        {name: str(token) for name, token in tokenizer.special_tokens_map.items()},
        tokenizer.split_special_tokens,
        getattr(tokenizer, "num_embeddings", None),
    ]


@functools.cache
def _code_digest() -> bytes:
    libraries = [version(name) for name in ("transformers", "tokenizers", "jinja2")]
    digest = hashlib.sha256(str([sys.version, *libraries]).encode())
    for path in code_files():
        digest.update(path.read_bytes())
    return digest.digest()


def code_files() -> list[Path]:
    """Return the source files that decide what is stored for a row."""
    return [*sorted(Path(__file__).parent.rglob("*.py")), Path(wire.__file__)]


def _spell(value: Any) -> str:
    """Spell what JSON cannot, if its `repr` tells all of it."""
    if not isinstance(value, _SPELT_IN_FULL):
        raise _NotCacheable
    return repr(value)
