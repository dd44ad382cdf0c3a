"""The dtype in which each parameter is stored and multiplied.

Autocast does not cover the grouped product of experts. In float32 it is a loop over the
experts, which makes the host wait for the device.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from rlhf.errors import UserError
from rlhf.kernels.cpu.fused import fuse_layers
from rlhf.kernels.cpu.linear import LINEAR_LAYERS, speed_up_linears
from rlhf.kernels.cuda.self_check import SelfCheck, random_tensors, with_gradients
from rlhf.models.fused_layers import fuse_operators
from rlhf.utils.devices import is_gpu

_ALIGNMENT = 8  # the grouped product needs rows of a multiple of 16 bytes
_CARDS_WITH_GROUPED_PRODUCT = (9, 10)  # the major compute capabilities of H100 and B200
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The activations of these families' trained models pass 65,504, which no loss scale mends.
_TOO_LARGE_FOR_FP16 = ("gemma2", "gemma3", "gemma3_text", "glm4")


def has_16_bit_experts(module: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a module's own weights are stacks of experts that the device multiplies in dtype."""
    stacks = _stacks(module)
    if not stacks:
        return False
    if any(size % _ALIGNMENT for stack in stacks for size in stack.shape[1:]):
        return False
    return not is_gpu(device) or PRODUCT_CHECK.passes(device, dtype)


def experts_wait_for_device(model: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the model has experts whose product is a loop on the host, on this CUDA device."""
    if not any(map(_stacks, model.modules())):
        return False
    has_kernel = torch.cuda.get_device_capability(device)[0] in _CARDS_WITH_GROUPED_PRODUCT
    return not (has_kernel and dtype == torch.bfloat16)


def autocast_experts(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Have autocast apply to the experts' weights too, however they are stored."""
    for module in model.modules():
        if has_16_bit_experts(module, device, dtype):
            module.forward = partial(_forward, module)


def _stacks(module: nn.Module) -> list[nn.Parameter]:
    if not hasattr(module, "num_experts"):
        return []
    return [weight for weight in module.parameters(recurse=False) if weight.ndim == 3]


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(_WithAutocastWeights(module), *args, **kwargs)


class _WithAutocastWeights:
    """Stands in for a module during one call, and casts each stack as it is first read."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        is_stack = isinstance(value, Tensor) and value.ndim == 3 and value.is_floating_point()
        if is_stack and torch.is_autocast_enabled(value.device.type):
            value = value.to(torch.get_autocast_dtype(value.device.type))
            setattr(self, name, value)
        return value


def _compare_products(
    device: torch.device, dtype: torch.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    sizes = [40, 3, 21]
    ends = torch.tensor(sizes).cumsum(0).to(device, torch.int32)

    def grouped(inputs: Tensor, stack: Tensor) -> Tensor:
        return F.grouped_mm(inputs, stack.mT, offs=ends)

    def looped(inputs: Tensor, stack: Tensor) -> Tensor:
        return torch.cat(list(map(F.linear, inputs.split(sizes), stack)))

    random = random_tensors(device, dtype)
    tensors = (random(sum(sizes), 64), random(len(sizes), 32, 64))
    return with_gradients(grouped, *tensors), with_gradients(looped, *tensors)


PRODUCT_CHECK = SelfCheck("The experts' grouped product in 16 bits", _compare_products)


@dataclass(frozen=True)
class Precision:
    """How models compute on a device.

    A parameter that learns is always stored in float32, so that small updates add up. Matrix
    products run in `matmul_dtype`. Norms, embeddings and the softmax stay in float32.
    """

    device: torch.device
    matmul_dtype: torch.dtype = torch.float32

    @classmethod
    def resolve(cls, name: str, device: torch.device) -> "Precision":
        """Return what `model.precision=name` means on the device."""
        if name == "auto" and device.type == "cuda":
            name = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        elif name == "auto":
            name = "fp32"
        if name == "fp16" and not is_gpu(device):
            raise UserError("model.precision=fp16 needs a GPU. On a CPU, set it to auto.")
        return cls(device, DTYPES[name])

    @property
    def is_bf16(self) -> bool:
        """Whether matrix products are rounded to bfloat16."""
        return self.matmul_dtype == torch.bfloat16

    @property
    def is_mixed(self) -> bool:
        """Whether matrix products are rounded to 16 bits, of either kind."""
        return self.matmul_dtype != torch.float32

    @property
    def name(self) -> str:
        """The value of `model.precision` that asks for this."""
        return next(name for name, dtype in DTYPES.items() if dtype == self.matmul_dtype)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context in which to run a model."""
        dtype = self.matmul_dtype if self.is_mixed else None
        return torch.autocast(self.device.type, dtype, enabled=self.is_mixed)

    def compute_dtype(self, module: nn.Module) -> torch.dtype:
        """Return the dtype in which a module's own parameters are used."""
        dtype = self.matmul_dtype
        if not self.is_mixed or isinstance(module, LINEAR_LAYERS):
            return dtype
        return dtype if has_16_bit_experts(module, self.device, dtype) else torch.float32

    def can_hold(self, config: PretrainedConfig) -> bool:
        """Whether a model's activations are within this precision's range, as far as is known."""
        return self.name != "fp16" or config.model_type not in _TOO_LARGE_FOR_FP16

    def prepare(self, model: PreTrainedModel) -> None:
        """Fit a float32 model to this precision and device, which changes only its rounding.

        Call it once it is settled which weights are frozen.
        """
        if not self.can_hold(model.config):
            raise UserError(
                f"A {model.config.model_type} model overflows in fp16, which is also what `auto` "
                "means on a card without bf16. Set model.precision=fp32."
            )
        if self.is_mixed:
            self.store_frozen_as_used(model)
            autocast_experts(model, self.device, self.matmul_dtype)
        fuse_operators(model, self.device, self.matmul_dtype)
        if not is_gpu(self.device):
            fuse_layers(model, self.matmul_dtype)
            if not self.is_mixed:
                speed_up_linears(model)

    def store_frozen_as_used(self, model: PreTrainedModel) -> None:
        """Round frozen matrices once, as autocast would for each product, to halve their memory."""
        embeddings = set(model.get_input_embeddings().parameters())
        for module in model.modules():
            for weight in module.parameters(recurse=False):
                if not weight.requires_grad and weight not in embeddings:
                    weight.data = weight.data.to(self.compute_dtype(module))
