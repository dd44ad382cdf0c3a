"""Checkpoints on disk: `state.json`, and safetensors files.

In format 1 the files hold whole tensors. In format 2 a tensor may be cut by rows over several.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf.errors import UserError

if TYPE_CHECKING:  # A command that reads no tensors starts without torch.
    from torch import Tensor

    from rlhf.checkpoint.tensors import TensorReader

FORMAT_VERSION = 2
# The `origin` section is optional, so it has a version of its own: release 0.1 wrote none.
ORIGIN_VERSION = 1
STATE = "state.json"
_TENSOR_FILE = re.compile(r"tensors-\d+\.safetensors")
_WEIGHT = "weight/"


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
        """The run's `folder`, and digests of its `last_row` of metrics and of its reward."""
        return dict(self.state.get("origin", {}))

    @property
    def file_names(self) -> list[str]:
        """All that we wrote in the folder. `state.json`, which lists the others, comes last."""
        return [*self.files, STATE]

    def reader(self) -> "TensorReader":
        """Return a reader of its tensors, for a rank that sees its files."""
        from rlhf.checkpoint.tensors import TensorReader

        return TensorReader(self.path / name for name in self.files)

    def weight_names(self) -> list[str]:
        """Return the names of the trained weights, which are `policy.NAME` or `critic.NAME`."""
        keys = self.reader().listing()
        return [key.removeprefix(_WEIGHT) for key in keys if key.startswith(_WEIGHT)]

    def weights(self) -> Iterator[tuple[str, "Tensor"]]:
        """Yield each of the trained weights whole, with its name, on this rank alone."""
        reader = self.reader()
        for name in self.weight_names():
            yield name, reader.read(_WEIGHT + name)


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06d}"


def saved_steps(run: Path) -> list[int]:
    """Return the steps that have a checkpoint in the run folder, in order."""
    steps = []
    for path in run.glob("checkpoints/step-*"):
        number = path.name.removeprefix("step-")
        if not number.isdecimal() or path != checkpoint_path(run, int(number)):
            continue
        # Pruning leaves a folder in place if the user has put files in it.
        names = [item.name for item in path.glob("*")]
        if not names or any(name == STATE or _TENSOR_FILE.fullmatch(name) for name in names):
            steps.append(int(number))
    return sorted(steps)


def is_checkpoint(path: Path) -> bool:
    """Say whether a folder is a checkpoint, whole or not, rather than a model or a run."""
    return (path / STATE).is_file() and not (path / "config.json").exists()


def read_checkpoint(path: Path) -> Checkpoint:
    """Read `state.json` alone, which is quick at any size."""
    try:
        content = json.loads((path / STATE).read_bytes())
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


def verify(path: Path, known_digests: Mapping[Path, str] | None = None) -> Checkpoint:
    """Read a checkpoint, and check that each of its files is whole.

    A file that is among the `known_digests` is not read again.
    """
    known_digests = known_digests or {}
    checkpoint = read_checkpoint(path)
    try:
        for name, digest in checkpoint.files.items():
            if (known_digests.get(path / name) or file_digest(path / name)) != digest:
                raise ValueError(f"{name} is cut short or altered")
    except (OSError, ValueError) as error:
        raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {error}.") from error
    return checkpoint


def write_state(folder: Path, files: dict[str, str], state: dict[str, Any]) -> None:
    """Write the `state.json` of a checkpoint whose tensor files have the given digests."""
    content: dict[str, Any] = {"format": FORMAT_VERSION, "files": files, "state": state}
    content["sha256"] = _json_digest(content)
    (folder / STATE).write_text(json.dumps(content, indent=1))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _json_digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
