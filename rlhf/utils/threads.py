"""Threads for work that may never return."""

import asyncio
import functools
import inspect
import queue
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.05
_LOOP_LOCK = threading.Lock()
_card: int | None = None


def remember_card(index: int | None) -> None:
    """Name this rank's GPU, for `use_ranks_card`."""
    global _card
    _card = index


def use_ranks_card() -> None:
    """Make "cuda" mean this rank's GPU in this thread. In a new one it means the node's first."""
    if _card is not None:
        sys.modules["torch"].cuda.set_device(_card)


def in_background(job: Callable[[], T]) -> Future[T]:
    """Run `job` in a daemon thread, which does not hold up the exit if it hangs."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def awaited(returned: Any) -> Any:
    """Wait for what an `async` function returned. Any other value is passed through.

    If the waiting thread is interrupted, the coroutine is cancelled.
    """
    if not inspect.isawaitable(returned):
        return returned
    with _LOOP_LOCK:
        loop = _shared_event_loop()
    future = asyncio.run_coroutine_threadsafe(_as_coroutine(returned), loop)
    finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
    future.add_done_callback(finished.put)
    try:
        # A thread notices an interruption only between waits.
        while True:
            try:
                finished.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            return future.result()
    finally:
        future.cancel()


async def _as_coroutine(awaitable: Awaitable[T]) -> T:
    use_ranks_card()
    return await awaitable


@functools.cache
def _shared_event_loop() -> asyncio.AbstractEventLoop:
    """There is one loop, since a client in the user's file binds to the first that it meets."""
    loop = asyncio.new_event_loop()

    def keep_running() -> None:
        while not loop.is_closed():
            # These two end the loop as well as their task. Whoever awaits the task still gets them.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=keep_running, daemon=True).start()
    return loop
