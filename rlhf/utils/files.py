"""Writes that survive a kill or a power cut: all of the new content is there, or the old is."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from rlhf.errors import RunError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a `RunError` that names `path`."""
    try:
        yield
    except Exception as error:
        # The tokenizers library reports a failed write as a plain Exception, in Rust's words.
        if not isinstance(error, OSError | SafetensorError) and "(os error" not in str(error):
            raise
        if isinstance(error, RunError):
            raise
        raise RunError(
            f"Could not write {path}: {error}. If the disk is full, free some space; then repeat "
            "the command. What was saved before is intact."
        ) from error


def write_text(path: Path, text: str) -> None:
    """Replace the file at `path` by one that holds `text`."""
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once it is whole."""
    partial = partial_name(path)
    with writing(path):
        discard(partial)
        try:
            yield partial
            publish(path)
        finally:
            discard(partial)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which takes the place of `path` once it is whole."""
    with new_file(path) as partial:
        partial.mkdir(parents=True)
        yield partial


def partial_name(path: Path) -> Path:
    """Return where `path` is built. Whatever has such a name may be deleted."""
    return path.with_name(f".{path.name}.partial")


def publish(path: Path) -> None:
    """Give the finished file or folder at `partial_name(path)` its real name."""
    partial = partial_name(path)
    _follow_umask(partial)
    for item in (*partial.rglob("*"), partial):
        sync(item)
    # One folder cannot replace another in a single step, so the old one waits under a name from
    # which `recover` brings it back.
    previous = path.with_name(f".{path.name}.previous")
    if path.is_dir():
        discard(previous)
        path.rename(previous)
    partial.replace(path)
    sync(path.parent)
    discard(previous)


def _follow_umask(folder: Path) -> None:
    """Open up the weights, which safetensors writes for their owner alone.

    The folder's own mode shows the umask, which could otherwise be read only by changing it.
    """
    for file in folder.rglob("*.safetensors"):
        with suppress(OSError):  # Some network file systems have no modes.
            file.chmod(folder.stat().st_mode & 0o666)


def recover(folder: Path) -> None:
    """Undo the writes in `folder` that a kill interrupted. Nobody else may be writing there."""
    for previous in folder.glob(".*.previous"):
        path = folder / previous.name.removeprefix(".").removesuffix(".previous")
        if path.exists():
            discard(previous)
        else:
            previous.rename(path)
    for partial in folder.glob(".*.partial"):
        discard(partial)


def remove(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a kill never leaves half of it in place."""
    doomed = partial_name(folder.with_name(f"{folder.name}.old"))
    discard(doomed)
    folder.rename(doomed)
    discard(doomed)


def discard(path: Path) -> None:
    """Delete a leftover if that is possible. Of a link, only the link is deleted."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
        return
    with suppress(OSError):
        path.unlink()


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
