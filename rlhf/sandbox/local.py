"""Run programs on this machine: under bubblewrap, or unconfined if the user asks for that."""

import functools
import os
import subprocess
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from rlhf.config.schema import SandboxConfig
from rlhf.sandbox.base import ENVIRONMENT, MIB, Execution
from rlhf.sandbox.bubblewrap import PACKAGES, PYTHON, confining_command
from rlhf.usercode.failures import CallFailed
from rlhf.usercode.runner import clock

_SUPERVISOR = Path(__file__).with_name("supervisor.py").read_text()
_GRACE_SECONDS = 10  # for the sandbox to start and to end, beyond the program's own time


class LocalSandbox:
    """Starts a new interpreter for each program, and runs as many at once as the rank has cores."""

    def __init__(self, options: SandboxConfig) -> None:
        self._options = options
        self._confining_command = [] if options.unconfined else confining_command()
        self._cores = _free_cores()

    def run(self, source: str, stdin: str = "") -> Execution:
        with clock.paused(), self._cores, ExitStack() as stack:
            source_file = stack.enter_context(_file_in_memory(source))
            stdin_file = stack.enter_context(_file_in_memory(stdin))
            stdout_file = stack.enter_context(_file_in_memory())
            stderr_file = stack.enter_context(_file_in_memory())
            folder = "/"
            if self._options.unconfined:
                temporary_folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                folder = stack.enter_context(temporary_folder)
            descriptors = [source_file.fileno(), stdout_file.fileno(), stderr_file.fileno()]
            ending = self._supervise(descriptors, stdin_file, folder)
            stdout = _read(stdout_file)
            stderr = _read(stderr_file)
        texts = (stdout.decode(errors="replace"), stderr.decode(errors="replace"))
        if max(len(stdout), len(stderr)) >= self._options.output_mb * MIB:
            return Execution(*texts, exit_status=None, limit="output")
        if ending == "time":
            return Execution(*texts, exit_status=None, limit="time")
        return Execution(*texts, exit_status=int(ending))

    def _supervise(self, descriptors: list[int], stdin: BinaryIO, folder: str) -> str:
        """Run the supervisor, and return its report: an exit status, or "time"."""
        options = self._options
        # Outside a sandbox, the limit would count all of the user's processes.
        processes = 0 if options.unconfined else options.processes
        limits = [options.memory_mb * MIB, options.output_mb * MIB, processes]
        arguments = [options.timeout_seconds, *descriptors, *limits, *PACKAGES]
        python = [PYTHON, "-S", "-P", "-B", "-c", _SUPERVISOR, *map(str, arguments)]
        try:
            finished = subprocess.run(
                [*self._confining_command, *python],
                stdin=stdin,
                capture_output=True,
                text=True,
                errors="replace",
                pass_fds=descriptors,
                cwd=folder,
                env=ENVIRONMENT,
                start_new_session=True,
                timeout=options.timeout_seconds + _GRACE_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return "time"
        match finished.stdout.split():
            case ["started", ending, *_]:
                return ending
            case ["started"]:  # The program brought its supervisor down.
                return "1"
        cause = finished.stderr.strip().rpartition("\n")[2]
        raise CallFailed(f"could not start a sandbox ({cause})")


@functools.cache
def _free_cores() -> threading.Semaphore:
    """Return the count of this rank's idle cores, which rewards and tools share."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return threading.Semaphore(max(len(os.sched_getaffinity(0)) // ranks, 1))


def _file_in_memory(text: str = "") -> BinaryIO:
    """Unlike a pipe, a file is bound by the limit on a file's size, and needs no reader."""
    file = os.fdopen(os.memfd_create("sandbox"), "w+b")
    file.write(text.encode(errors="replace"))
    file.seek(0)
    return file


def _read(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read()
