"""RMSNorm, the gated MLP and a tied embedding, with backward passes that need less memory."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.kernels.cpu.linear import input_gradient, is_supported, linear, weight_gradient

_GATED_MLP_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        norm = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        scale = (norm.square() / inputs.shape[-1] + epsilon).rsqrt()
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, scale = ctx.saved_tensors
        normed = inputs * scale
        product = grad_output * normed
        # Normalising removes the part of the gradient that points along the input.
        along_input = (product @ weight)[..., None] / inputs.shape[-1]
        grad_inputs = (grad_output * weight).addcmul_(normed, along_input, value=-1).mul_(scale)
        grad_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return grad_inputs, grad_weight, None


class _GatedProjection(torch.autograd.Function):
    """Computes `linear(silu(gate) * up, weight)`, and keeps only `gate` and `up`."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return linear(F.silu(gate).mul_(up), weight.float())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        activated = F.silu(gate)
        grad_product = input_gradient(grad_output, weight)
        grad_weight = None
        if ctx.needs_input_grad[2]:
            grad_weight = weight_gradient(weight, grad_output, activated * up)
        grad_gate = torch.ops.aten.silu_backward(grad_product * up, gate)
        grad_up = grad_product.mul_(activated)
        return grad_gate, grad_up, grad_weight


def _rms_norm(module: Any, inputs: Tensor) -> Tensor:
    return _RMSNorm.apply(inputs.float(), module.weight, module.variance_epsilon)


def _gated_mlp(module: Any, inputs: Tensor) -> Tensor:
    gate = module.gate_proj(inputs)
    up = module.up_proj(inputs)
    return _GatedProjection.apply(gate, up, module.down_proj.weight)


def _tied_embedding(module: Any, tokens: Tensor) -> Tensor:
    """Look tokens up with a sparse gradient, which is added into the output head's dense one."""
    return F.embedding(tokens, module.weight, module.padding_idx, sparse=True)


def fuse_layers(model: PreTrainedModel, matmul_dtype: torch.dtype) -> None:
    """Replace layers of a model that stays on the CPU.

    A layer is recognised by its parts, and replaced only if it gives the same output on a probe.
    """
    embedding: Any = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if type(embedding) is nn.Embedding and is_supported(head) and head.weight is embedding.weight:
        embedding.forward = functools.partial(_tied_embedding, embedding)  # type: ignore[method-assign]
    for module in model.modules():
        if _looks_like_rms_norm(module):
            _replace_if_equal(module, _rms_norm, len(module.weight))
        elif matmul_dtype == torch.float32 and _looks_like_gated_mlp(module):
            _replace_if_equal(module, _gated_mlp, module.down_proj.out_features)


def _looks_like_rms_norm(module: nn.Module) -> bool:
    if not hasattr(module, "variance_epsilon"):
        return False
    # FalconMamba has norms whose weight is an unused buffer, of another width than their input.
    weight = getattr(module, "weight", None)
    return isinstance(weight, nn.Parameter) and weight.ndim == 1


def _looks_like_gated_mlp(module: Any) -> bool:
    if {name for name, _ in module.named_children()} != _GATED_MLP_PARTS:
        return False
    return is_supported(module.down_proj) and module.down_proj.bias is None


@torch.no_grad()
def _replace_if_equal(
    module: nn.Module, forward: Callable[[Any, Tensor], Tensor], width: int
) -> None:
    if len(inspect.signature(module.forward).parameters) != 1:
        return
    # The probe goes from tiny to huge, so that another epsilon or a clamp shows.
    probe = torch.linspace(-1, 2, width) * torch.tensor([1e-3, 1.0, 1e3])[None, :, None]
    try:
        expected = module(probe)
        error = (forward(module, probe) - expected).norm(dim=-1)
    except (TypeError, RuntimeError):  # it takes or gives another shape
        return
    if (error <= 1e-5 * expected.norm(dim=-1)).all():
        module.forward = functools.partial(forward, module)
