"""Keep a background thread's idle OpenMP workers from slowing the main thread."""

import ctypes
import os
import threading
from contextlib import suppress

_SOFT_PAUSE = 1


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
