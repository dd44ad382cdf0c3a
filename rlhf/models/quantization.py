"""Decide how a checkpoint's weights are stored: in 4 bits, or widened to float32."""

import copy
import json
import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PretrainedConfig, PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.nf4 import Nf4Linear, packed_layers
from rlhf.models.trunks import language_model
from rlhf.utils.plugins import require_package

logger = logging.getLogger(__name__)

# An adapter that was trained on 4-bit weights says so in this file.
QUANTIZATION_FILE = "quantization_config.json"
# transformers can widen these formats as it loads them.
_WIDENED_METHODS = ("fp8", "mxfp4", "compressed-tensors")


def stored_quantization(config: PretrainedConfig) -> dict[str, Any]:
    """Return the settings of a checkpoint that is already quantised, or an empty dictionary."""
    for candidate in (config, config.get_text_config()):
        if settings := getattr(candidate, "quantization_config", None):
            return settings
    return {}


def check_quantization(config: PretrainedConfig, wants_nf4: bool, label: str) -> None:
    """Refuse a format that cannot be trained. The `label` names the checkpoint in messages."""
    settings = stored_quantization(config)
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    if wants_nf4 or is_bitsandbytes:
        require_package("bitsandbytes", f"The quantisation of {label}")
    if not settings or settings.get("load_in_4bit"):
        return
    method = settings.get("quant_method")
    if not is_bitsandbytes and method not in _WIDENED_METHODS:
        raise UserError(
            f"{label} is quantised with {method}, which cannot be trained. Name the model that it "
            "was made from, with model.quantization=nf4 if memory is short."
        )
    if wants_nf4:
        raise UserError(
            f"{label} is already quantised with {method}. Leave out model.quantization, or name "
            "the model that it was made from."
        )


def read_settings(path: str, label: str) -> BitsAndBytesConfig:
    """Return the settings in the `QUANTIZATION_FILE` of an adapter."""
    require_package("bitsandbytes", f"The quantisation of {label}")
    return BitsAndBytesConfig.from_dict(json.loads(Path(path).read_bytes()))


def nf4_settings(
    auto_class: Any, config: PretrainedConfig, trust_remote_code: bool
) -> BitsAndBytesConfig:
    """Return QLoRA's settings for the linear layers of the language model, and for no others."""
    with torch.device("meta"):
        model = auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=_paths_outside(model, language_model(model)),
    )


def _paths_outside(model: nn.Module, trunk: nn.Module) -> list[str]:
    """Return the paths of the largest modules that hold no part of the trunk."""
    paths = []
    for name, child in model.named_children():
        if trunk not in set(child.modules()):
            paths.append(name)
        elif child is not trunk:
            paths += [f"{name}.{path}" for path in _paths_outside(child, trunk)]
    return paths


def loading_options(config: PretrainedConfig, nf4: BitsAndBytesConfig | None) -> dict[str, Any]:
    """Return the arguments of `from_pretrained`, and have the config ask for widened weights."""
    settings = stored_quantization(config)
    if settings.get("quant_method") in _WIDENED_METHODS:
        settings["dequantize"] = True
    # On the CPU, every machine rounds a weight to the same 4 bits.
    if settings:
        return {"device_map": {"": "cpu"}}
    if nf4 is not None:
        return {"device_map": {"": "cpu"}, "quantization_config": nf4}
    return {}


def adopt_quantized(model: PreTrainedModel, stored: dict[str, Any], label: str) -> None:
    """Turn what transformers has loaded into a float32 model, with our layers for 4-bit weights.

    `stored` is the checkpoint's `stored_quantization`.
    """
    if getattr(model, "is_loaded_in_4bit", False):
        _replace_4_bit_layers(model)
        _report_packing(model, label)
    elif stored:
        if stored.get("load_in_8bit"):
            model.dequantize(torch.float32)
        logger.warning(
            "%s is quantised with %s. It is widened to float32, and an export is not quantised.",
            label,
            stored.get("quant_method"),
        )
    else:
        return
    marks = ("hf_quantizer", "is_quantized", "is_loaded_in_4bit", "is_loaded_in_8bit")
    for owner in (model, model.config, model.config.get_text_config()):
        for name in (*marks, "quantization_config", "quantization_method", "hf_device_map"):
            vars(owner).pop(name, None)
    # Saving must not turn the weights back into the stored format.
    model._weight_conversions = None
    model.float()


def _replace_4_bit_layers(model: PreTrainedModel) -> None:
    from bitsandbytes.nn import Linear4bit

    for path, layer in list(model.named_modules()):
        if isinstance(layer, Linear4bit):
            model.set_submodule(path, Nf4Linear(layer))


def _report_packing(model: PreTrainedModel, label: str) -> None:
    layers = packed_layers(model).values()
    packed_count = sum(layer.in_features * layer.out_features for layer in layers)
    packed_bytes = sum(layer.packed.nbytes for layer in layers)
    logger.info(
        "%s: %.1fM weights are in 4 bits, at %.2f of their size in bf16. The other %.1fM, such as "
        "embeddings and stacked experts, are not.",
        label,
        packed_count / 1e6,
        packed_bytes / max(2 * packed_count, 1),
        sum(weight.numel() for weight in model.parameters()) / 1e6,
    )
