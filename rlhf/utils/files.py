"""The one place that replaces or deletes files, and it allows that only for what we wrote.

A path is ours by its name in a run folder or a cache, by a scratch name such as `.x.rlhf.partial`,
or because the caller lists it. A path that the user names is not ours.

Each write survives a kill or a power cut: all of the new content is there, or the old is.
"""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from rlhf.errors import RunError, UserError

_PARTIAL = ".rlhf.partial"
_PREVIOUS = ".rlhf.previous"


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


def check_output_file(path: Path, our_start: str | None = None) -> None:
    """Refuse a file that the user names, unless it is new or its text begins with `our_start`."""
    if not os.path.lexists(path):
        _check_can_be_made(path)
        return
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a new file.")
    if our_start and path.is_file() and not path.is_symlink():
        start = our_start.encode()
        with writing(path), path.open("rb") as file:
            if file.read(len(start)) == start:
                return
    raise UserError(f"{path} exists. Choose a new name.")


def check_output_folder(path: Path) -> None:
    """Refuse a folder that the user names, unless it is new or empty."""
    if os.path.lexists(path) and (not path.is_dir() or contents(path)):
        raise UserError(f"{path} already holds something. Choose a new or empty folder.")
    _check_can_be_made(path / "file")


def _check_can_be_made(path: Path) -> None:
    parent = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise UserError(f"{parent} is no folder that you may write in. Choose another place.")


def contents(folder: Path) -> list[Path]:
    """List a folder, without our scratch and the `lost+found` that a mounted volume has."""
    items = sorted(folder.glob("*"))
    return [item for item in items if not _is_scratch(item) and item.name != "lost+found"]


def write_output(path: Path, text: str, our_start: str | None = None) -> None:
    """Write a file that the user names, if `check_output_file` allows that."""
    check_output_file(path, our_start)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, text)


def write_text(path: Path, text: str) -> None:
    """Make a file whose name is ours hold `text`. One that does so already is left alone."""
    content = text.encode()
    with writing(path):
        if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
            return
    with new_file(path) as partial:
        partial.write_bytes(content)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of a file whose name is ours once whole."""
    if path.is_dir():
        raise UserError(f"{path} is a folder, and a file is to be written there. Move it away.")
    with writing(path), _scratch(partial_name(path)) as partial:
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, whose files appear at `path` once they are all whole.

    `path` must be new or empty. An empty folder stays the same folder, since it may be the working
    one, a mount point or a link.
    """
    check_output_folder(path)
    is_new = not path.exists()
    with writing(path), _scratch(partial_name(path) if is_new else path / _PARTIAL) as partial:
        partial.mkdir(parents=True)
        yield partial
        if is_new:
            publish(path)
            return
        _sync_folder(partial)
        check_output_folder(path)
        for item in sorted(partial.iterdir()):
            item.rename(path / item.name)
        sync(path)


def partial_name(path: Path) -> Path:
    """Return the scratch name under which `path` is built."""
    return path.with_name(f".{path.name}{_PARTIAL}")


def publish(path: Path, ours: Collection[str] | None = None) -> None:
    """Give the finished folder at `partial_name(path)` its real name.

    Args:
        path: The real name. Without `ours`, it must be new or empty.
        ours: The names in a folder at `path` that we wrote. All else in it is carried over.
    """
    partial = partial_name(path)
    if ours is None or not path.is_dir():
        check_output_folder(path)
    for item in path.glob("*"):
        if item.name in (ours or ()):
            continue
        if os.path.lexists(partial / item.name):
            raise UserError(
                f"{item} would be overwritten, and rlhf did not write it. Move it away."
            )
        if item.is_dir() and not item.is_symlink():
            shutil.copytree(item, partial / item.name, symlinks=True)
        else:
            shutil.copy2(item, partial / item.name, follow_symlinks=False)
    _sync_folder(partial)
    # One folder cannot replace another in a single step, so the old one waits under a name from
    # which `recover` brings it back.
    previous = path.with_name(f".{path.name}{_PREVIOUS}")
    if path.is_dir():
        discard(previous)
        path.rename(previous)
    partial.replace(path)
    sync(path.parent)
    discard(previous)


def _sync_folder(folder: Path) -> None:
    for item in (*folder.rglob("*"), folder):
        if item.is_symlink():
            continue
        # safetensors writes for the owner alone. The folder's mode shows the umask, which could
        # otherwise be read only by changing it.
        if item.suffix == ".safetensors":
            with suppress(OSError):  # Some network file systems have no modes.
                item.chmod(folder.stat().st_mode & 0o666)
        sync(item)


def recover(folder: Path) -> None:
    """Undo the writes in `folder` that a kill interrupted. Nobody else may be writing there."""
    for previous in folder.glob(f".*{_PREVIOUS}"):
        path = folder / previous.name.removeprefix(".").removesuffix(_PREVIOUS)
        if path.exists():
            discard(previous)
        else:
            previous.rename(path)
    for partial in folder.glob(f".*{_PARTIAL}"):
        discard(partial)


def move(item: Path, folder: Path) -> None:
    """Move a file, folder or link into `folder`, which may be on another disk."""
    target = folder / item.name
    check_output_file(target)
    if item.is_symlink():
        target.symlink_to(item.resolve())  # A relative link would point elsewhere from there.
        item.unlink()
    else:
        shutil.move(item, target)


def remove(folder: Path, ours: Collection[str]) -> None:
    """Delete the names in a folder that we wrote, in order, and the folder if it holds no others.

    Of a link to a folder, only the link is deleted.
    """
    if not folder.is_dir():
        return
    if folder.is_symlink() or all(item.name in ours for item in contents(folder)):
        # It is renamed first, so that a kill never leaves half of it in place.
        with _scratch(partial_name(folder.with_name(f"{folder.name}.old"))) as doomed:
            folder.rename(doomed)
        return
    for name in ours:
        _delete(folder / name)


def discard(scratch: Path) -> None:
    """Delete what has a scratch name, or lies directly in such a folder, if that is possible."""
    if not (_is_scratch(scratch) or _is_scratch(scratch.parent)):
        raise ValueError(f"{scratch} is no scratch name, so it may not be ours to delete.")
    _delete(scratch)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    discard(path)
    try:
        yield path
    finally:
        discard(path)


def _is_scratch(path: Path) -> bool:
    return path.name.startswith(".") and path.name.endswith((_PARTIAL, _PREVIOUS))


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
        return
    with suppress(OSError):
        path.unlink()


def cache_folder() -> Path:
    """Return `RLHF_CACHE_DIR`, or else `rlhf` in the user's folder of caches."""
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rlhf")
    return Path(os.environ.get("RLHF_CACHE_DIR", default))
