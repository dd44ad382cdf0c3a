"""Worker processes, for code that must be killed when it overruns.

A worker is a new interpreter, so it shares no thread, CUDA context or signal handler with the run.
It is not a sandbox: it can do whatever the user can.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import cloudpickle

from rlhf.errors import UserError, first_line
from rlhf.usercode.failures import CallFailed, as_run_error, describe_failure
from rlhf.usercode.runner import clock
from rlhf.utils.process_state import call_keeping_settings

T = TypeVar("T")

_POLL_SECONDS = 0.05
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from rlhf.usercode.workers import serve; serve(int(sys.argv[1]))"
)


class WorkerPool:
    """Makes each call in an idle worker, or in a new one. Call it from within a `Runner`'s job.

    The runner then bounds the number of workers, and its time limit kills one. `key` is the config
    key that asked for workers, for messages.
    """

    def __init__(self, key: str) -> None:
        self._key = key
        self._idle: list[_Worker] = []

    def call(self, job: Callable[[], T]) -> T:
        """Return what `job` returns in a worker, or raise its failure."""
        try:
            payload = cloudpickle.dumps(job)
        except Exception as error:
            raise UserError(
                f"{self._key}=true cannot send the function to a worker: {first_line(error)}. "
                "Define it in a file, and name it as FILE.py:NAME."
            ) from error
        with clock.paused():
            worker = self._take_worker()
        try:
            result, failure = worker.call(payload)
        except BaseException:
            worker.kill()
            raise
        self._idle.append(worker)
        if failure is not None:
            raise failure
        return result

    def _take_worker(self) -> "_Worker":
        try:
            return self._idle.pop()
        except IndexError:
            return _Worker()


class _Worker:
    def __init__(self) -> None:
        self._connection, far_end = Pipe()
        with far_end:
            # In a session of its own, the worker can be killed together with all that it started.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(far_end.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )
        # It also runs when the pool is dropped, and when the interpreter exits.
        self.kill = weakref.finalize(self, _kill, self._process, os.getpid())

    def call(self, payload: bytes) -> tuple[Any, Exception | None]:
        try:
            # Starting Python and importing the user's file are no part of the call.
            with clock.paused():
                self._connection.send_bytes(payload)
                self._receive()
            return self._receive()
        except (EOFError, ConnectionError):
            self.kill()
            raise CallFailed(f"ended its process with status {self._process.returncode}") from None

    def _receive(self) -> Any:
        # A thread notices an interruption only between waits.
        while not self._connection.poll(_POLL_SECONDS):
            if self._process.poll() is not None:
                raise EOFError
        return self._connection.recv()


def _kill(process: subprocess.Popen[bytes], owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # a fork of the run must leave the run's workers alone
        return
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def serve(descriptor: int) -> None:
    """Run in a worker: make the calls that arrive, until the run has gone."""
    connection = Connection(descriptor)
    threading.Thread(target=_end_with_the_run, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with suppress(EOFError, ConnectionError):
        while True:
            _answer(connection, connection.recv_bytes())


def _answer(connection: Connection, payload: bytes) -> None:
    try:
        job = pickle.loads(payload)
    except BaseException as error:
        connection.send("loaded")
        connection.send((None, UserError(f"Loading it in a worker {describe_failure(error)}.")))
        return
    connection.send("loaded")
    try:
        reply = cloudpickle.dumps((call_keeping_settings(job), None))
    except BaseException as error:
        reply = cloudpickle.dumps((None, as_run_error(error)))
    connection.send_bytes(reply)


def _end_with_the_run(lifeline: int) -> None:
    """The run never writes to this pipe, so the read returns only when the run has died."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)
