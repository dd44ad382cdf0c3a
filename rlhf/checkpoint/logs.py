"""A run's logs: files with one JSON object a line, in the order of their `step`.

Because of that order, a step is found by binary search. A line that is no row, such as one that a
power cut left blank, cut short or filled with NUL bytes, is passed over.
"""

import bisect
import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

Row = dict[str, Any]

METRICS = "metrics.jsonl"
EXAMPLES = "examples.jsonl"
# A step's metrics are written last, so a step that has them is whole in every log.
LOGS = ("samples.jsonl", "traces.jsonl", EXAMPLES, "diagnoses.jsonl", METRICS)

_CHUNK_BYTES = 2**20


def read_log(path: Path, containing: bytes = b"", from_step: int = 0) -> Iterator[Row]:
    """Yield the rows from `from_step` on whose lines hold `containing`. A missing log is empty."""
    if not path.exists():
        return
    start = end_of_step(path, from_step - 1) if from_step > 0 else 0
    with path.open("rb") as file:
        file.seek(start)
        yield from _parse(line for line in file if containing in line)


def last_step(path: Path) -> int:
    """Return the step of the log's last row, or -1 if it has none."""
    if not path.exists():
        return -1
    with path.open("rb") as file:
        start = _start_of_last_row(file, math.inf)
        if start is None:
            return -1
        return int(_next_step(file, start))


def end_of_step(path: Path, step: int) -> int:
    """Return how many bytes at the start of the log hold its rows up to and including `step`."""
    with path.open("rb") as file:
        start = _start_of_last_row(file, step + 1)
        if start is None:
            return 0
        file.seek(start)
        return start + len(file.readline())


def row_digest(path: Path, step: int) -> str | None:
    """Return a digest of the log's first row of `step`, or None if it has no such row."""
    row = next(read_log(path, from_step=step), None)
    if row is None or row["step"] != step:
        return None
    return hashlib.sha256(json.dumps(row, sort_keys=True).encode()).hexdigest()[:16]


def append_rows(path: Path, rows: Iterable[Row]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def cut_after(path: Path, step: int) -> None:
    """Drop, in place, whatever follows the rows of `step`. The log is then ready for appending."""
    size = end_of_step(path, step)
    with path.open("r+b") as file:
        if size < os.fstat(file.fileno()).st_size:
            file.truncate(size)
        if size == 0:
            return
        file.seek(size - 1)
        if file.read(1) != b"\n":
            file.write(b"\n")


def copy_bytes(source: Path, target: Path, start: int, stop: int) -> None:
    """Write the bytes of `source` from `start` to `stop` to a new file."""
    with source.open("rb") as reader, target.open("wb") as writer:
        reader.seek(start)
        for offset in range(start, stop, _CHUNK_BYTES):
            writer.write(reader.read(min(_CHUNK_BYTES, stop - offset)))


def _start_of_last_row(file: BinaryIO, before_step: float) -> int | None:
    """Return the offset of the last row with a step below `before_step`, if there is one."""
    offsets = range(os.fstat(file.fileno()).st_size)
    first_beyond = bisect.bisect_left(offsets, before_step, key=lambda at: _next_step(file, at))
    if first_beyond == 0:
        return None
    return first_beyond - 1


def _next_step(file: BinaryIO, offset: int) -> float:
    """Return the step of the first row that starts at or after `offset`, or infinity."""
    if offset == 0:
        file.seek(0)
    else:
        file.seek(offset - 1)
        file.readline()
    for row in _parse(file):
        return float(row["step"])
    return math.inf


def _parse(lines: Iterable[bytes]) -> Iterator[Row]:
    for line in lines:
        try:
            row = json.loads(line.replace(b"\0", b""))
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            yield row
