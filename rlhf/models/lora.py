"""Add LoRA adapters through peft, and switch them off to get the reference."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel

from rlhf.config import schema
from rlhf.errors import UserError
from rlhf.kernels.cpu.linear import LINEAR_LAYERS

ADAPTER = "default"


def add_lora(model: PreTrainedModel, config: schema.LoraConfig, seed: int) -> LoraConfig:
    """Freeze the model and give it adapters, in place. Return their settings in peft's form."""
    peft_config = LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        target_modules=_target_names(model, config),
    )
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(peft_config, model)
    model.eval()
    return peft_config


def _target_names(model: PreTrainedModel, config: schema.LoraConfig) -> list[str]:
    head = model.get_output_embeddings()
    paths = [
        path
        for path, module in model.named_modules()
        if isinstance(module, LINEAR_LAYERS) and module is not head
    ]
    layer_names = sorted({path.rpartition(".")[2] for path in paths})
    requested = config.targets if isinstance(config.targets, list) else [config.targets]
    targets = layer_names if requested == ["all-linear"] else list(map(str, requested))
    unknown = [
        target for target in targets if not any(f".{path}".endswith(f".{target}") for path in paths)
    ]
    if unknown or not targets:
        raise UserError(
            f"model.lora.targets: the model has no linear layer {unknown}. "
            f"It has: {', '.join(layer_names)}."
        )
    return targets


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[nn.Module]:
    """Scale the adapters to 0, so that the model gives the outputs that it started with.

    The switch of peft flips `requires_grad` instead, which sharded parameters do not allow.
    """
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.set_scale(ADAPTER, 0.0)
    try:
        yield model
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER, 1.0)
