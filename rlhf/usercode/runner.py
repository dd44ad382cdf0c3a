"""Run calls of users' code a bounded number at a time, each within a time limit."""

import ctypes
import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from rlhf.errors import UserError
from rlhf.usercode.failures import CallFailed, CallTimedOut, OutOfTime, as_run_error
from rlhf.utils.process_state import (
    call_keeping_settings,
    call_keeping_thread_settings,
    shared_settings,
)
from rlhf.utils.threads import use_ranks_card

_TICK_SECONDS = 0.02
_REPEAT_SECONDS = 1.0  # between interruptions of a call that swallows them

T = TypeVar("T")

_MOST_WASTED_CPU_SECONDS = 2.0  # that calls may use between them after their time is up
_INTERRUPT = signal.SIGVTALRM  # SIGALRM belongs to verifiers such as math-verify


@dataclass(eq=False)
class Timer:
    """The time limit of one call."""

    remaining: float
    is_stopping: Callable[[], bool]  # a run that is stopping ends the call early
    on_expiry: Callable[[], None]  # runs in the clock's thread, and must not use the clock
    has_expired: bool = False
    is_paused: bool = False  # any thread may set it


class Clock:
    """Charges each call only for the time in which it could run.

    Python runs one thread at a time. So when the clock's own thread wakes late, the running calls
    have been taking turns, and each is charged only its share of the delay.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._timers: dict[Timer, int] = {}  # with the thread that each belongs to
        self._is_ticking = False

    def start(self, timer: Timer) -> None:
        """Start the timer of a call that the current thread is about to make."""
        with self._lock:
            self._timers[timer] = threading.get_ident()
            if not self._is_ticking:
                self._is_ticking = True
                threading.Thread(target=self._keep_time, daemon=True).start()

    def stop(self, timer: Timer) -> None:
        """Stop a timer. Once this has returned, its `on_expiry` is not called."""
        with self._lock:
            self._timers.pop(timer, None)

    def current_timer(self) -> Timer:
        """Return the timer of the call that the current thread is making."""
        with self._lock:
            thread_id = threading.get_ident()
            return next(timer for timer, owner in self._timers.items() if owner == thread_id)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time of this block out of the current thread's call."""
        with self._lock:
            thread_id = threading.get_ident()
            saved = {t: t.remaining for t, owner in self._timers.items() if owner == thread_id}
            for timer in saved:
                timer.remaining = math.inf
        try:
            yield
        finally:
            with self._lock:
                for timer, remaining in saved.items():
                    timer.remaining = remaining

    def _keep_time(self) -> None:
        while True:
            started = time.monotonic()
            time.sleep(_TICK_SECONDS)
            with self._lock:
                if not self._timers:
                    self._is_ticking = False
                    return
                delay = time.monotonic() - started - _TICK_SECONDS
                running = sum(not timer.has_expired for timer in self._timers)
                self._charge(_TICK_SECONDS + delay / max(running, 1))

    def _charge(self, seconds: float) -> None:
        for timer in self._timers:
            if not timer.is_paused:
                timer.remaining -= seconds
            if timer.remaining <= 0 or (timer.is_stopping() and not timer.has_expired):
                timer.has_expired = True
                timer.remaining = _REPEAT_SECONDS
                timer.on_expiry()


clock = Clock()


