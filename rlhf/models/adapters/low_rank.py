"""The arithmetic of an adapter on plain tensors, apart from the layer of peft that trains it.

An adapter's `factors` are `down` (rank, in) and `up` (out, rank), with the scaling in `up`. DoRA
adds a third, `stretch` (out,): each row of the adapted weight is multiplied by 1 + stretch. Unlike
that factor itself, which is close to 1, it survives rounding to 16 bits.
"""

import zlib
from typing import Any

import torch
from torch import Tensor

from rlhf.distributed.tensors import full_tensor

ADAPTER = "default"

Factors = tuple[Tensor, ...]


@torch.no_grad()
def read_factors(layer: Any) -> Factors:
    """Return the factors of peft's linear layer. If it is sharded, every rank must call this."""
    down = full_tensor(layer.lora_A[ADAPTER].weight)
    up = full_tensor(layer.lora_B[ADAPTER].weight) * layer.scaling[ADAPTER]
    if not layer.use_dora[ADAPTER]:
        return down, up
    weight = full_tensor(layer.get_base_layer().weight)
    if layer.fan_in_fan_out:
        weight = weight.T
    norms = merge_factors(weight, (down, up)).norm(dim=1)
    magnitudes = full_tensor(layer.lora_magnitude_vector[ADAPTER].weight)
    return down, up, magnitudes / norms - 1


def merge_factors(weight: Tensor, factors: Factors) -> Tensor:
    """Return a weight (out, in) with an adapter folded in."""
    down, up, *stretch = factors
    merged = weight + up @ down
    if stretch:
        merged = merged + stretch[0][:, None] * merged
    return merged


def round_without_bias(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Round each number up or down by chance, so that on average it stays the same.

    Rounding to the nearest would undo every update of less than half a step of `dtype`. The
    chances are drawn from `name`, so all ranks and all steps round a weight alike.
    """
    nearest = weight.to(dtype)
    if dtype == weight.dtype:
        return nearest
    error = weight - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    chances = torch.rand(weight.shape, generator=generator, device=weight.device)
    return torch.where(chances * (other - nearest).abs() < error.abs(), other, nearest)


def apply_factors(factors: Factors, inputs: Tensor, output: Tensor, bias: Tensor | None) -> Tensor:
    """Turn a linear layer's `output` for some `inputs` into what it gives with an adapter."""
    down, up, *stretch = factors
    output = output + inputs @ down.T @ up.T
    if stretch:
        product = output if bias is None else output - bias
        output = output + (stretch[0] * product).to(output.dtype)
    return output


def experts_delta(wrapper: Any) -> Tensor:
    """Return what an adapter adds to a stack of experts' matrices, in the shape of that stack.

    If it is sharded, every rank must call this.
    """
    down = full_tensor(wrapper.lora_A[ADAPTER].weight).unflatten(0, (wrapper.num_experts, -1))
    up = full_tensor(wrapper.lora_B[ADAPTER].weight).unflatten(1, (-1, wrapper.num_experts))
    delta = torch.einsum("ore,eri->eoi", up * wrapper.scaling[ADAPTER], down)
    if getattr(wrapper.get_base_layer(), "is_transposed", False):
        return delta.mT
    return delta
