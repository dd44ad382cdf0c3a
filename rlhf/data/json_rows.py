"""Rows from JSON and JSON Lines, one at a time.

The standard decoder does the parsing. Streaming libraries refuse the NaN and the long integers
that Python writes, and do not tell lines.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from rlhf.data.columns import KnownColumns, plain_name
from rlhf.data.encodings import TextFile
from rlhf.data.text_formats import MAX_ROW_CHARACTERS, TOO_LONG, Records

MAX_NESTING = 64
_TOO_DEEP = f"a row may be nested at most {MAX_NESTING} levels deep."
_BLOCK_CHARACTERS = 2**16
_ROW_START = re.compile(r"[^\s\ufeff,]")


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
        return TOO_LONG
    line = row_line + error.doc.count("\n", row_start, error.pos)
    return f"not valid JSON ({error.msg.removesuffix(' at')} at line {line})."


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
        raise ValueError(TOO_LONG)
    if _is_deeper_than(value, MAX_NESTING):
        raise ValueError(_TOO_DEEP)
    return value, end


def _is_deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper_than(item, levels - 1) for item in items)
