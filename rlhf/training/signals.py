"""Stop at a safe point."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from rlhf.distributed.world import World


@contextmanager
def deferred_signals(world: World) -> Iterator[None]:
    """SIGTERM and Ctrl-C ask the run to save and stop. A second Ctrl-C stops it at once."""

    def ask_to_stop(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT == world.stop_signal:
            raise KeyboardInterrupt
        world.stop_signal = number
        os.write(2, b"\nStopping. Repeat the command with this run.dir to resume.\n")

    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    before = {number: signal.signal(number, ask_to_stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
