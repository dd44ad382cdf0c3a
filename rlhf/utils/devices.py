"""What kind of device this is, whether its card can be used, and its memory."""

import os
import re
import resource
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from rlhf.errors import RunError, UserError, first_line

# A real CPU has no index. The planner's fake tensors report one, which tells them from the host's.
PLANNED_CPU = torch.device("cpu", 0)
PLANNED_GPU = torch.device("cpu", 1)

_DEVICE_FILES = Path("/dev")
_OR_THE_CPU = "To train on the CPU instead, with the recipe's CPU preset, set hardware=cpu."
_OTHER_BUILD = "https://pytorch.org/get-started/locally gives the command."


def is_gpu(device: torch.device) -> bool:
    """Whether to compute as on CUDA. Before calling `torch.cuda`, check the type instead."""
    return device.type == "cuda" or device == PLANNED_GPU


def is_planned(device: torch.device) -> bool:
    """Whether the device's tensors have shapes but no numbers."""
    return device in (PLANNED_CPU, PLANNED_GPU)


def has_usable_card() -> bool:
    """Whether CUDA works. A card that is present but unusable is an error, not a no."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    if _cards_are_hidden():
        return False
    obstacle = _obstacle()
    if obstacle is None:
        return False
    details = "".join(f"\ntorch says: {entry.message}" for entry in complaints)
    raise UserError(f"This machine has an NVIDIA GPU, but {obstacle}\n{_OR_THE_CPU}{details}")


def require_card() -> None:
    """Refuse `hardware=gpu` unless each process of this node can have a card of its own."""
    if not has_usable_card():
        cause = "CUDA_VISIBLE_DEVICES hides every card" if _cards_are_hidden() else "there is none"
        raise UserError(
            f"hardware=gpu, but torch sees no CUDA device: {cause}. In a container, pass "
            f"`--gpus all`; under SLURM, ask for GPUs. {_OR_THE_CPU}"
        )
    # Other launchers may show each process only its own card.
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    num_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    num_cards = torch.cuda.device_count()
    if num_processes > num_cards:
        raise UserError(
            f"{num_processes} processes were started on a node with {num_cards} GPU(s). "
            f"Launch with --nproc-per-node {num_cards}."
        )


def check_card_computes(device: torch.device) -> None:
    """Run one kernel, since torch also lists a card that it has no code for or may not use."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        fix = "See with `nvidia-smi` whether another process holds it."
        if "no kernel image" in str(error):
            major, minor = torch.cuda.get_device_capability(device)
            fix = f"Install a build of torch for compute capability {major}.{minor}: {_OTHER_BUILD}"
        raise UserError(
            f"torch {torch.__version__} sees the GPU {device}, but cannot compute on it: "
            f"{first_line(error)}\n{fix} {_OR_THE_CPU}"
        ) from error


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Have torch use only kernels that repeat bit for bit, and raise where it has none.

    No supported release needs CUBLAS_WORKSPACE_CONFIG for that, and each has such a `cumsum`.
    """
    settings: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False  # That would cost a launch for each allocation.
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)
        settings.fill_uninitialized_memory = fills


def _cards_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def _obstacle() -> str | None:
    """Say why torch sees no card, or return None if the machine shows no sign of one."""
    has_device_file = any(_DEVICE_FILES.glob("nvidia[0-9]*"))
    status, report = _ask_the_driver()
    # Images and login nodes often have the driver's tools and no card.
    if status != 0 and not has_device_file and "mismatch" not in report:
        return None
    if "No devices were found" in report:  # a scheduler has given this job none of the cards
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is no CUDA build. Install one: {_OTHER_BUILD}"
    if status != 0:
        return f"its driver does not answer: {report}\nReboot, or install the driver again."

    supported = re.search(r"CUDA Version: (\d+)\.(\d+)", report)
    if supported and int(supported[1]) < int(torch.version.cuda.partition(".")[0]):
        return (
            f"torch is built for CUDA {torch.version.cuda}, and the driver supports CUDA "
            f"{supported[1]}.{supported[2]} at most. Update the driver, or install a build of "
            f"torch for CUDA {supported[1]}: {_OTHER_BUILD}"
        )
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return f"CUDA does not start with CUDA_VISIBLE_DEVICES={visible}. See `nvidia-smi -L`."
    return "CUDA does not start. `python -c 'import torch; torch.cuda.init()'` shows why."


def _ask_the_driver() -> tuple[int, str]:
    """Return the exit status and the output of nvidia-smi."""
    if shutil.which("nvidia-smi") is None:
        return 1, "nvidia-smi is not installed."
    try:
        done = subprocess.run(["nvidia-smi"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        return 1, first_line(error)
    return done.returncode, (done.stdout + done.stderr).strip()


class OutOfMemory(RunError):
    """Memory ran out. Unlike other run errors, this is known only to the rank that it struck."""


def is_out_of_memory(error: Exception) -> bool:
    """Whether an allocation has failed. On a CPU, torch then raises a plain RuntimeError."""
    is_cpu_failure = "can't allocate memory" in str(error)
    return is_cpu_failure or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Turn an allocation that fails inside into an `OutOfMemory` that gives `advice`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise OutOfMemory(f"Out of memory. {advice}") from error
        raise


def peak_bytes(device: torch.device) -> int:
    """Return the most memory that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
