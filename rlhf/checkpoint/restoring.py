"""Check and read a checkpoint from all ranks, however many wrote it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from rlhf.checkpoint import formats
from rlhf.checkpoint.formats import Checkpoint
from rlhf.checkpoint.tensor_files import TensorReader
from rlhf.distributed.tensors import placed_like
from rlhf.distributed.world import World
from rlhf.errors import UserError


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
