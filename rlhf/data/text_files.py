"""Rows from JSON, JSON Lines, CSV and TSV files, one at a time and each with its line.

`datasets` guesses types, and would turn the answer 007 into 7. Streaming JSON libraries refuse the
NaN and the long integers that Python writes, and do not tell lines.
"""

import bz2
import csv
import gzip
import io
import itertools
import json
import logging
import lzma
import re
import statistics
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pyarrow

from rlhf.data.columns import KnownColumns, plain_name
from rlhf.errors import UserError, suggest

logger = logging.getLogger(__name__)

# Each row's values, after the number of the line that it starts on.
Records = Iterator[tuple[int, dict[str, Any]]]

DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": pyarrow.input_stream,
}
_SAMPLE_LINES = 200

MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64
_TOO_LONG = (
    f"a row may hold at most {MAX_ROW_CHARACTERS:,} characters. Split it, or write one row a line."
)
_TOO_DEEP = f"a row may be nested at most {MAX_NESTING} levels deep."
_BLOCK_CHARACTERS = 2**16
_ROW_START = re.compile(r"[^\s\ufeff,]")

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # not a character, so that it splits no text
_HEADER_WITHIN_LINES = 30
_TOTALS = re.compile(r"(?i)\s*((grand )?totals?|sum):?\s+[-\d][-\d\s.,]*")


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

    def as_utf8(self, line: int, text: str) -> bytes:
        """Return text that was read from a line, unless it holds a bad byte."""
        try:
            return text.encode()
        except UnicodeEncodeError:
            raise self.fault(
                line,
                f"it holds bytes that are not {self.encoding}, or half of a \\u surrogate pair. "
                "Set data.encoding, or mend the row and save the file as UTF-8.",
            ) from None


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

    with _open_bytes(path) as file:
        unicode = TextFile(path, json.detect_encoding(file.read(4)))
    if unicode.encoding != "utf-8":
        return unicode
    # Only lines beyond ASCII tell code pages apart, and the others would drown them.
    with TextFile(path, "latin-1").open() as text:
        lines = enumerate(iter(lambda: text.readline(200), ""))
        telling = (line for number, line in lines if number == 0 or not line.isascii())
        sample = "".join(itertools.islice(telling, _SAMPLE_LINES)).encode("latin-1")
    if sample.isascii() or not sample.decode(errors="ignore").isascii():
        return unicode  # Any byte that is not UTF-8 is then refused with its line.

    import chardet  # slow to import, and seldom needed

    in_use = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_MAC
    guess = chardet.detect(sample, encoding_era=in_use, no_match_encoding="utf-8")["encoding"]
    if guess != "Windows-1252":
        raise UserError(
            f"{path} is not in Unicode, and does not look like Windows-1252. Save it as UTF-8, or "
            "set data.encoding to its code page, such as cp1252, cp1250, cp1251, gbk or cp932."
        )
    return TextFile(path, "cp1252")


def _open_bytes(path: Path) -> BinaryIO:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    return decompress(path) if decompress else path.open("rb")


def read_json(file: TextFile, columns: KnownColumns) -> Records:
    """Read objects one after another, an array of them, or one object around such an array."""
    values = _top_level_values(file)
    first_values = list(itertools.islice(values, 2))
    if len(first_values) == 1:
        line, only_value = first_values[0]
        first_values = [(line, row) for row in _unwrap(only_value, columns)]
    for line, value in itertools.chain(first_values, values):
        if not isinstance(value, dict):
            raise file.fault(line, "each row must be a JSON object with named columns.")
        yield line, value


def _unwrap(value: Any, columns: KnownColumns) -> list[Any]:
    """Return the rows inside an object such as {"data": [...]}, or else the value as one row."""
    if not isinstance(value, dict) or any(plain_name(key) in columns.spellings for key in value):
        return [value]
    lists = [item for item in value.values() if isinstance(item, list) and item]
    tables = [rows for rows in lists if isinstance(rows[0], dict)]
    return tables[0] if len(tables) == 1 else [value]


