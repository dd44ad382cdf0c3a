"""Records from JSON and delimited text, one at a time, each with the line it starts on.

Parsed here because `datasets` guesses types, and would turn the answer 007 into 7.
"""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from rlhf.data.encodings import open_text
from rlhf.errors import UserError

Records = Iterator[tuple[int, dict[str, Any]]]

MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64
_TOO_LONG = (
    f"a row may hold at most {MAX_ROW_CHARACTERS:,} characters. Split it, or write one row a line."
)
_TOO_DEEP = f"a row may be nested at most {MAX_NESTING} levels deep."
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # lines
_SPACE = re.compile(r"[\s\ufeff]*")


def plain_name(name: str) -> str:
    """What is compared of a column's name."""
    return "_".join(name.strip("\ufeff").casefold().split())


def read_json(path: Path, wanted: Collection[str]) -> Records:
    """Objects one after another, an array of them, or one object that holds such an array and no `wanted` column."""
    with open_text(path) as file:
        values = _JsonStream(file, path).values()
        first = list(itertools.islice(values, 2))
        if (
            len(first) == 1
            and isinstance(only := first[0][1], dict)
            and not set(map(plain_name, only)) & set(wanted)
        ):
            lists = [
                value
                for value in only.values()
                if isinstance(value, list) and value and type(value[0]) is dict
            ]
            first = [(first[0][0], row) for row in lists[0]] if len(lists) == 1 else first
        for line, value in itertools.chain(first, values):
            if not isinstance(value, dict):
                raise UserError(
                    f"{path}, line {line}: each row must be a JSON object with named columns."
                )
            yield line, value


class _JsonStream:
    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=self._object)

    def values(self) -> Iterator[tuple[int, Any]]:
        """The file's values, with an array at the top level opened."""
        while symbol := self._peek():
            if symbol != "[":
                yield self._line, self._value()
                continue
            self._at += 1
            while (symbol := self._peek()) != "]":
                if not symbol:
                    raise self._fault(
                        "the file ends before its array does. It may have been cut off."
                    )
                yield self._line, self._value()
                if self._peek() == ",":
                    self._at += 1
            self._at += 1

    def _peek(self) -> str:
        while True:
            self._skip_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                break
            except RecursionError:
                raise self._fault(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if is_cut and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise self._fault(_TOO_LONG) from None
                line = self._line + self._text.count("\n", self._at, error.pos)
                if not (is_cut and self._read_more()):
                    raise self._fault(
                        f"not valid JSON ({error.msg.removesuffix(' at')} at line {line})."
                    ) from None
            except ValueError as error:  # a number of thousands of digits
                raise self._fault(str(error)) from None
        if end - self._at > MAX_ROW_CHARACTERS:
            raise self._fault(_TOO_LONG)
        if _is_deeper(value, MAX_NESTING):
            raise self._fault(_TOO_DEEP)
        self._skip_to(end)
        return value

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if twice := len(found) < len(pairs) and [
            key for key, value in pairs if found[key] != value
        ]:
            raise self._fault(f"the key {twice[0]} has two values. Remove one.")
        return found

    def _skip_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        more = self._file.read(max(2**16, len(self._text) - self._at))
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _fault(self, cause: str) -> UserError:
        return UserError(f"{self._path}, line {self._line}: {cause}")


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not levels or any(
        _is_deeper(item, levels - 1) for item in (value.values() if type(value) is dict else value)
    )


def read_delimited(path: Path, wanted: Collection[str]) -> Records:
    """Every cell stays text. The header is found by the `wanted` columns, below any title."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        lines = _bounded_lines(file, path)
        top = list(itertools.islice(lines, _HEADER_WITHIN))
        above, delimiter = _find_header(top, wanted, "\t" if path.suffix.lower() == ".tsv" else ",")
        # Only a file that pads its header is taken to pad its cells; otherwise a space belongs to the text.
        names = _cells(top[above], delimiter, padded=False) if top else []
        padded = len(names) > 1 and all(name != name.lstrip() for name in names[1:])
        source = itertools.chain(top[above:], lines)
        reader = csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=padded)
        line = above + 1
        try:
            header = next(reader, [])
            named = [name for name in map(plain_name, header) if name]
            if twice := [name for name in named if named.count(name) > 1]:
                raise csv.Error(f"two columns are called {twice[0]}")
            while True:
                line = above + reader.line_num + 1
                if (cells := next(reader, None)) is None:
                    return
                if cells != header and any(cell.strip() for cell in cells):
                    yield (
                        line,
                        _record(header, [cell.strip() for cell in cells] if padded else cells),
                    )
        except csv.Error as error:
            advice = f"Put a cell in quotes if it holds {delimiter!r} or a line break, and double any quote inside it."
            raise UserError(
                f"{path}, line {line}: {_TOO_LONG if 'limit' in str(error) else f'{error}. {advice}'}"
            ) from None


def _bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: {_TOO_LONG}")
        yield line


def _cells(line: str, delimiter: str, padded: bool = True) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=padded), [])


def _find_header(lines: list[str], wanted: Collection[str], usual: str) -> tuple[int, str]:
    """The number of lines above the header, and its delimiter. The first line with the most wanted names wins."""

    def fit(candidate: tuple[int, str]) -> tuple[int, int, int]:
        names = [plain_name(cell) for cell in _cells(lines[candidate[0]], candidate[1])]
        matches = len(set(names) & set(wanted))
        return matches or -(not any(names)), -candidate[0], len(names)

    return max(
        itertools.product(range(len(lines)), usual + _DELIMITERS), key=fit, default=(0, usual)
    )


def _record(header: list[str], cells: list[str]) -> dict[str, str]:
    """A spreadsheet leaves unnamed empty columns at the end, and an index in an unnamed first one."""
    width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        raise csv.Error(f"the row has {len(cells)} cells, and the header names {width}")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
