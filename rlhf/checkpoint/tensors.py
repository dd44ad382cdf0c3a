"""Write a checkpoint's tensors from the ranks, and read them back onto any ranks.

Each rank writes its part into a folder with another name. Once all have synced their files, rank 0
adds `state.json` and renames the folder.

A file holds whole tensors, or some rows of each with their offsets. We drive the library's planners
on each rank alone, since its own `save` and `load` send pickles between the ranks.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.tensor import DTensor

from rlhf.checkpoint import formats
from rlhf.checkpoint.formats import Checkpoint
from rlhf.distributed.sharing import discarding_on_failure, make_partial_folder
from rlhf.distributed.tensors import full_tensor, local_shard, placed_like
from rlhf.distributed.world import World
from rlhf.errors import RunError, UserError
from rlhf.utils.files import partial_name, publish, writing
from rlhf.utils.threads import in_background

logger = logging.getLogger(__name__)

NamedTensors = Iterable[tuple[str, Tensor]]
FileContent = dict[str, Tensor]

# Writing a file takes a few times its size in host memory.
_FILE_BYTES = 2**27


def write_file(folder: Path, number: int, tensors: dict[str, Tensor]) -> Path:
    """Write this rank's part of some tensors to the file with a given number, and sync it."""
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner(dict(tensors))
    plan = replace(planner.create_local_plan(), storage_data={"shard_index": number})
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    writer.per_thread_copy_ahead = 0  # it would use a GPU even for tensors on the host
    written = writer.write_data(plan, planner).wait()[0].storage_data.relative_path
    return (folder / written).rename(folder / f"tensors-{number:03d}.safetensors")


class TensorReader:
    """Reads tensors from files that any number of ranks wrote, in either checkpoint format."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._storage = dcp.HuggingFaceStorageReader("")
        self._storage.fs = _GivenFiles(files)
        self._metadata = self._storage.read_metadata()
        self._storage.set_up_storage_reader(self._metadata, is_coordinator=True)

    def listing(self) -> dict[str, tuple[list[int], torch.dtype]]:
        """Return each tensor's whole shape and its dtype, by key, in the order of the keys."""
        entries: dict[str, Any] = self._metadata.state_dict_metadata
        return {
            key: (list(entry.size), entry.properties.dtype)
            for key, entry in sorted(entries.items())
        }

    def read(self, key: str, like: DTensor | None = None) -> Tensor:
        """Return a whole tensor on the host, or only this rank's rows, sharded as `like` is."""
        entry: Any = self._metadata.state_dict_metadata[key]
        if like is None:
            tensor = torch.empty(entry.size, dtype=entry.properties.dtype)
        else:
            tensor = torch.empty_like(like, dtype=entry.properties.dtype)
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner({key: tensor}, self._metadata)
        self._storage.read_data(planner.create_local_plan(), planner).wait()
        return tensor


class _GivenFiles(FileSystem):
    """Shows the reader the files that were checked, and no other that has got into the folder."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files = list(map(str, files))

    def ls(self, path: str | os.PathLike[str]) -> list[str]:
        return self._files


class CheckpointWriter:
    """Writes one checkpoint at a time. Every rank must make one, and call each method.

    Args:
        world: The ranks.
        uses_background: Whether a save may go on in a thread, from a copy in host memory.
    """

    def __init__(self, world: World, uses_background: bool) -> None:
        self._world = world
        self._enter_thread = world.open_side_channel() if uses_background else None
        self._pending: Future[None] | None = None
        self._has_warned = False

    def save(
        self,
        path: Path,
        state: dict[str, Any],
        tensors: NamedTensors,
        on_saved: Callable[[], None],
        may_return_early: bool,
    ) -> None:
        """Write a checkpoint with rank 0's `state`, and then call `on_saved` on rank 0."""
        self.wait()
        if not self._make_shared_folder(path):
            self._write_through_main(path, state, tensors, on_saved)
            return
        share = _share_of(tensors, self._world)
        enter_thread = self._enter_thread
        if enter_thread is None or not may_return_early:
            self._write_share(path, state, share, on_saved)
            return
        snapshot = [(name, tensor.to("cpu", copy=True)) for name, tensor in share]

        def write_snapshot() -> None:
            enter_thread()
            self._write_share(path, state, _draining(snapshot), on_saved)

        self._pending = in_background(write_snapshot)

    def check(self) -> None:
        """Raise the error of a save that has failed in the background, without waiting for one."""
        if self._pending is not None and any(self._world.gather(self._pending.done())):
            self.wait()

    def wait(self) -> None:
        """Wait for a save in the background, and raise its error."""
        pending = self._pending
        if pending is not None:
            wait([pending])
            self._pending = None
            pending.result()

    def close(self) -> None:
        """Let a save in the background end. A rank that leaves on an error calls this alone."""
        try:
            self.wait()
        except (RunError, RuntimeError) as error:  # the second is a lost rank
            logger.warning("The last checkpoint was not saved: %s", error)

    def _make_shared_folder(self, path: Path) -> bool:
        """Make the folder in which the checkpoint is built, and say whether every rank sees it."""
        is_shared = make_partial_folder(path, self._world)
        if not (is_shared or self._has_warned):
            self._has_warned = True
            logger.info("Not every rank sees %s, so rank 0 writes the checkpoints.", path.parent)
        return is_shared

    def _write_share(
        self, path: Path, state: dict[str, Any], share: NamedTensors, on_saved: Callable[[], None]
    ) -> None:
        world = self._world
        digests: dict[str, str] = {}
        with discarding_on_failure(path, world):
            with world.propagate_errors():
                for index, content in enumerate(_cut_into_files(share)):
                    digests |= _write(path, index * world.size + world.rank, content)
            for other in world.gather(digests):
                digests |= other
            world.on_main(lambda: _commit(path, digests, state))
        world.on_main(on_saved)

    def _write_through_main(
        self, path: Path, state: dict[str, Any], tensors: NamedTensors, on_saved: Callable[[], None]
    ) -> None:
        """Gather a file's worth of whole tensors at a time, for rank 0 to write."""
        world = self._world
        digests: dict[str, str] = {}
        whole_tensors = ((name, full_tensor(tensor)) for name, tensor in tensors)
        with discarding_on_failure(path, world):
            for number, content in enumerate(_cut_into_files(whole_tensors)):
                with world.propagate_errors():
                    if world.is_main:
                        digests |= _write(path, number, content)
            world.on_main(lambda: _commit(path, digests, state))
        world.on_main(on_saved)


