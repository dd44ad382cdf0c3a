"""A checkpoint's tensors, in the sharded safetensors form of `torch.distributed.checkpoint`.

A file holds whole tensors, or some rows of each with their offsets. We drive the library's planners
on each rank alone, since its own `save` and `load` send pickles between the ranks.
"""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.tensor import DTensor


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
