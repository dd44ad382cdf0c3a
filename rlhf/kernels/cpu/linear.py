"""Float32 linear layers through oneDNN. torch's default library leaves half of an AMD core's vector width unused."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

LINEAR_LAYERS = (nn.Linear, Conv1D)
# oneDNN compiles a kernel for each shape, which a smaller matrix does not repay.
_MIN_WEIGHTS = 2**16
# With narrower vectors, the default library is the faster one on the transposed matrices of a backward pass.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def multiply(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, without gradient."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def input_gradient(gradient: Tensor, weight: Tensor) -> Tensor:
    """Of a linear layer's input, from that of its output."""
    return multiply(gradient, weight.T) if _HAS_AVX512 else gradient @ weight


def weight_gradient(gradient: Tensor, rows: Tensor) -> Tensor:
    """(out, in), from a linear layer's input and the gradient of its output."""
    return input_gradient(gradient.flatten(0, -2).T, rows.flatten(0, -2))


def _prepack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 32)


@functools.cache
def is_available() -> bool:
    """The operators are private to torch, so they are used only where they exist and give the right answer."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    weight, bias, rows = (
        torch.arange(12.0).view(4, 3).T,
        torch.ones(3),
        torch.arange(8.0).view(2, 1, 4),
    )
    try:
        with torch.autocast("cpu", enabled=False):
            return all(
                multiply(rows, w, bias).equal(rows @ weight.T + bias)
                for w in (weight, _prepack(weight))
            )
    except (AttributeError, RuntimeError):
        return False


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return multiply(rows, weight.float(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            input_gradient(gradient, weight) if wanted[0] else None,
            weight_gradient(gradient, rows) if wanted[1] else None,
            gradient.flatten(0, -2).sum(0) if wanted[2] else None,
        )


def _matrix(layer: Any) -> Tensor:
    """(out, in)"""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def is_supported(layer: Any) -> bool:
    if type(layer) not in LINEAR_LAYERS or layer.weight.numel() < _MIN_WEIGHTS:
        return False
    return layer.weight.is_cpu and layer.weight.dtype == torch.float32 and is_available()


def _forward(layer: Any, rows: Tensor) -> Tensor:
    return _Linear.apply(rows, _matrix(layer), layer.bias)


def speed_up_linears(model: PreTrainedModel) -> None:
    """For a model that stays on the CPU in float32."""
    is_frozen = not any(weight.requires_grad for weight in model.parameters())
    embedding = model.get_input_embeddings().weight
    for layer in filter(is_supported, model.modules()):
        layer.forward = functools.partial(_forward, layer)
        # Weights that were published in bf16 and never change are held so, and widened for each product.
        if (
            is_frozen
            and layer.weight is not embedding
            and layer.weight.bfloat16().float().equal(layer.weight)
        ):
            layer.weight.data = layer.weight.bfloat16()


def is_sped_up(layer: nn.Module) -> bool:
    return getattr(layer.forward, "func", None) is _forward


def prepacked_forward(layer: Any) -> Callable[[Tensor], Tensor] | None:
    """The layer's function, without gradient, on a copy of its weight laid out for few rows, or None."""
    return (
        functools.partial(multiply, weight=_prepack(_matrix(layer)), bias=layer.bias)
        if is_supported(layer)
        else None
    )
