"""Weights that take next to no memory, for code that must run before the real ones are read.

Each context manager leaves a model that has its weights as it is.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# About this many input features of a stand-in matrix take part in a probe's product.
_FEATURES = 64


@contextmanager
def unknown_weights(model: nn.Module) -> Iterator[None]:
    """Put the meta parameters on the CPU as NaN, for code that reads only shapes and devices."""
    with _replaced(model, lambda shape: torch.full((), torch.nan).expand(shape)):
        yield


@contextmanager
def random_weights(model: nn.Module) -> Iterator[None]:
    """Put the meta parameters on the CPU with random values, so that the model can run."""
    with _replaced(model, _RandomTensors().dense):
        yield


@contextmanager
def quick_random_weights(model: nn.Module) -> Iterator[None]:
    """Do what `random_weights` does, and let a forward pass of any size take seconds."""
    has_stand_ins = any(parameter.is_meta for parameter in model.parameters())
    products = _SparseProducts() if has_stand_ins else nullcontext()
    with _replaced(model, _RandomTensors().compact), products:
        yield


@contextmanager
def _replaced(model: nn.Module, make_weight: Callable[[torch.Size], Tensor]) -> Iterator[None]:
    slots = [
        (module, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.is_meta
    ]
    stand_ins: dict[Tensor, nn.Parameter] = {}
    for module, name, parameter in slots:
        if parameter not in stand_ins:
            weight = make_weight(parameter.shape)
            stand_ins[parameter] = nn.Parameter(weight, parameter.requires_grad)
        setattr(module, name, stand_ins[parameter])
    try:
        yield
    finally:
        for module, name, parameter in slots:
            setattr(module, name, parameter.requires_grad_(stand_ins[parameter].requires_grad))


class _RandomTensors:
    """Makes random tensors whose sizes keep a transformer's activations near 1."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._by_shape: dict[torch.Size, Tensor] = {}

    def dense(self, shape: torch.Size) -> Tensor:
        """Return an ordinary tensor. All the layers share those of one shape."""
        if len(shape) < 2:
            return 1 + self._normal(shape, 0.1)
        if shape not in self._by_shape:
            self._by_shape[shape] = self._normal(shape, shape[-1] ** -0.5)
        return self._by_shape[shape]

    def compact(self, shape: torch.Size) -> Tensor:
        """Return a matrix as a view in which each row is the one above it, shifted by a place."""
        if len(shape) != 2:
            return self.dense(shape)
        return self._normal((sum(shape),), _FEATURES**-0.5).as_strided(shape, (1, 1))

    def _normal(self, shape: tuple[int, ...], std: float) -> Tensor:
        return torch.empty(shape).normal_(std=std, generator=self._generator)


class _SparseProducts(TorchFunctionMode):
    """Computes a linear layer with a stand-in as if all but a few of its columns were 0."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and len(args) > 1 and args[1].stride() == (1, 1):
            inputs, weight, *rest = args
            step = max(weight.shape[1] // _FEATURES, 1)
            args = (inputs[..., ::step], weight[:, ::step], *rest)
        return func(*args, **(kwargs or {}))