def _top_level_values(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yield each value with its line, the items of an outermost array one by one."""
    line = 1
    in_array = False
    window = ""  # the text that has been read and not yet decoded starts at `position`
    position = 0
    with file.open() as text:
        while True:
            row_start = _ROW_START.search(window, position)
            start = row_start.start() if row_start else len(window)
            line += window.count("\n", position, start)
            if window.startswith("]" if in_array else "[", start):
                in_array = not in_array
                position = start + 1
                continue
            try:
                value, position = _decode_row(window, start)
            except json.JSONDecodeError as error:
                # The window may end within the row, so the error stands only with no more to read.
                unread = len(window) - start
                if unread <= MAX_ROW_CHARACTERS and (more := text.read(unread + _BLOCK_CHARACTERS)):
                    window = window[start:] + more
                    position = 0
                    continue
                if not unread:
                    break
                raise file.fault(line, _explain(error, start, line)) from None
            except ValueError as error:
                raise file.fault(line, str(error)) from None
            yield line, value
            line += window.count("\n", start, position)
    if in_array:
        raise file.fault(line, "the file ends before its array does. It may have been cut off.")


def _explain(error: json.JSONDecodeError, row_start: int, row_line: int) -> str:
    reached = len(error.doc) if error.msg.startswith("Unterminated") else error.pos
    if reached - row_start >= MAX_ROW_CHARACTERS:
        return _TOO_LONG
    line = row_line + error.doc.count("\n", row_start, error.pos)
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return f"not valid JSON ({error.msg.removesuffix(' at')} at line {line}, before {found!r})."


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if values[key] is not value and values[key] != value:
                raise ValueError(f"the key {key} has two values. Remove one.")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_without_conflicts)


def _decode_row(text: str, start: int) -> tuple[Any, int]:
    """Return the value at `start` and where it ends. One beyond a limit is a ValueError."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if end - start > MAX_ROW_CHARACTERS:
        raise ValueError(_TOO_LONG)
    if _is_deeper_than(value, MAX_NESTING):
        raise ValueError(_TOO_DEEP)
    return value, end


def _is_deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper_than(item, levels - 1) for item in items)


@dataclass(frozen=True)
class _Header:
    """One line, split at one delimiter, as the names of the columns."""

    line: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> set[str]:
        return {plain_name(cell) for cell in self.cells} - {""}

    @property
    def is_padded(self) -> bool:
        """Whether a space follows each delimiter. If not, a space in a cell is part of its text."""
        return len(self.cells) > 1 and all(cell != cell.lstrip() for cell in self.cells[1:])


