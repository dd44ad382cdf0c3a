"""Add LoRA adapters through peft, switch them off to get the reference, and fold them in."""

import copy
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from transformers import PreTrainedModel

from rlhf.config import schema
from rlhf.models.lora_targets import find_targets, shortest_names
from rlhf.models.low_rank import read_factors
from rlhf.models.nf4 import Nf4Linear

_PEFT_MODULES = (BaseTunerLayer, AuxiliaryTrainingWrapper)
# This stack of experts holds two projections. As in peft, it gets the rank of both.
_FUSED_EXPERTS = r".*\.gate_up_proj"


def add_lora(
    model: PreTrainedModel,
    config: schema.LoraConfig,
    seed: int,
    resumed: Collection[str] | None = None,
) -> LoraConfig:
    """Freeze the model and give it adapters, in place. Return their settings in peft's form.

    See `find_targets` for `resumed`.
    """
    targets = find_targets(model, config, resumed)
    peft_config = LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        target_modules=shortest_names(model, targets.layers),
        target_parameters=targets.experts or None,
        use_dora=config.dora,
        use_rslora=config.rslora,
        modules_to_save=targets.whole_modules or None,
        ensure_weight_tying=targets.trains_tied_head,
    )
    if any(path.endswith(".gate_up_proj") for path in targets.experts):
        peft_config.rank_pattern = {_FUSED_EXPERTS: 2 * peft_config.r}
        peft_config.alpha_pattern = {_FUSED_EXPERTS: 2 * peft_config.lora_alpha}
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
        torch.default_generator.manual_seed(seed)
        # peft shortens the paths in the config that it is given, which changes what they match.
        inject_adapter_in_model(copy.deepcopy(peft_config), model)
    model.eval()
    return peft_config


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[nn.Module]:
    """Bypass the adapters, so that the model gives the outputs that it started with.

    The public switch of peft also flips `requires_grad`, which sharded parameters do not allow.
    """
    layers = [module for module in model.modules() if isinstance(module, _PEFT_MODULES)]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield model
    finally:
        for layer in layers:
            layer._disable_adapters = False


def merge_adapters(model: nn.Module) -> None:
    """Fold every adapter into the weights of an unsharded model, and remove peft's modules."""
    vars(model).pop("peft_config", None)
    for name, child in list(model.named_children()):
        if isinstance(child, _PEFT_MODULES):
            setattr(model, name, _merged_module(child))
        else:
            merge_adapters(child)


def _merged_module(wrapper: Any) -> nn.Module:
    if hasattr(wrapper, "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(
            merge=True, safe_merge=False, adapter_names=None
        )
    layer = wrapper.get_base_layer()
    if not isinstance(layer, Nf4Linear):
        wrapper.merge()
    elif isinstance(wrapper, LoraLayer):
        layer.packed.adapters.append(read_factors(wrapper))
    else:
        raise NotImplementedError("only a LoRA adapter can lie on 4-bit weights")
    return layer
