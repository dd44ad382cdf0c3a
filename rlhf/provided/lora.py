"""Say a `peft.LoraConfig` in the keys of `model.lora`."""

import copy
import logging
import warnings
from dataclasses import fields
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer

from rlhf.errors import UserError, first_line
from rlhf.models.loading import Pretrained

logger = logging.getLogger(__name__)

_TRANSLATED = ("r", "lora_alpha", "use_dora", "use_rslora", "modules_to_save", "lora_dropout")
_LAYER_FILTERS = ("exclude_modules", "layers_to_transform", "layers_pattern")
# These describe an adapter, and change nothing in how it is trained.
_DESCRIPTIVE = (
    "task_type",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "auto_mapping",
    "fan_in_fan_out",
    "peft_version",
    "runtime_config",
)


def lora_keys(peft_config: Any) -> dict[str, Any]:
    """Return the config's values for all but the layers to adapt, or refuse what we cannot do."""
    if type(peft_config) is not LoraConfig:
        raise UserError(
            f"peft_config must be a peft.LoraConfig, and not a {type(peft_config).__name__}."
        )
    defaults = LoraConfig()
    handled = (*_TRANSLATED, *_LAYER_FILTERS, *_DESCRIPTIVE, "target_modules")
    for field in fields(defaults):
        value = getattr(peft_config, field.name)
        if field.name not in handled and value != getattr(defaults, field.name):
            raise UserError(f"peft_config.{field.name}={value} is not supported. Leave it out.")
    if peft_config.lora_dropout:
        logger.warning(
            "peft_config.lora_dropout is ignored. Dropout is always off, so that the policy which "
            "is trained is the one that sampled."
        )
    return {
        "model.lora.rank": peft_config.r,
        "model.lora.alpha": float(peft_config.lora_alpha),
        "model.lora.dora": peft_config.use_dora,
        "model.lora.rslora": peft_config.use_rslora,
        "model.lora.modules_to_save": list(peft_config.modules_to_save or ()),
    }


def lora_targets(peft_config: LoraConfig, source: Pretrained) -> str | list[str]:
    """Return `model.lora.targets`: the layers of `source` to which peft would add adapters."""
    targets = peft_config.target_modules
    has_filter = any(getattr(peft_config, name) is not None for name in _LAYER_FILTERS)
    if not has_filter and targets == "all-linear":
        return "all-linear"
    if not has_filter and isinstance(targets, set | list | tuple):
        return sorted(targets)

    # A pattern, a filter or the family's default is left to peft, on a model without weights.
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = source.policy_class.from_config(
            copy.deepcopy(source.config), trust_remote_code=source.trust_remote_code
        )
        all_paths = [path for path, _ in model.named_modules()]
        try:
            inject_adapter_in_model(copy.deepcopy(peft_config), model)
        except ValueError as error:
            raise UserError(f"peft_config does not fit the model: {first_line(error)}") from error
    paths = [path for path, module in model.named_modules() if isinstance(module, LoraLayer)]
    names = sorted({path.rpartition(".")[2] for path in paths})
    if paths == [path for path in all_paths if path.rpartition(".")[2] in names]:
        return names
    return paths
