"""The process's memory: its peak, its allocator, and what to lower when it runs out."""

import ctypes
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlhf.errors import RunError


class OutOfMemory(RunError):
    """Unlike other run errors, known only to the rank that it struck."""


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(
            error, torch.OutOfMemoryError | MemoryError
        ) or "can't allocate memory" in str(error):
            raise OutOfMemory(f"Out of memory. {advice}") from error
        raise


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it unmaps each one, and the next tensor faults its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        m_mxfast, m_trim_threshold, m_mmap_max = 1, -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(m_trim_threshold, -1)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(
            m_mxfast, 0
        )  # small scraps left unmerged would keep the gaps between them from joining
