"""A frozen linear layer whose weight is stored in 4 bits, through the kernels of bitsandbytes."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models.low_rank import Factors, apply_factors, merge_factors

logger = logging.getLogger(__name__)


class PackedWeight:
    """A weight in 4 bits. Every copy of a model shares it, so it is on the device just once.

    Attributes:
        codes: Two numbers in each byte.
        state: The scales that bitsandbytes needs to read them.
        adapters: The adapters of earlier runs. Folded into 4 bits, they would round away.
    """

    def __init__(self, codes: Tensor, state: Any) -> None:
        self.codes = codes
        self.state = state
        self.adapters: list[Factors] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        return self

    @property
    def nbytes(self) -> int:
        """The size of the codes and their scales."""
        nbytes = self.codes.nbytes + self.state.absmax.nbytes
        if self.state.nested:
            nbytes += self.state.state2.absmax.nbytes
        return nbytes

    def move_to(self, device: torch.device) -> None:
        """Move to a device in place."""
        self.codes = self.codes.to(device)
        self.state.to(device)
        self.adapters = [tuple(part.to(device) for part in factors) for factors in self.adapters]


class Nf4Linear(nn.Linear):
    """Takes the place of bitsandbytes' `Linear4bit`, with the same results.

    That layer cannot serve us. In evaluation mode, in which our models train, it repacks its
    weight on some CPUs for a kernel that has no backward pass. And its weight looks like a
    parameter, which sampling, exports and precision would each have to treat apart.
    """

    def __init__(self, layer: Any) -> None:
        import bitsandbytes

        nn.Module.__init__(self)
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.register_parameter("bias", layer.bias)
        self.packed = PackedWeight(layer.weight.data, layer.weight.quant_state)
        self._matmul = bitsandbytes.matmul_4bit
        self._dequantize = bitsandbytes.functional.dequantize_4bit

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The weight (out, in) in float32. It is unpacked anew each time."""
        weight = self._dequantize(self.packed.codes, self.packed.state).float()
        with torch.autocast(weight.device.type, enabled=False):
            for factors in self.packed.adapters:
                weight = merge_factors(weight, factors)
        return weight

    def forward(self, inputs: Tensor) -> Tensor:
        device_type = inputs.device.type
        if torch.is_autocast_enabled(device_type):  # autocast does not know this kernel
            inputs = inputs.to(torch.get_autocast_dtype(device_type))
        bias = None if self.bias is None else self.bias.to(inputs.dtype)
        output = self._matmul(inputs, self.packed.codes, self.packed.state, bias=bias)
        for factors in self.packed.adapters:
            output = apply_factors(factors, inputs, output, bias)
        return output

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Nf4Linear":
        """Follow `to(device)`, which by itself moves only parameters and buffers."""
        self.packed.move_to(fn(self.packed.codes.new_empty(0)).device)
        return super()._apply(fn, recurse)


def packed_layers(model: nn.Module) -> dict[str, Nf4Linear]:
    """Return the model's 4-bit layers by path."""
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, Nf4Linear)}


def widen_layers(model: nn.Module, label: str) -> None:
    """Replace the 4-bit layers with plain ones that give the same results, and can learn."""
    layers = packed_layers(model)
    if layers:
        logger.info("The 4-bit weights of %s are widened to float32.", label)
    for path, layer in layers.items():
        plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        plain.weight = nn.Parameter(layer.weight)
        plain.bias = layer.bias
        model.set_submodule(path, plain)