def read_delimited(file: TextFile, columns: KnownColumns) -> Records:
    """Read the rows below the header. Blank rows and repeats of the header are left out."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    header = _find_header(file, columns)
    if header is None:
        return
    if _is_one_row_a_line(file, header, columns):
        rows = _split_lines(file, header)
    else:
        rows = _parse_quoted(file, header)

    _, names = next(rows)
    plain_names = [plain_name(name) for name in names if name.strip()]
    if len(set(plain_names)) < len(plain_names):
        repeated = max(plain_names, key=plain_names.count)
        raise file.fault(header.line, f"two columns are called {repeated}. Rename one.")
    # A spreadsheet leaves unnamed empty columns at the end, and an index in an unnamed first one.
    width = max(number for number, name in enumerate(names, 1) if name.strip())
    is_padded = header.is_padded

    last_line, last_cells = 0, []
    for line, cells in rows:
        if cells == names or not "".join(cells).strip():
            continue
        # One cell too many may be empty, and still have been pushed there by an unquoted 1,000.
        if not width <= len(cells) <= len(names) or "".join(cells[width:]).strip():
            cause = f"the row has {len(cells)} cells, and the header names {width}."
            raise file.fault(line, f"{cause} {_quoting_advice(header)}")
        if is_padded:
            cells = [cell.strip() for cell in cells]
        last_line, last_cells = line, cells
        yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name.strip()}
    if width > 1 and _TOTALS.fullmatch(" ".join(last_cells)):
        raise file.fault(
            last_line, "this looks like a spreadsheet's totals. Remove it, or move a real row up."
        )


def _lines(file: TextFile, first: int = 1) -> Iterator[str]:
    """Yield the lines from number `first` on, without a byte-order mark."""
    with file.open() as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise file.fault(number, _TOO_LONG)
            if number >= first:
                yield line.removeprefix("\ufeff") if number == 1 else line


def _find_header(file: TextFile, columns: KnownColumns) -> _Header | None:
    """Return the first line that names the prompt column, or None if all are blank."""
    delimiters = "\t" + _DELIMITERS if ".tsv" in file.path.name.lower() else _DELIMITERS
    top = itertools.islice(_lines(file), _HEADER_WITHIN_LINES)
    headers = [_as_header(number, line, delimiters, columns) for number, line in enumerate(top, 1)]
    headers = [header for header in headers if header.names]
    if not headers:
        return None
    naming_prompt = [header for header in headers if header.names & columns.prompts]
    if not naming_prompt or _is_in_a_table(naming_prompt[0], headers, columns):
        usual_width = max(statistics.multimode(len(header.cells) for header in headers))
        header = next(header for header in headers if len(header.cells) == usual_width)
        names = [cell.strip() for cell in header.cells if cell.strip()]
        listing = textwrap.shorten(", ".join(names), 1000)
        file.as_utf8(header.line, listing)
        raise file.fault(
            header.line,
            f"there is no column {columns.prompt}.{suggest(columns.prompt, names)} "
            f"Set data.prompt_column to one of: {listing}.",
        )

    first, *later = naming_prompt
    if len(first.names) == 1:
        # A lone word such as "Question" is a title if the real header repeats it.
        for header in later:
            if not first.names < header.names:
                continue
            if len(header.names & columns.spellings.keys()) > 1:
                logger.info("%s: line %d is taken as the header.", file.path, header.line)
                return header
            if header.delimiter == delimiters[0] and len(first.cells) == 1:
                raise file.fault(
                    header.line,
                    f"either this or line {first.line} is the header. Remove the title, or "
                    "put this row in quotes.",
                )
    return first


def _is_in_a_table(line: _Header, lines: list[_Header], columns: KnownColumns) -> bool:
    """Whether a line that seems to name the prompt column is a row, with a cell such as "input"."""
    is_configured = plain_name(columns.prompt) in line.names
    if is_configured and len(line.names & {"answer", *columns.spellings}) > 1:
        return False
    # A title has fewer cells than the header below it, and a header no fewer than its rows.
    least = max(len(line.names), 2 if is_configured else 1)
    return any(
        len(above.names) >= least and (above.delimiter == line.delimiter or len(line.cells) == 1)
        for above in lines
        if above.line < line.line
    )


def _as_header(number: int, line: str, delimiters: str, columns: KnownColumns) -> _Header:
    """Split a line at the delimiter that shows the prompt column, or else gives the most cells."""
    splits = []
    for delimiter in delimiters:
        cells = next(csv.reader([line], delimiter=delimiter), [])
        header = _Header(number, delimiter, cells)
        if header.is_padded:
            # Quotes after the padding count, and the padding is kept as the sign of it.
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = _Header(number, delimiter, [" " + cell for cell in cells])
        splits.append(header)
    return max(splits, key=lambda split: (bool(split.names & columns.prompts), len(split.cells)))


def _parse_quoted(file: TextFile, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the header and each row, with its line. A quoted cell may span lines."""
    is_one_column = len(header.cells) == 1
    reader = csv.reader(
        _lines(file, header.line),
        delimiter=_NO_DELIMITER if is_one_column else header.delimiter,
        skipinitialspace=header.is_padded,
        strict=True,
    )
    line = header.line
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        if "limit" in str(error):
            raise file.fault(line, _TOO_LONG) from None
        cause = str(error).replace(_NO_DELIMITER, "\\n")
        raise file.fault(line, f"{cause}. {_quoting_advice(header)}") from None


def _is_one_row_a_line(file: TextFile, header: _Header, columns: KnownColumns) -> bool:
    """Whether every line is a whole row of tab-separated cells, so that no quote spans lines.

    Many programs write tab-separated files with no quoting at all.
    """
    if header.delimiter != "\t" or len(header.cells) == 1:
        return False
    names = [plain_name(cell) for cell in header.cells]
    prompt_index = next((i for i, name in enumerate(names) if name in columns.prompts), 0)
    rows = (line.split("\t") for line in _lines(file, header.line) if line.strip())
    return all(len(cells) == len(names) and cells[prompt_index].strip() for cells in rows)


def _split_lines(file: TextFile, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield each line as a row. Its quotes are text unless they enclose whole cells."""
    has_warned = False
    for number, line in enumerate(_lines(file, header.line), header.line):
        cells = line.removesuffix("\n").split("\t")
        try:
            (unquoted,) = csv.reader(
                [line], delimiter="\t", skipinitialspace=header.is_padded, strict=True
            )
        except csv.Error:
            unquoted = []
        if len(unquoted) == len(cells):
            cells = unquoted
        elif line.strip() and not has_warned:
            has_warned = True
            logger.warning(
                "%s, line %d: a quote does not enclose its cell. Every line has all its columns, "
                "so each is read as a row, and such quotes as text.",
                file.path,
                number,
            )
        yield number, cells


def _quoting_advice(header: _Header) -> str:
    return (
        f"Put a cell in quotes if it holds {header.delimiter!r} or a line break, "
        "and double any quote inside it."
    )
