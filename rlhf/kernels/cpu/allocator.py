"""Tune the C allocator for large tensors that come and go."""

import ctypes
import platform

# The option numbers of `mallopt`, from glibc's malloc.h.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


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
