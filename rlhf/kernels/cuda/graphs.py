"""Compile a decode step so that it is replayed as a CUDA graph."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def compile_static(step: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """Compile a function whose shapes never change. On CUDA it is also captured as a graph."""
    mode = "reduce-overhead" if device.type == "cuda" else None
    return torch.compile(step, mode=mode, dynamic=False)


def mark_static(buffers: Iterable[Tensor]) -> None:
    """Promise that these tensors keep their addresses, so that a graph may write into them."""
    for buffer in buffers:
        torch._dynamo.mark_static_address(buffer)
