"""The command line with which bubblewrap confines an interpreter."""

import importlib.util
import os
import shutil
import site
import sys
import sysconfig
from pathlib import Path

from rlhf.errors import UserError
from rlhf.sandbox.base import MIB

PYTHON = os.path.realpath(sys.executable)
_PYTEST = importlib.util.find_spec("pytest")  # `pip install --user` puts it in a folder of its own.
_SITES = [
    *site.getsitepackages(),
    *([str(Path(str(_PYTEST.origin)).parents[1])] if _PYTEST else []),
]
PACKAGES = list(dict.fromkeys(os.path.realpath(path) for path in _SITES if os.path.isdir(path)))
ALTERNATIVES = (
    "Or set sandbox.url to a SandboxFusion server. sandbox.unconfined=true runs the model's "
    "programs with your own rights to files and the network."
)

# It is not /tmp, where Python may be installed: a program could then move the packages aside.
_FOLDER = "/sandbox"
_FOLDER_BYTES = 64 * MIB
_NOBODY = 65534
_LIBRARIES = str(Path(sys.base_prefix, sys.platlibdir).resolve())
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


def confining_command() -> list[str]:
    """Return the start of a command that runs the rest confined, in an empty folder."""
    bwrap = _find("bwrap", "bubblewrap")
    readable = [*_SYSTEM_LIBRARIES, _LIBRARIES, sysconfig.get_path("stdlib"), *PACKAGES, PYTHON]
    command = [bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    command += ["--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox"]
    command += ["--size", str(_FOLDER_BYTES), "--tmpfs", _FOLDER, "--chdir", _FOLDER]
    # Without /proc, the loader cannot find a library that lies beside Python.
    command += ["--setenv", "LD_LIBRARY_PATH", _LIBRARIES]
    command += _read_only(readable)
    for device in _DEVICES:
        command += ["--dev-bind", device, device]
    command += ["--symlink", _FOLDER, "/dev/shm"]  # The locks of multiprocessing are files there.
    command += ["--remount-ro", "/"]
    if os.getuid() == 0:
        return [*_as_nobody(bwrap, readable), *command]
    return command


def _as_nobody(bwrap: str, readable: list[str]) -> list[str]:
    """Return the start of a command that runs the rest as nobody, whom a limit on processes binds.

    No such limit binds root. An outer bubblewrap first lays out the paths anew, since the
    interpreter may lie in a folder that only root can enter.
    """
    setpriv = _find("setpriv", "util-linux")
    bwrap_libraries = str(Path(bwrap).parents[1] / "lib")
    command = [bwrap, "--unshare-pid", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
    command += ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    command += ["--dir", "/tmp", *_read_only([*readable, bwrap_libraries, bwrap, setpriv])]
    return [*command, setpriv, f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]


def _read_only(paths: list[str]) -> list[str]:
    """Return the options that show each path. Without `--dir`, its parents would be private."""
    options = []
    for path in map(Path, dict.fromkeys(paths)):
        is_shown_already = any(str(parent) in paths for parent in path.parents)
        if path.exists() and not is_shown_already:
            options += ["--dir", str(path.parent), "--ro-bind", str(path), str(path)]
    return options


def _find(program: str, package: str) -> str:
    path = shutil.which(program)
    if path is None:
        raise UserError(
            f"A model's programs cannot be confined: {program} is not installed. Install it, as "
            f"with `apt-get install {package}` or `conda install -c conda-forge {package}`.\n"
            + ALTERNATIVES
        )
    return os.path.realpath(path)