def _share_of(tensors: NamedTensors, world: World) -> Iterator[tuple[str, Tensor]]:
    """Yield what this rank writes. Ranks that hold the same numbers take equal parts of them."""
    loads: dict[int, list[int]] = {}
    for name, tensor in tensors:
        if not isinstance(tensor, DTensor):
            replica = world.rank
            num_replicas = world.size
        else:
            mesh = tensor.device_mesh
            num_shards = mesh.size(mesh.ndim - 1)
            replica = world.rank // num_shards
            num_replicas = world.size // num_shards
        load = loads.setdefault(num_replicas, [0] * num_replicas)
        writer = load.index(min(load))
        load[writer] += tensor.numel()
        has_rows = local_shard(tensor).numel() > 0 or tensor.numel() == 0
        if writer == replica and has_rows:
            yield name, tensor.detach().contiguous()


def _cut_into_files(tensors: NamedTensors) -> Iterator[FileContent]:
    content: FileContent = {}
    size = 0
    for name, tensor in tensors:
        content[name] = tensor
        size += local_shard(tensor).nbytes
        if size >= _FILE_BYTES:
            yield content
            content.clear()
            size = 0
    if content:
        yield content


def _draining(snapshot: list[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in order, and let go of each, so that its memory comes back once saved."""
    snapshot.reverse()
    while snapshot:
        yield snapshot.pop()


def _write(path: Path, number: int, content: FileContent) -> dict[str, str]:
    with writing(path):
        file = write_file(partial_name(path), number, content)
        return {file.name: formats.file_digest(file)}


def _commit(path: Path, digests: dict[str, str], state: dict[str, Any]) -> None:
    with writing(path):
        formats.write_state(partial_name(path), dict(sorted(digests.items())), state)
        # A step that was saved before is saved again when its state has changed.
        was_saved = (path / formats.STATE).exists()
        publish(path, ours=formats.read_checkpoint(path).file_names if was_saved else [])


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of a checkpoint that has not been read yet. Every rank must read the same ones.

    Attributes:
        shape: Its whole shape.
        read: Returns all of it on the host.
        read_rows: Returns it sharded as a given tensor is, if each rank can read its own rows.
    """

    shape: torch.Size
    read: Callable[[], Tensor]
    read_rows: Callable[[DTensor], Tensor] | None = None

    def read_like(self, parameter: Tensor) -> Tensor:
        """Return it on the device of a parameter, and sharded in the same way."""
        if isinstance(parameter, DTensor) and self.read_rows is not None:
            return self.read_rows(parameter)
        return placed_like(self.read(), parameter)


def stored_tensors(checkpoint: Checkpoint, world: World) -> Iterator[tuple[str, StoredTensor]]:
    """Yield the tensors of a verified checkpoint. Every rank must iterate.

    Unless all the ranks see its files, rank 0 reads each tensor and sends it to the others.
    """
    if _is_shared(checkpoint.path, world):
        reader = checkpoint.reader()
        for key, (shape, _) in reader.listing().items():
            read = partial(reader.read, key)
            yield key, StoredTensor(torch.Size(shape), read, read)
        return

    main_reader = checkpoint.reader() if world.is_main else None
    listing = []
    if main_reader is not None:
        for key, (shape, dtype) in main_reader.listing().items():
            listing.append((key, shape, str(dtype).removeprefix("torch.")))
    for key, shape, dtype_name in world.gather(listing)[0]:
        read = partial(_read_through_main, main_reader, key, shape, dtype_name, world)
        yield key, StoredTensor(torch.Size(shape), read)


def digest_files(path: Path, world: World) -> dict[Path, str]:
    """Compute the digests of a checkpoint's files, a share on each rank. All must call this.

    Whatever a rank cannot read is left out, for `formats.verify` to look at.
    """
    if not _is_shared(path, world):
        return {}
    digests = {}
    with suppress(UserError, OSError):
        for name in list(formats.read_checkpoint(path).files)[world.rank :: world.size]:
            digests[name] = formats.file_digest(path / name)
    return {path / name: digest for part in world.gather(digests) for name, digest in part.items()}


def _is_shared(path: Path, world: World) -> bool:
    """Whether all ranks see the same folder. A copy on a node's own disk has not been checked."""
    changed_at = None
    with suppress(OSError):
        changed_at = (path / "state.json").stat().st_ctime_ns
    times = world.gather(changed_at)
    return None not in times and len(set(times)) == 1


def _read_through_main(
    reader: TensorReader | None, key: str, shape: list[int], dtype_name: str, world: World
) -> Tensor:
    if reader is None:
        return world.broadcast(torch.empty(shape, dtype=getattr(torch, dtype_name)))
    return world.broadcast(reader.read(key))
