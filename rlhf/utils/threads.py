"""Work that may never return."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(job: Callable[[], T]) -> Future[T]:
    """A thread cannot be killed, so one that hangs is left behind; as a daemon it does not hold up the exit."""
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return outcome


def awaited(returned: Any) -> Any:
    """What an `async` function returns, waited for; anything else as it is."""
    if not inspect.isawaitable(returned):
        return returned
    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(returned, None), event_loop()).result()


_LOOP_LOCK = threading.Lock()
_LOOPS: list[asyncio.AbstractEventLoop] = []


def event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a client in the user's file binds to the first loop that it meets."""
    with _LOOP_LOCK:
        if not _LOOPS:
            _LOOPS.append(asyncio.new_event_loop())
            threading.Thread(target=_LOOPS[0].run_forever, daemon=True).start()
    return _LOOPS[0]
