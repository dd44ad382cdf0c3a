"""Undo what users' code does to the process, and what a run does to its caller's generators.

Importing this module imports no torch. Until something else has, torch has no settings to keep.
"""

import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

# A function that changes a setting, and the value to give it.
Setting = tuple[Callable[[Any], object], Any]

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_real_exit = os._exit
_guarded_pid: ContextVar[int | None] = ContextVar("guarded_pid", default=None)


def _exit_unless_guarded(status: int) -> NoReturn:
    """Stand in for `os._exit`, which would end the run unsaved and with any status."""
    if _guarded_pid.get() == os.getpid():
        raise SystemExit(status)
    _real_exit(status)


def _process_settings() -> list[Setting]:
    """Read the settings that all threads share."""
    settings: list[Setting] = [
        (os.chdir, os.getcwd()),
        (_set_streams, (sys.stdin, sys.stdout, sys.stderr)),
    ]
    if torch := sys.modules.get("torch"):
        settings += [
            (torch.set_default_dtype, torch.get_default_dtype()),
            (torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled()),
            (torch.set_anomaly_enabled, torch.is_anomaly_enabled()),
        ]
    return settings


def _thread_settings() -> list[Setting]:
    """Read the settings that belong to the current thread."""
    settings: list[Setting] = []
    if torch := sys.modules.get("torch"):
        settings += [
            (torch.set_grad_enabled, torch.is_grad_enabled()),
            (torch.set_num_threads, torch.get_num_threads()),
            (_set_default_device, torch.get_default_device()),
        ]
    if threading.current_thread() is threading.main_thread():
        settings += [
            (_set_stop_handlers, [signal.getsignal(number) for number in STOP_SIGNALS]),
            (_set_alarm, signal.getitimer(signal.ITIMER_REAL)[0] > 0),
        ]
    return settings


def _set_streams(streams: tuple[Any, Any, Any]) -> None:
    sys.stdin, sys.stdout, sys.stderr = streams


def _set_default_device(device: Any) -> None:
    # Naming the CPU would leave a hook on every torch call, and None removes it.
    sys.modules["torch"].set_default_device(None if device.type == "cpu" else device)


def _set_stop_handlers(handlers: list[Any]) -> None:
    for number, handler in zip(STOP_SIGNALS, handlers, strict=True):
        if handler is not None:  # None stands for a handler that compiled code installed
            signal.signal(number, handler)


def _set_alarm(was_pending: bool) -> None:
    """An alarm that a verifier forgot to cancel would go off in our code."""
    if not was_pending:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _restore(saved: list[Setting], read: Callable[[], list[Setting]]) -> None:
    try:
        current = dict(read())
    except FileNotFoundError:  # the call moved into a folder that it then deleted
        current = {}
    for change, value in saved:
        if change not in current or current[change] != value:
            change(value)


class _SharedSettings:
    """Puts the process's settings back when the last of several overlapping calls has ended.

    Doing so sooner would pull the directory from under a call that is still running.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._saved: list[Setting] = []

    def begin_call(self) -> None:
        with self._lock:
            if self._calls == 0:
                self._saved = _process_settings()
                os._exit = _exit_unless_guarded
            self._calls += 1

    def end_call(self) -> None:
        with self._lock:
            self._calls -= 1
            if self._calls == 0:
                _restore(self._saved, _process_settings)


shared_settings = _SharedSettings()


def call_keeping_thread_settings(job: Callable[[], T]) -> T:
    """Call `job`, and put back this thread's settings. In `job`, `os._exit` raises `SystemExit`."""
    saved = _thread_settings()
    token = _guarded_pid.set(os.getpid())
    try:
        return job()
    finally:
        _guarded_pid.reset(token)
        _restore(saved, _thread_settings)


def call_keeping_settings(job: Callable[[], T]) -> T:
    """Call `job`, and put back the settings of this thread and of the process."""
    shared_settings.begin_call()
    try:
        return call_keeping_thread_settings(job)
    finally:
        shared_settings.end_call()


@contextmanager
def preserved_generators() -> Iterator[None]:
    """Put back the global random generators of Python, NumPy and torch."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            restore.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            restore.callback(_cuda_restorer(torch))
        yield


def _cuda_restorer(torch: Any) -> Callable[[], None]:
    if torch.cuda.is_initialized():
        return partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    # Reading the state would start CUDA. Nothing has been drawn there, so the seed is all of it.
    return partial(torch.cuda.manual_seed_all, torch.initial_seed())
