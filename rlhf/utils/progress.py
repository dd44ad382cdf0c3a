"""Track which phase a run is in, how long each phase took, and how long is left."""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

_REDRAW_SECONDS = 0.2


class _TerminalLine:
    """A line that is redrawn in place. It is not drawn into a file or a pipe."""

    def __init__(self) -> None:
        self._bar = tqdm(bar_format="{desc}", disable=None, leave=False)

    def show(self, text: str) -> None:
        self._bar.set_description_str(text)

    def close(self) -> None:
        self._bar.close()


class _NotebookLine:
    """An output of the running cell that is updated in place. It needs no widgets."""

    def __init__(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, text: str) -> None:
        self._output.update({"text/plain": text}, raw=True)

    def close(self) -> None:
        self.show("")


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class _PhaseClock(threading.local):
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.open_phases: list[str] = []


class Progress:
    """Times the phases of each step, and shows the current one on a status line.

    Each thread has phases of its own, and only the thread that has asked for the line draws it.
    """

    def __init__(self) -> None:
        self._line: _NotebookLine | _TerminalLine | None = None
        self._clock = _PhaseClock()
        self._drawing_thread = threading.current_thread()
        self._heading = ""
        self._first_step: int | None = None
        self._started_at = 0.0
        self._expected_end: float | None = None
        self._drawn_at = 0.0

    @contextmanager
    def shown(self, visible: bool = True) -> Iterator[None]:
        """Draw the status line for the length of one run, and clear it afterwards."""
        outer = self._line
        if visible and outer is None:
            self._line = _NotebookLine() if _in_notebook() else _TerminalLine()
            self._drawing_thread = threading.current_thread()
        try:
            yield
        finally:
            if self._line is not None and outer is None:
                self._line.close()
            self._line = outer
            self._heading, self._first_step, self._expected_end = "", None, None

    def begin_step(self, step: int, steps: int) -> None:
        """Start the clocks of a new step."""
        self._heading = f"step {step}/{steps}"
        if self._first_step is None:
            self._first_step = step
            self._started_at = time.monotonic()
        self.clear_seconds()

    def end_step(self, step: int, steps: int) -> None:
        """Estimate the time left from the steps that this process has taken."""
        if self._first_step is None:
            return
        now = time.monotonic()
        seconds_per_step = (now - self._started_at) / (step - self._first_step + 1)
        self._expected_end = now + seconds_per_step * (steps - step)

    @property
    def time_left(self) -> str:
        """The estimate as text, which is empty until a step has ended."""
        if self._expected_end is None:
            return ""
        seconds_left = max(self._expected_end - time.monotonic(), 0)
        return f"{tqdm.format_interval(seconds_left)} left"

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a block of work. A phase inside another counts towards the outer one."""
        self._clock.open_phases.append(name)
        self._draw()
        started = time.perf_counter()
        try:
            yield
        finally:
            self._clock.open_phases.pop()
        if not self._clock.open_phases:
            self._clock.seconds[name] += time.perf_counter() - started

    def advance(self, done: int, total: int) -> None:
        """Show how far the current phase has come."""
        if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._draw(f" {done}/{total}")

    def seconds(self) -> dict[str, float]:
        """Return the time of each of this thread's phases since the step began, as metrics."""
        return {f"perf/{name}_seconds": seconds for name, seconds in self._clock.seconds.items()}

    def take_seconds(self, name: str) -> float:
        """Return a phase's time so far, and leave it out of `seconds`."""
        return self._clock.seconds.pop(name, 0.0)

    def clear_seconds(self) -> None:
        """Forget the times of this thread's phases."""
        self._clock.seconds.clear()

    def _draw(self, count: str = "") -> None:
        if self._line is None or threading.current_thread() is not self._drawing_thread:
            return
        self._drawn_at = time.monotonic()
        phases = ": ".join(self._clock.open_phases)
        parts = [self._heading, phases + count, self.time_left]
        self._line.show("  ".join(part for part in parts if part))
