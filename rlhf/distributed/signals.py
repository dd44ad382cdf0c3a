"""Turn SIGTERM and Ctrl-C into a request to stop at the next safe point."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from rlhf.distributed.world import World
from rlhf.utils.process_state import STOP_SIGNALS

# The handlers that ours have replaced, with those of the outermost run first. A forked child gets
# them back, or it could not be stopped.
_replaced_handlers: list[tuple[int, Any]] = []
_forking_thread = threading.local()


@contextmanager
def deferred_signals(world: World) -> Iterator[None]:
    """Let SIGTERM and Ctrl-C ask the run to save and stop. A second Ctrl-C stops it at once."""

    def ask_to_stop(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and world.stop_signal == signal.SIGINT:
            raise KeyboardInterrupt
        world.stop_signal = number
        os.write(2, b"\nStopping. Repeat the command with this run.dir to resume.\n")

    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread can set a handler
        return
    outer_count = len(_replaced_handlers)
    for number in STOP_SIGNALS:
        _replaced_handlers.append((number, signal.signal(number, ask_to_stop)))
    try:
        yield
    finally:
        _restore_handlers(keep=outer_count)


def _restore_handlers(keep: int) -> None:
    while len(_replaced_handlers) > keep:
        signal.signal(*_replaced_handlers.pop())


def _hold_signals() -> None:
    """A signal that reached a new child before it had its own handlers would be lost."""
    _forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking_thread.mask)


def _start_child() -> None:
    _restore_handlers(keep=0)
    _release_signals()


os.register_at_fork(
    before=_hold_signals, after_in_parent=_release_signals, after_in_child=_start_child
)
