"""Write a checkpoint from all ranks, now or in the background.

Each rank writes its part into a folder with another name. Once all have synced their files, rank 0
adds `state.json` and renames the folder.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from rlhf.checkpoint import formats
from rlhf.checkpoint.tensor_files import write_file
from rlhf.distributed.folders import discarding_on_failure, make_partial_folder
from rlhf.distributed.tensors import full_tensor, local_shard
from rlhf.distributed.world import World
from rlhf.errors import RunError
from rlhf.utils.files import partial_name, publish, writing
from rlhf.utils.threads import in_background

logger = logging.getLogger(__name__)

NamedTensors = Iterable[tuple[str, Tensor]]
FileContent = dict[str, Tensor]

# Writing a file takes a few times its size in host memory.
_FILE_BYTES = 2**27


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
