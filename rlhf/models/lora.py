"""LoRA through peft: adding it, switching it off, and folding it into the weights."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.config import schema
from rlhf.distributed.world import full_tensor
from rlhf.errors import UserError
from rlhf.kernels.cpu.linear import LINEAR_LAYERS

ADAPTER = "default"


def add_lora(model: PreTrainedModel, options: schema.LoraConfig, seed: int) -> LoraConfig:
    """Freeze `model` and give it adapters, in place."""
    head = model.get_output_embeddings()
    linear = [
        name
        for name, module in model.named_modules()
        if isinstance(module, LINEAR_LAYERS) and module is not head
    ]
    kinds = sorted({name.rpartition(".")[2] for name in linear})
    asked = options.targets if isinstance(options.targets, list) else [options.targets]
    targets = kinds if asked == ["all-linear"] else [str(target) for target in asked]
    unknown = [
        target
        for target in targets
        if not any(f".{name}".endswith(f".{target}") for name in linear)
    ]
    if unknown or not targets:
        raise UserError(
            f"model.lora.targets: the model has no linear layer {unknown}. It has: {', '.join(kinds)}."
        )
    config = LoraConfig(
        r=options.rank, lora_alpha=options.alpha or 2 * options.rank, target_modules=targets
    )
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(config, model)
    model.eval()
    return config


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Scales them to 0. peft's own switch flips `requires_grad`, which sharded parameters do not take."""
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.set_scale(ADAPTER, 0.0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER, 1.0)


def adapter_factors(module: nn.Module) -> tuple[Tensor, Tensor] | None:
    """Collective when sharded: (rank, in) and (out, rank), whose product a layer's adapter adds to its weight."""
    if not isinstance(module, LoraLayer):
        return None
    return full_tensor(module.lora_A[ADAPTER].weight), full_tensor(
        module.lora_B[ADAPTER].weight
    ) * module.scaling[ADAPTER]


def base_parameter(module: nn.Module, name: str) -> Tensor:
    """Collective when sharded: a whole parameter of a layer, without its adapter."""
    return full_tensor(
        getattr(module.get_base_layer() if isinstance(module, LoraLayer) else module, name)
    )


def merged_parameter(module: nn.Module, name: str) -> Tensor:
    """Collective when sharded: a whole parameter of a layer with its adapter folded in. The layer is unchanged."""
    base = base_parameter(module, name)
    if name != "weight" or (factors := adapter_factors(module)) is None:
        return base
    delta = factors[1] @ factors[0]
    return base + (delta.T if module.fan_in_fan_out else delta)
