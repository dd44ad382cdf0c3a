"""Open a data file as text, whatever its compression and encoding."""

import bz2
import gzip
import io
import logging
import lzma
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import charset_normalizer
import pyarrow

from rlhf.errors import UserError

logger = logging.getLogger(__name__)

DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": pyarrow.input_stream,
}
_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class TextFile:
    """A file whose encoding is settled."""

    path: Path
    encoding: str

    def open(self) -> TextIO:
        """Open the file. Each kind of line break reads as \\n, and a bad byte as a surrogate."""
        return io.TextIOWrapper(_open_bytes(self.path), self.encoding, errors="surrogateescape")

    def fault(self, line: int, cause: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {cause}")


def text_file(path: Path, encoding: str | None) -> TextFile:
    """Settle the encoding of a file. `encoding` is the user's `data.encoding`."""
    if encoding is not None:
        try:
            "".encode(encoding)
        except LookupError:
            raise UserError(
                f"data.encoding={encoding} is not an encoding. Use a name such as utf-8 or cp1250."
            ) from None
        return TextFile(path, encoding)

    matches = charset_normalizer.from_bytes(
        _sample(path), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not matches:
        raise UserError(
            f"{path} is not in UTF-8, UTF-16, UTF-32 or Windows-1252. "
            "Set data.encoding, or save it as UTF-8."
        )
    file = TextFile(path, min(matches, key=_preference).encoding)
    if file.encoding == "cp1252":
        _warn_of_guess(file)
    return file


def _preference(match: charset_normalizer.CharsetMatch) -> tuple[bool, ...]:
    """Rank a reading. The library's own ranking favours prose, which code and formulas are not."""
    start = str(match)[:2]
    return "\0" in start, match.encoding != "utf_8", match.encoding != "cp1252", not start.isascii()


def _open_bytes(path: Path) -> BinaryIO:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    return decompress(path) if decompress else path.open("rb")


def _sample(path: Path) -> bytes:
    """Return the first block that is more than plain ASCII, ending on a whole character."""
    with _open_bytes(path) as file:
        block = file.read(_SAMPLE_BYTES)
        while block.isascii() and b"\0" not in block[:2]:
            block = file.read(_SAMPLE_BYTES)
            if not block:
                break
        sample = bytearray(block)
        while not sample[-2:].isascii() and (more := file.read(4)):
            sample += more
    return bytes(sample)


def _warn_of_guess(file: TextFile) -> None:
    """Show a line as it was read, since the bytes of any code page pass for Windows-1252."""
    with file.open() as text:
        pieces = iter(lambda: text.readline(120), "")
        shown = next(piece for piece in pieces if not piece.isascii())
    logger.warning(
        "%s is not UTF-8, so it is read as Windows-1252: %r. If that is not what it says, set "
        "data.encoding (cp1250 is Central European, cp1251 Cyrillic), or save it as UTF-8.",
        file.path,
        shown.strip(),
    )
