"""What the host asks of the simulated device."""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Counts:
    """Launches by operator, and host syncs by the line of the product that caused them.

    A launch is one call of an operator that computes, or one replay of a graph. On a GPU, a few
    operators run more than one kernel.
    """

    launches: Counter = field(default_factory=Counter)
    syncs: Counter = field(default_factory=Counter)


class _ThreadState(threading.local):
    def __init__(self):
        self.open_counts = []
        self.device_index = 0  # as on CUDA, a new thread starts on the first device
        self.stream = None
        self.capturing = None  # the graph that this thread records


thread = _ThreadState()
sync_debug_mode = 0


@contextmanager
def counting(counts=None):
    """Count what this thread does inside. Only the innermost block counts."""
    thread.open_counts.append(counts or Counts())
    try:
        yield thread.open_counts[-1]
    finally:
        thread.open_counts.pop()


def note_launch(name):
    if thread.open_counts:
        thread.open_counts[-1].launches[name] += 1


def note_sync():
    if thread.capturing is not None:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    if sync_debug_mode in (2, "error"):
        raise RuntimeError("called a synchronizing CUDA operation")
    if thread.open_counts:
        thread.open_counts[-1].syncs[_product_line()] += 1


def _product_line():
    frame = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("rlhf."):
            return f"{module}:{frame.f_lineno}"
        frame = frame.f_back
    return "elsewhere"
