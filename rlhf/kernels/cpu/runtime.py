"""Settings of the C runtime that make a CPU step faster: the allocator and OpenMP's workers."""

import ctypes
import os
import platform
import threading
from contextlib import suppress

# The option numbers of `mallopt`, from glibc's malloc.h.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_SOFT_PAUSE = 1


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks.

    By default it unmaps each block that is freed, and the next tensor faults its pages in again.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_MMAP_MAX, 0)
    # Small blocks that are left unmerged would keep the gaps between them from joining.
    libc.mallopt(_M_MXFAST, 0)


def release_workers() -> None:
    """End the calling thread's OpenMP workers, unless it is the main thread.

    While GNU OpenMP has more workers than cores, even idle ones, all of them sleep between
    operations instead of spinning. Waking them costs a small model a third of its speed. The
    thread's next operation starts its workers again.
    """
    if threading.current_thread() is threading.main_thread():
        return
    with suppress(OSError, AttributeError):  # torch was built on another runtime, or an older one
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_SOFT_PAUSE)
