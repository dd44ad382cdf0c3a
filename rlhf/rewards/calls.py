"""Calls to code or servers that may hang or fail: side by side, each with a time limit and a few more tries."""

import asyncio
import functools
import inspect
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from rlhf.config.schema import RewardConfig
from rlhf.errors import RunError, UserError, describe
from rlhf.rewards.base import RewardResult
from rlhf.utils.threads import event_loop, in_background

T = TypeVar("T")
_POLL_SECONDS = 0.05
_FIRST_PAUSE_SECONDS = 0.5


class Failure(NamedTuple):
    cause: str


class CallFailed(Exception):
    """A job's own account of its failure, and of how long to wait before another try."""

    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


class _OutOfTime(BaseException):
    """Not an `Exception`, or a reward's own `except Exception: return 0` would make a silent 0 of it."""


@dataclass
class Caller:
    options: RewardConfig
    is_stopping: Callable[[], bool]

    def run(self, jobs: list[Callable[[], T]], in_place: bool = False) -> list[T | Failure]:
        """Each job's result. With `in_place` they run one by one, and in the main thread if this is it.

        A `RunError` is a fault that another try would not mend, and is raised.
        """
        failures: list[Failure] = []
        attempt = functools.partial(self._with_retries, failures=failures)
        if in_place:
            is_main = threading.current_thread() is threading.main_thread()
            return [
                attempt(self._in_this_thread if is_main else self._in_a_thread, job) for job in jobs
            ]
        with ThreadPoolExecutor(self.options.concurrency) as pool:
            return list(pool.map(functools.partial(attempt, self._in_a_thread), jobs))

    def _with_retries(
        self, runner: Callable[..., T], job: Callable[[], T], failures: list[Failure]
    ) -> T | Failure:
        pause = 0.0
        for attempt in range(self.options.retries + 1):
            resume_at = time.monotonic() + min(pause, self.options.timeout_seconds)
            while not self.is_stopping() and time.monotonic() < resume_at:
                time.sleep(_POLL_SECONDS)
            if self.is_stopping():
                return Failure("was interrupted")
            if failures and self.options.on_failure == "stop":
                return failures[0]
            pause = _FIRST_PAUSE_SECONDS * 2**attempt
            try:
                return runner(job)
            except RunError:
                raise
            except _OutOfTime:
                cause = (
                    f"gave no answer within reward.timeout_seconds={self.options.timeout_seconds:g}"
                )
            except CallFailed as error:
                cause, pause = str(error), max(pause, error.pause)
            except Exception as error:
                cause = _describe(error)
        failures.append(Failure(f"{cause} ({self.options.retries + 1} tries)"))
        return failures[-1]

    def _finishes(self, outcome: Future[Any]) -> bool:
        deadline = time.monotonic() + self.options.timeout_seconds
        while not (outcome.done() or self.is_stopping() or time.monotonic() > deadline):
            wait([outcome], _POLL_SECONDS)
        return outcome.done()

    def _in_a_thread(self, job: Callable[[], T]) -> T:
        outcome = in_background(job)
        if not self._finishes(outcome):
            raise _OutOfTime
        return outcome.result()

    def _in_this_thread(self, job: Callable[[], T]) -> T:
        """Interrupted by a signal that nobody else uses: SIGALRM belongs to verifiers such as math-verify."""
        over: Future[None] = Future()
        struck = threading.Event()

        def interrupt(*_: object) -> None:
            if not over.done():
                struck.set()
                raise _OutOfTime

        def watch(thread: int) -> None:
            while not self._finishes(over):
                signal.pthread_kill(thread, signal.SIGVTALRM)
                wait([over], 1)

        watcher = threading.Thread(target=watch, args=[threading.get_ident()], daemon=True)
        before = signal.signal(signal.SIGVTALRM, interrupt)
        watcher.start()
        try:
            result = job()
            if struck.is_set():  # a bare `except` in the job has swallowed the interruption
                raise _OutOfTime
            return result
        finally:
            over.set_result(None)
            watcher.join()
            signal.signal(signal.SIGVTALRM, before)

    def result_of(self, returned: Any) -> Any:
        """What an `async` function returns, waited for; anything else as it is."""
        if not inspect.isawaitable(returned):
            return returned
        outcome = asyncio.run_coroutine_threadsafe(asyncio.wait_for(returned, None), event_loop())
        try:
            if not self._finishes(outcome):
                raise _OutOfTime
            return outcome.result()
        finally:
            outcome.cancel()


def _describe(error: Exception) -> str:
    if isinstance(error, ValueError) and "signal" in str(error) and "thread" in str(error):
        raise UserError(
            "The reward uses signals, which work in the main thread only. "
            "Set reward.threads=false and rollout.max_staleness=0."
        )
    return describe(error)


def spread(results: list[list[RewardResult] | Failure], sizes: list[int]) -> list[RewardResult]:
    """One entry for each response, from the results of jobs that covered `sizes` responses each."""
    pairs = zip(results, sizes, strict=True)
    return [
        v
        for found, size in pairs
        for v in (
            [RewardResult(failure=found.cause)] * size if isinstance(found, Failure) else found
        )
    ]
