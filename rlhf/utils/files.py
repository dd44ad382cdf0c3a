"""Writes that survive a kill or a power cut: either all of the new content is there, or the old is."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from rlhf.errors import RunError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a message."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Could not write {path}: {error}. If the disk is full, free some space; then repeat the command. "
            "What was saved before is intact."
        ) from error


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_name(path: Path) -> Path:
    """Where `path` is built. Whatever has such a name may be deleted."""
    return path.with_name(f".{path.name}.partial")


def publish(path: Path) -> None:
    """Give the finished file or folder at `partial_name(path)` its real name."""
    partial = partial_name(path)
    for item in (*partial.rglob("*"), partial):
        sync(item)
    if path.is_dir():
        remove(path)
    partial.replace(path)
    sync(path.parent)


def remove(folder: Path) -> None:
    """Renamed first, so that a kill never leaves half a folder under the real name."""
    doomed = partial_name(folder.with_name(f"{folder.name}.old"))
    shutil.rmtree(doomed, ignore_errors=True)
    folder.rename(doomed)
    shutil.rmtree(doomed)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `path` once it is whole."""
    with writing(path):
        shutil.rmtree(partial_name(path), ignore_errors=True)
        partial_name(path).mkdir(parents=True)
        yield partial_name(path)
        publish(path)


def write_text(path: Path, text: str) -> None:
    with writing(path):
        partial_name(path).write_text(text, encoding="utf-8")
        publish(path)