class Runner:
    """Calls users' code so that it cannot hang, end or reconfigure the run.

    A call gives its result or raises a `RunError`. That is a `CallFailed` if the code raised
    anything, tried to exit or ran out of time. Time in the queue does not count.

    Args:
        section: The config section that holds `timeout_seconds`, for messages.
        seconds: The time limit of one call.
        concurrency: The most calls that run at once.
        is_stopping: Tells whether the run is stopping, which ends all calls early.
    """

    def __init__(
        self,
        section: str,
        seconds: float,
        concurrency: int = 1,
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> None:
        self._section = section
        self._seconds = seconds
        self._concurrency = concurrency
        self._is_stopping = is_stopping
        self._lock = threading.Lock()
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._threads = 0  # that serve the queue; an abandoned thread no longer counts
        self._abandoned: list[threading.Thread] = []
        self._cpu_when_first_seen: dict[threading.Thread, float] = {}

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Queue a call, to be made in another thread."""
        future: Future[T] = Future()
        with self._lock:
            self._queue.append((job, future))
            self._add_thread_if_allowed()
        return future

    def call(self, job: Callable[[], T]) -> T:
        """Make a call and wait for it. The main thread makes it itself, so that alarms work."""
        if threading.current_thread() is threading.main_thread():
            return self._call_in_main_thread(job)
        return self.submit(job).result()

    def check_abandoned_calls(self) -> None:
        """Stop the run if calls that could not be interrupted are taking the processor from it."""
        with self._lock:
            self._abandoned = [thread for thread in self._abandoned if thread.is_alive()]
            abandoned = list(self._abandoned)
        if not abandoned:
            return
        cpu_by_id = {t.id: t.user_time + t.system_time for t in psutil.Process().threads()}
        wasted = 0.0
        for thread in abandoned:
            cpu = cpu_by_id.get(thread.native_id or 0, 0.0)
            wasted += cpu - self._cpu_when_first_seen.setdefault(thread, cpu)
        if wasted > _MOST_WASTED_CPU_SECONDS:
            raise UserError(
                f"A call that passed {self._section}.timeout_seconds cannot be interrupted, and is "
                "still using the processor. Mend it, or have it killed: a reward with "
                "reward.processes=true, and a tool with env.processes=true."
            )

    def _add_thread_if_allowed(self) -> None:
        if self._queue and self._threads < self._concurrency:
            self._threads += 1
            threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        use_ranks_card()
        with suppress(OutOfTime):  # it may arrive just after the call that it was meant for
            while True:
                with self._lock:
                    if not self._queue:
                        self._threads -= 1
                        return
                    job, future = self._queue.popleft()
                if not future.set_running_or_notify_cancel():
                    continue
                if self._is_stopping():
                    future.set_exception(self._expiry_error())
                elif not self._call_in_this_thread(job, future):
                    return

    def _call_in_this_thread(self, job: Callable[[], T], future: Future[T]) -> bool:
        """Return whether the call ended in time. If not, another thread has taken our place."""
        thread = threading.current_thread()

        def on_expiry() -> None:
            if not future.done():
                self._abandon(thread, future)
                # Only once, so that the call's `finally` blocks can run undisturbed.
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread.ident or 0), ctypes.py_object(OutOfTime)
                )

        timer = Timer(self._seconds, self._is_stopping, on_expiry)
        error = None
        shared_settings.begin_call()
        try:
            clock.start(timer)
            result = call_keeping_thread_settings(job)
        except BaseException as raised:
            error = raised
        finally:
            _stop_despite_interruption(timer)
        if timer.has_expired:
            return False
        shared_settings.end_call()
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(as_run_error(error))
        return True

    def _abandon(self, thread: threading.Thread, future: Future[Any]) -> None:
        shared_settings.end_call()
        with self._lock:
            self._abandoned.append(thread)
            self._threads -= 1
            self._add_thread_if_allowed()
        future.set_exception(self._expiry_error())

    def _call_in_main_thread(self, job: Callable[[], T]) -> T:
        thread_id = threading.get_ident()
        is_in_job = False

        def interruptible_job() -> T:
            nonlocal is_in_job
            is_in_job = True
            try:
                return job()
            finally:
                is_in_job = False

        def on_signal(*_: object) -> None:
            if is_in_job:
                raise OutOfTime

        timer = Timer(
            self._seconds, self._is_stopping, lambda: signal.pthread_kill(thread_id, _INTERRUPT)
        )
        previous_handler = signal.signal(_INTERRUPT, on_signal)
        clock.start(timer)
        try:
            result = call_keeping_settings(interruptible_job)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self._may_be_ctrl_c():
                raise
            if not timer.has_expired:
                raise as_run_error(error) from error
        finally:
            clock.stop(timer)
            signal.signal(_INTERRUPT, previous_handler)
        # A result that comes after the interruption was made up by a bare `except`.
        if timer.has_expired:
            raise self._expiry_error()
        return result

    def _may_be_ctrl_c(self) -> bool:
        """While training, only a second Ctrl-C raises `KeyboardInterrupt`."""
        return self._is_stopping() or signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def _expiry_error(self) -> CallFailed:
        if self._is_stopping():
            return CallFailed("was interrupted")
        return CallTimedOut(
            f"gave no answer within {self._section}.timeout_seconds={self._seconds:g}"
        )


def _stop_despite_interruption(timer: Timer) -> None:
    try:
        clock.stop(timer)
    except OutOfTime:
        clock.stop(timer)
