"""The process's peak memory, and what to tell the user when memory runs out."""

import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlhf.errors import RunError


class OutOfMemory(RunError):
    """Memory ran out. Unlike other run errors, this is known only to the rank that it struck."""


def is_out_of_memory(error: Exception) -> bool:
    """Whether an allocation has failed. On a CPU, torch then raises a plain RuntimeError."""
    is_cpu_failure = "can't allocate memory" in str(error)
    return is_cpu_failure or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Turn an allocation that fails inside into an `OutOfMemory` that gives `advice`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise OutOfMemory(f"Out of memory. {advice}") from error
        raise


def peak_bytes(device: torch.device) -> int:
    """Return the most memory that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
