"""Rows from a hub id, a file, a folder of splits or a generator. None of them is held in memory."""

import json
import os
import re
import tempfile
import weakref
from array import array
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import datasets

from rlhf.data.text_formats import read_delimited, read_json
from rlhf.errors import UserError, first_line
from rlhf.tasks.datasets import GENERATED
from rlhf.utils.hub import is_local
from rlhf.utils.plugins import load_named, provided_object

_READERS = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
}
_SUFFIXES = (*_READERS, ".parquet")


class Row(NamedTuple):
    values: dict[str, Any]
    where: str  # its file and line, for messages


class Table(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...

    def __iter__(self) -> Iterator[Row]: ...


@dataclass
class _Listed:
    """A `datasets.Dataset`, which is mapped from disk, or a short list."""

    rows: Any
    name: str

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return Row(self.rows[index], f"{self.name}, row {index + 1}")

    def __iter__(self) -> Iterator[Row]:
        return (
            Row(values, f"{self.name}, row {number}") for number, values in enumerate(self.rows, 1)
        )


class _Spooled:
    """Text files, parsed once into a temporary file. Memory holds only where each row ends in it."""

    def __init__(self, paths: list[Path], wanted: Collection[str]) -> None:
        self._paths, self._ends = paths, array("q", [0])
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (closed with this object)
        weakref.finalize(self, self._file.close)
        for number, path in enumerate(paths):
            for line, values in _READERS[path.suffix.lower()](path, wanted):
                try:
                    record = json.dumps([number, line, values], ensure_ascii=False).encode()
                except UnicodeEncodeError:
                    raise UserError(
                        f"{path}, line {line}: it holds half of a \\u surrogate pair. Remove it."
                    ) from None
                self._ends.append(self._ends[-1] + self._file.write(record))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Row:
        start, end = self._ends[index : index + 2]
        number, line, values = json.loads(os.pread(self._file.fileno(), end - start, start))
        return Row(values, f"{self._paths[number]}, line {line}")

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))


def check_available(path: str, key: str) -> None:
    if not path.startswith(("builtin:", "python:")):
        if Path(path).suffix.lower() in _SUFFIXES and not Path(path).exists():
            raise UserError(f"{key}={path}: there is no such file (looked from {Path.cwd()}).")
        is_local(path, key, "dataset")


def find_splits(
    name: str, subset: str | None, key: str, wanted: Collection[str]
) -> dict[str, Callable[[], Table]]:
    """For each split, a function that reads it. A single file is the split `train`. `key` is for messages."""

    def explained(work: Callable[[], Any]) -> Any:
        try:
            return work()
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            raise UserError(
                f"Cannot read {key}={name}: {first_line(error.__cause__ or error)}"
            ) from error

    check_available(name, key)
    path = Path(name)
    if name.startswith("builtin:"):
        loaded = load_named(name, key, GENERATED)()
    elif name.startswith("python:"):
        given = provided_object(name, key)
        loaded = given if isinstance(given, dict) else {"train": given}
        if not all(
            isinstance(rows, datasets.Dataset) or _is_rows(rows) for rows in loaded.values()
        ):
            raise UserError(
                "dataset must be a list of dictionaries, a datasets.Dataset, or a dictionary of such splits."
            )
    elif (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        saved = explained(partial(datasets.load_from_disk, name))
        loaded = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    elif path.exists():
        files = {"train": [path]} if path.is_file() else _files_by_split(path / (subset or ""))
        return {
            split: partial(explained, partial(_read_files, part, wanted))
            for split, part in files.items()
        }
    else:
        loaded = explained(partial(datasets.load_dataset, name, subset))
    return {split: partial(_Listed, rows, f"{name} ({split})") for split, rows in loaded.items()}


def _is_rows(rows: Any) -> bool:
    return isinstance(rows, list | tuple) and all(isinstance(row, dict) for row in rows)


def _files_by_split(folder: Path) -> dict[str, list[Path]]:
    """`train.jsonl`, `train_2.csv` and `train-00000-of-00004.parquet` all belong to the split `train`."""
    found: dict[str, list[Path]] = {}
    for file in sorted((*folder.glob("[!.]*"), *folder.glob("data/[!.]*"))):
        if file.suffix.lower() in _SUFFIXES:
            found.setdefault(re.sub(r"[-_.]\d.*", "", file.stem.lower()), []).append(file)
    return found


def _read_files(paths: list[Path], wanted: Collection[str]) -> Table:
    suffixes = {path.suffix.lower() for path in paths}
    if len(suffixes) > 1:
        raise UserError(
            f"One split has files of several kinds ({', '.join(map(str, paths))}). Name the one to read."
        )
    if suffixes == {".parquet"}:
        return _Listed(datasets.Dataset.from_parquet([str(path) for path in paths]), str(paths[0]))
    if not suffixes <= set(_READERS):
        raise UserError(
            f"Cannot read {paths[0]}: its name must end in one of {', '.join(_SUFFIXES)}."
        )
    return _Spooled(paths, wanted)
