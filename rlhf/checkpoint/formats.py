"""Checkpoints on disk: `state.json` and safetensors files of whole tensors, so any number of ranks can load them.

Only rank 0 touches the files. Tensors pass through it one file at a time.
"""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf.distributed.world import World, full_tensor
from rlhf.errors import RunError, UserError
from rlhf.utils.files import partial_name, publish, remove, writing

FORMAT_VERSION = 1
_FILE_BYTES = 2**30


class DamagedCheckpoint(UserError):
    pass


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06d}"


def saved_steps(run: Path) -> list[int]:
    names = (path.name.removeprefix("step-") for path in run.glob("checkpoints/step-*"))
    return sorted(int(name) for name in names if name.isdigit())


def prune(run: Path, keep: int, best_step: int | None) -> None:
    for step in saved_steps(run)[:-keep]:
        if step != best_step:
            with writing(run):
                remove(checkpoint_path(run, step))


def save(
    path: Path, state: dict[str, Any], tensors: Iterable[tuple[str, Tensor]], world: World
) -> None:
    """Collective."""
    partial = partial_name(path)
    files: dict[str, str] = {}

    def write(part: dict[str, Tensor]) -> None:
        name = f"tensors-{len(files):03d}.safetensors"
        with writing(path):
            partial.mkdir(parents=True, exist_ok=True)
            save_file(part, partial / name)
            files[name] = _file_digest(partial / name)

    def finish() -> None:
        content = {"format": FORMAT_VERSION, "files": files, "state": state}
        with writing(path):
            (partial / "state.json").write_text(
                json.dumps(content | {"sha256": _digest(content)}, indent=1)
            )
            publish(path)

    try:
        for part in _parts(tensors, world):
            with world.propagate_errors():
                if world.is_main:
                    write(part)
        world.on_main(finish)
    except RunError:
        if world.is_main:
            shutil.rmtree(partial, ignore_errors=True)
        raise


def verify(path: Path) -> dict[str, Any]:
    """The saved state, once every file has been found whole."""
    try:
        content = json.loads((path / "state.json").read_bytes())
        if content["format"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has checkpoint format {content['format']}, from a newer rlhf. Upgrade to open it."
            )
        if content.pop("sha256") != _digest(content):
            raise ValueError("state.json does not match its checksum")
        for name, digest in content["files"].items():
            if _file_digest(path / name) != digest:
                raise ValueError(f"{name} is cut short or altered")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {error}.") from error
    return content["state"]


def load(path: Path, world: World) -> Iterator[tuple[str, Tensor]]:
    """Collective: each tensor of a verified checkpoint, on every rank's host."""
    for file in world.on_main(
        lambda: list(json.loads((path / "state.json").read_bytes())["files"])
    ):
        part = load_file(path / file) if world.is_main else {}
        listing = [
            (name, list(value.shape), str(value.dtype).removeprefix("torch."))
            for name, value in part.items()
        ]
        for name, shape, dtype in world.gather(listing)[0]:
            # A copy, or the file would stay mapped after the checkpoint is pruned.
            value = (
                part.pop(name).clone()
                if world.is_main
                else torch.empty(shape, dtype=getattr(torch, dtype))
            )
            yield name, world.broadcast(value)


def _parts(tensors: Iterable[tuple[str, Tensor]], world: World) -> Iterator[dict[str, Tensor]]:
    part: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if size >= _FILE_BYTES:
            yield part
            part.clear()
            size = 0
        tensor = full_tensor(tensor)
        size += tensor.nbytes
        if world.is_main:
            part[name] = tensor.cpu().contiguous()
    yield part


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
