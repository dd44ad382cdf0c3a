"""RMSNorm, the gated MLP and a tied embedding, with backward passes that need less memory than autograd's own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.kernels.cpu.linear import input_gradient, is_supported, multiply, weight_gradient


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (
            torch.linalg.vector_norm(rows, dim=-1, keepdim=True).square() / rows.shape[-1] + epsilon
        ).rsqrt()
        ctx.save_for_backward(rows, weight, scale)
        return (rows * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, scale = ctx.saved_tensors
        normed = rows * scale
        product = gradient * normed
        along_normed = (product @ weight)[..., None] / rows.shape[-1]
        return (
            (gradient * weight).addcmul_(normed, along_normed, value=-1).mul_(scale),
            product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None,
            None,
        )


class _GatedProjection(torch.autograd.Function):
    """linear(silu(gate) * up, weight)"""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return multiply(F.silu(gate).mul_(up), weight.float())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        opening, inner = F.silu(gate), input_gradient(gradient, weight)
        of_weight = weight_gradient(gradient, opening * up) if ctx.needs_input_grad[2] else None
        return torch.ops.aten.silu_backward(inner * up, gate), inner.mul_(opening), of_weight


def _norm(module: Any, rows: Tensor) -> Tensor:
    return _RMSNorm.apply(rows, module.weight, module.variance_epsilon)


def _gated_mlp(module: Any, rows: Tensor) -> Tensor:
    return _GatedProjection.apply(
        module.gate_proj(rows), module.up_proj(rows), module.down_proj.weight
    )


def _tied_lookup(module: Any, tokens: Tensor) -> Tensor:
    """Its sparse gradient is added into the head's dense one, where a second dense one would be nearly all zeros."""
    return F.embedding(tokens, module.weight, module.padding_idx, sparse=True)


def fuse_layers(model: PreTrainedModel) -> None:
    """For a float32 model that stays on the CPU. A module is known by its parts, then checked on a probe."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if type(embedding) is nn.Embedding and is_supported(head) and head.weight is embedding.weight:
        embedding.forward = functools.partial(_tied_lookup, embedding)  # type: ignore[method-assign]
    for module in model.modules():
        if (
            hasattr(module, "variance_epsilon")
            and getattr(module, "weight", torch.empty(())).ndim == 1
        ):
            _replace_forward(module, _norm, len(module.get_parameter("weight")))
        elif set(dict(module.named_children())) == {"gate_proj", "up_proj", "down_proj", "act_fn"}:
            projection: Any = module.down_proj
            if is_supported(projection) and projection.bias is None:
                _replace_forward(module, _gated_mlp, projection.out_features)


@torch.no_grad()
def _replace_forward(
    module: nn.Module, forward: Callable[[Any, Tensor], Tensor], width: int
) -> None:
    if len(inspect.signature(module.forward).parameters) != 1:
        return
    # From tiny to huge, so that an epsilon or a clamp shows.
    probe = torch.linspace(-1, 2, width) * torch.tensor([1e-3, 1.0, 1e3])[None, :, None]
    try:
        expected = module(probe)
        error = (forward(module, probe) - expected).norm(dim=-1)
    except (TypeError, RuntimeError):  # it takes or gives another shape
        return
    if (error <= 1e-5 * expected.norm(dim=-1)).all():
        module.forward = functools.partial(forward, module)
