"""Checkpoints on disk: `state.json`, and safetensors files of whole tensors.

Whole tensors let any number of ranks load a checkpoint. Only rank 0 touches the files, and tensors
pass through it one file at a time.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf.distributed.tensors import full_tensor
from rlhf.distributed.world import World
from rlhf.errors import RunError, UserError
from rlhf.utils.files import discard, partial_name, publish, writing

FORMAT_VERSION = 1
# The `origin` section is optional, so it has a version of its own: release 0.1 wrote none.
ORIGIN_VERSION = 1
_FILE_BYTES = 2**30


class DamagedCheckpoint(UserError):
    """A file of a checkpoint is missing, cut short or altered."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, and what its `state.json` holds.

    Attributes:
        path: The checkpoint's folder.
        files: The SHA-256 of each tensor file, by name.
        state: The run's state, its config and fingerprints, and where the checkpoint came from.
    """

    path: Path
    files: dict[str, str]
    state: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.state["run"]["step"])

    @property
    def logged_step(self) -> int:
        """The last step in the logs at the time of saving. An unreported step is in the state."""
        if self.state["run"]["unreported"] is None:
            return self.step
        return self.step - 1

    @property
    def run_id(self) -> str:
        return str(self.state["wandb_id"])

    @property
    def config(self) -> dict[str, Any]:
        return dict(self.state["config"])

    @property
    def fingerprints(self) -> dict[str, str]:
        """Digests of the model and data that the run began with, by the key that names them."""
        return dict(self.state["fingerprints"])

    @property
    def fingerprint(self) -> str:
        """A digest that tells this checkpoint's weights from any others."""
        return _json_digest(self.files)[:16]

    @property
    def origin(self) -> dict[str, Any]:
        """The run's `folder`, and digests of its `last_row` of metrics and its `reward_code`."""
        return dict(self.state.get("origin", {}))

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the trained weights, named `policy.NAME` or `critic.NAME`, on this rank alone."""
        for name in self.files:
            with safe_open(self.path / name, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    if key.startswith("weight/"):
                        yield key.removeprefix("weight/"), file.get_tensor(key)


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06d}"


def saved_steps(run: Path) -> list[int]:
    """Return the steps that have a checkpoint in the run folder, in order."""
    numbers = [path.name.removeprefix("step-") for path in run.glob("checkpoints/step-*")]
    return sorted(int(number) for number in numbers if number.isdigit())


def is_checkpoint(path: Path) -> bool:
    """Say whether a folder is a checkpoint, whole or not, rather than a model or a run."""
    return (path / "state.json").is_file() and not (path / "config.json").exists()


def read_checkpoint(path: Path) -> Checkpoint:
    """Read `state.json` alone, which is quick at any size."""
    try:
        content = json.loads((path / "state.json").read_bytes())
        if content["format"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has checkpoint format {content['format']}, from a newer rlhf. "
                "Upgrade to open it."
            )
        if content.pop("sha256") != _json_digest(content):
            raise ValueError("state.json does not match its checksum")
        return Checkpoint(path, content["files"], content["state"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {error}.") from error


def verify(path: Path) -> Checkpoint:
    """Read a checkpoint, and check that each of its files is whole."""
    checkpoint = read_checkpoint(path)
    try:
        for name, digest in checkpoint.files.items():
            if _file_digest(path / name) != digest:
                raise ValueError(f"{name} is cut short or altered")
    except (OSError, ValueError) as error:
        raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {error}.") from error
    return checkpoint


def save(
    path: Path, state: dict[str, Any], tensors: Iterable[tuple[str, Tensor]], world: World
) -> None:
    """Write a checkpoint, with rank 0's `state`. Every rank must call this."""
    partial = partial_name(path)
    files: dict[str, str] = {}

    def write_tensors(group: dict[str, Tensor]) -> None:
        name = f"tensors-{len(files):03d}.safetensors"
        with writing(path):
            partial.mkdir(parents=True, exist_ok=True)
            save_file(group, partial / name)
            files[name] = _file_digest(partial / name)

    def write_state() -> None:
        content: dict[str, Any] = {"format": FORMAT_VERSION, "files": files, "state": state}
        content["sha256"] = _json_digest(content)
        with writing(path):
            (partial / "state.json").write_text(json.dumps(content, indent=1))
            publish(path)

    try:
        for group in _gather_in_groups(tensors, world):
            with world.propagate_errors():
                if world.is_main:
                    write_tensors(group)
        world.on_main(write_state)
    except RunError:
        if world.is_main:
            discard(partial)
        raise


def load(checkpoint: Checkpoint, world: World) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor of a verified checkpoint on every rank's host. All ranks must iterate."""
    for file in checkpoint.files:
        group = load_file(checkpoint.path / file) if world.is_main else {}
        listing = [
            (name, list(tensor.shape), str(tensor.dtype).removeprefix("torch."))
            for name, tensor in group.items()
        ]
        for name, shape, dtype in world.gather(listing)[0]:
            if world.is_main:
                # Without a copy, the file would stay mapped after the checkpoint is pruned.
                tensor = group.pop(name).clone()
            else:
                tensor = torch.empty(shape, dtype=getattr(torch, dtype))
            yield name, world.broadcast(tensor)


def _gather_in_groups(
    tensors: Iterable[tuple[str, Tensor]], world: World
) -> Iterator[dict[str, Tensor]]:
    """Yield whole tensors, a file's worth at a time. The groups are empty except on rank 0."""
    group: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if size >= _FILE_BYTES:
            yield group
            group.clear()
            size = 0
        tensor = full_tensor(tensor)
        size += tensor.nbytes
        if world.is_main:
            group[name] = tensor.cpu().contiguous()
    yield group


def _json_digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
