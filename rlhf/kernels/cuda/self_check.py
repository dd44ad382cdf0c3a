"""Compare a fast path with the plain one on the user's own device, before it is first used."""

import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rlhf.errors import first_line
from rlhf.utils.devices import is_planned

logger = logging.getLogger(__name__)

# It takes a device, a dtype and further settings. It returns the fast and the plain results.
Comparison = Callable[..., tuple[Sequence[Tensor], Sequence[Tensor]]]


def are_fast_paths_allowed() -> bool:
    """Whether the user has left the fast paths on."""
    return os.environ.get("RLHF_PLAIN_CUDA") != "1"


class SelfCheck:
    """Says whether a fast path may be used. It runs `compare` once for each setting."""

    def __init__(self, name: str, compare: Comparison) -> None:
        self._name = name
        self._compare = compare
        self._verdicts: dict[tuple[Any, ...], bool] = {}

    def passes(self, device: torch.device, dtype: torch.dtype, *setting: Any) -> bool:
        """Return the verdict. The log says why a path has failed."""
        if not are_fast_paths_allowed():
            return False
        if is_planned(device):
            return True  # there are no numbers to compare
        key = (device, dtype, *setting)
        if key not in self._verdicts:
            self._verdicts[key] = self._run(device, dtype, *setting)
        return self._verdicts[key]

    def _run(self, device: torch.device, dtype: torch.dtype, *setting: Any) -> bool:
        try:
            with _apart_from_the_caller():
                fast, plain = self._compare(device, dtype, *setting)
                for actual, expected in zip(fast, plain, strict=True):
                    check_close(actual, expected, dtype)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a kernel may be missing or refuse in any way
            report_failure(self._name, error)
            return False
        return True


def report_failure(name: str, error: Exception) -> None:
    """Tell the user that a fast path steps aside."""
    logger.warning(
        "%s failed its check on this device, so the run takes the plain path there, which gives "
        "the same results more slowly: %s",
        name,
        first_line(error),
    )


def check_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Raise if two results differ by more than rounding to `dtype` explains."""
    tolerance = 4e-2 if dtype.itemsize == 2 else 5e-3  # the second leaves room for TF32
    error = ((actual.float() - expected.float()).abs().max() / expected.abs().max()).item()
    if actual.shape != expected.shape or not error <= tolerance:
        raise ArithmeticError(f"its result is off by {error:.2g} of the largest value.")


def random_tensors(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Return a function from a shape to normal numbers, which leaves the global generator alone."""
    generator = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=generator, device="cpu")
    return lambda *shape: draw(shape).to(device, dtype)


def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """Return a function's output, and the gradients of a fixed random sum of it."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    weights = random_tensors(output.device, torch.float32)(*output.shape)
    return [output, *torch.autograd.grad((output * weights).sum(), leaves)]


@contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """Undo the modes of the forward pass that a check interrupts."""
    # Activation checkpointing would take the check's saved tensors for the layer's own.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    no_autocast = torch.autocast("cuda", enabled=False)
    with torch.inference_mode(False), torch.enable_grad(), no_autocast, own_hooks:
        yield
