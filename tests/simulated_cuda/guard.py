"""Build the small library without which torch refuses any tensor on a CUDA device."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from filelock import FileLock

_SOURCE = Path(__file__).with_suffix(".cpp")


def obstacle():
    """Return why the device cannot be simulated here, or None."""
    if sys.platform != "linux":
        return "the simulated CUDA device needs Linux"
    if torch.version.cuda or torch.version.hip:
        return "the simulated CUDA device needs a CPU build of torch"
    if shutil.which("c++") is None:
        return "the simulated CUDA device needs a C++ compiler"
    return None


def build():
    """Return the path of the library, which is compiled once for each installation of torch."""
    home = Path(torch.__file__).parent
    digest = hashlib.sha256(f"{home} {torch.__version__} {_SOURCE.read_text()}".encode())
    library = _SOURCE.parent / "__pycache__" / f"guard-{digest.hexdigest()[:16]}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".part")
            command = ["c++", "-std=c++20", "-shared", "-fPIC", _SOURCE, f"-I{home}/include"]
            command += [f"-L{home}/lib", "-lc10", "-ltorch_cpu", "-o", unfinished]
            subprocess.run(command, check=True)
            unfinished.rename(library)
    return library
