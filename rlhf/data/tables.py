"""Rows from a hub id, a file, a folder of splits or a generator. They are not held in memory."""

import json
import lzma
import os
import re
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import datasets

from rlhf.config.schema import DataConfig
from rlhf.data.columns import known_columns
from rlhf.data.image_files import without_image_decoding
from rlhf.data.text_files import DECOMPRESSORS, read_delimited, read_json, text_file
from rlhf.envs.tasks.datasets import GENERATED
from rlhf.errors import UserError, first_line
from rlhf.utils.hub import is_local
from rlhf.utils.plugins import NO_OBJECTS, Objects, given_object, load_named

_READERS = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
}
_FORMATS = (*_READERS, ".parquet")
_READ_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    datasets.exceptions.DatasetsError,
)


class Row(NamedTuple):
    """One row as its file has it."""

    values: dict[str, Any]
    where: str  # its file and line, for messages
    is_padded: bool = False  # whether Arrow gave its objects the other rows' keys, as nulls
    folder: Path = Path()  # where the paths of its images start
    reread: "Callable[[], Row] | None" = None


class Table(Protocol):
    """Rows that can be read in order or by index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...

    def __iter__(self) -> Iterator[Row]: ...


@dataclass
class _DatasetTable:
    """A `datasets.Dataset`, which is mapped from disk, or a list that the user already holds."""

    rows: Any
    name: str
    folder: Path = Path()

    def __post_init__(self) -> None:
        if isinstance(self.rows, datasets.Dataset):
            self.rows = without_image_decoding(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self._row(index, self.rows[index])

    def __iter__(self) -> Iterator[Row]:
        return (self._row(index, values) for index, values in enumerate(self.rows))

    def _row(self, index: int, values: dict[str, Any]) -> Row:
        is_padded = isinstance(self.rows, datasets.Dataset)
        reread = partial(self.__getitem__, index)
        return Row(values, f"{self.name}, row {index + 1}", is_padded, self.folder, reread)


class _SpooledTable:
    """Text files, parsed once into a temporary file. Memory holds only where each row ends."""

    def __init__(self, paths: list[Path], data: DataConfig) -> None:
        self._paths = paths
        self._ends = array("q", [0])
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115  (closed with this object)
        weakref.finalize(self, self._spool.close)
        for file_index in range(len(paths)):
            self._add_file(file_index, data)
        self._spool.flush()

    def _add_file(self, file_index: int, data: DataConfig) -> None:
        path = self._paths[file_index]
        file = text_file(path, data.encoding)
        read = _READERS[_format_of(path)]
        for line, values in read(file, known_columns(data)):
            record = file.as_utf8(line, json.dumps([file_index, line, values], ensure_ascii=False))
            self._ends.append(self._ends[-1] + self._spool.write(record))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Row:
        start, end = self._ends[index : index + 2]
        file_index, line, values = json.loads(os.pread(self._spool.fileno(), end - start, start))
        path = self._paths[file_index]
        reread = partial(self.__getitem__, index)
        return Row(values, f"{path}, line {line}", folder=path.parent, reread=reread)

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))


def check_available(path: str, key: str) -> None:
    """Refuse data that is neither on disk nor on the hub. `key` is the config key that names it."""
    if path.startswith(("builtin:", "python:")):
        return
    if _format_of(Path(path)) in _FORMATS and not Path(path).exists():
        raise UserError(f"{key}={path}: there is no such file (looked from {Path.cwd()}).")
    is_local(path, key, "dataset")


def find_splits(
    data: DataConfig, key: str, objects: Objects = NO_OBJECTS
) -> dict[str, Callable[[], Table]]:
    """Return a function that reads each split of `data.path`. A single file is the split `train`.

    `key` is the config key that names the data, for messages.
    """
    name = data.path
    check_available(name, key)
    path = Path(name)
    if name.startswith("builtin:"):
        splits = load_named(name, key, GENERATED)()
    elif name.startswith("python:"):
        splits = _given_splits(given_object(name, key, objects))
    elif (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        with _explain_read_errors(name, key):
            saved = datasets.load_from_disk(name)
        splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    elif path.is_dir():
        files = _files_by_split(path / (data.subset or ""))
        return {split: partial(_read_files, paths, data, key) for split, paths in files.items()}
    elif path.exists():
        return {"train": partial(_read_files, [path], data, key)}
    else:
        with _explain_read_errors(name, key):
            splits = datasets.load_dataset(name, data.subset)
    folder = path if path.is_dir() else Path()
    return {
        split: partial(_DatasetTable, rows, f"{name} ({split})", folder)
        for split, rows in splits.items()
    }


@contextmanager
def _explain_read_errors(name: str, key: str) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(f"Cannot read {key}={name}: {cause}") from error


def _given_splits(dataset: Any) -> dict[str, Any]:
    """Return the splits of the `dataset` that was passed to `rlhf.fit`."""
    splits = dataset if isinstance(dataset, dict) else {"train": dataset}
    for rows in splits.values():
        is_list = isinstance(rows, list | tuple) and all(isinstance(row, dict) for row in rows)
        if not is_list and not isinstance(rows, datasets.Dataset):
            raise UserError(
                "dataset must be a list of dictionaries, a datasets.Dataset, a DataFrame, a stream "
                "of rows, or a dictionary of such splits."
            )
    return splits


def _without_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def _format_of(path: Path) -> str:
    """Return the suffix that tells the format: `.jsonl` for `train.JSONL.gz`."""
    return _without_compression(path).suffix.lower()


def _files_by_split(folder: Path) -> dict[str, list[Path]]:
    """Group files by split: `train_2.csv` and `train-00000-of-00004.parquet` are both `train`."""
    files = sorted((*folder.glob("[!.]*"), *folder.glob("data/[!.]*")))
    unpacked = {file.with_suffix("") for file in files if file.suffix.lower() in _FORMATS}
    splits: dict[str, list[Path]] = {}
    for file in files:
        if _format_of(file) not in _FORMATS:
            continue
        base = _without_compression(file).with_suffix("")
        if file.suffix.lower() in DECOMPRESSORS and base in unpacked:
            continue  # an archive beside what was unpacked from it would repeat the rows
        split = re.sub(r"[-_.]\d.*", "", base.name.lower())
        splits.setdefault(split, []).append(file)
    return splits


def _read_files(paths: list[Path], data: DataConfig, key: str) -> Table:
    formats = {_format_of(path) for path in paths}
    if len(formats) > 1:
        listing = ", ".join(map(str, paths))
        raise UserError(f"One split has files of several kinds ({listing}). Name the one to read.")
    if not formats <= set(_FORMATS):
        raise UserError(
            f"Cannot read {paths[0]}: its name must end in one of {', '.join(_FORMATS)}. "
            f"A text file may add one of {', '.join(DECOMPRESSORS)}."
        )
    with _explain_read_errors(data.path, key):
        if formats == {".parquet"}:
            rows = datasets.Dataset.from_parquet([str(path) for path in paths])
            return _DatasetTable(rows, str(paths[0]), paths[0].parent)
        return _SpooledTable(paths, data)
