"""Weights in 4 bits: reading them, and computing with them beneath an adapter."""

import copy
import importlib
import json
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PretrainedConfig, PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.adapters.low_rank import Factors, apply_factors, merge_factors
from rlhf.models.structure import language_model
from rlhf.utils.plugins import require_package

logger = logging.getLogger(__name__)

# An adapter that was trained on 4-bit weights says so in this file.
QUANTIZATION_FILE = "quantization_config.json"
# transformers can widen these formats as it loads them.
_WIDENED_METHODS = ("fp8", "mxfp4", "compressed-tensors")


class PackedWeight:
    """A weight in 4 bits. Every copy of a model shares it, so it is on the device just once.

    Attributes:
        codes: Two numbers in each byte.
        state: The scales that bitsandbytes needs to read them.
        adapters: The adapters of earlier runs. Folded into 4 bits, they would round away.
    """

    def __init__(self, codes: Tensor, state: Any) -> None:
        self.codes = codes
        self.state = state
        self.adapters: list[Factors] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        return self

    @property
    def nbytes(self) -> int:
        """The size of the codes and their scales."""
        nbytes = self.codes.nbytes + self.state.absmax.nbytes
        if self.state.nested:
            nbytes += self.state.state2.absmax.nbytes
        return nbytes

    def move_to(self, device: torch.device) -> None:
        """Move to a device in place."""
        self.codes = self.codes.to(device)
        self.state.to(device)
        self.adapters = [tuple(part.to(device) for part in factors) for factors in self.adapters]


class Nf4Linear(nn.Linear):
    """Takes the place of bitsandbytes' `Linear4bit`, with the same results.

    That layer cannot serve us. In evaluation mode, in which our models train, it repacks its
    weight on some CPUs for a kernel that has no backward pass. And its weight looks like a
    parameter, which sampling, exports and precision would each have to treat apart.
    """

    def __init__(self, layer: Any) -> None:
        import bitsandbytes

        nn.Module.__init__(self)
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.register_parameter("bias", layer.bias)
        self.packed = PackedWeight(layer.weight.data, layer.weight.quant_state)
        self._matmul = bitsandbytes.matmul_4bit
        self._dequantize = bitsandbytes.functional.dequantize_4bit

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The weight (out, in) in float32. It is unpacked anew each time."""
        weight = self._dequantize(self.packed.codes, self.packed.state).float()
        with torch.autocast(weight.device.type, enabled=False):
            for factors in self.packed.adapters:
                weight = merge_factors(weight, factors)
        return weight

    def forward(self, inputs: Tensor) -> Tensor:
        device_type = inputs.device.type
        if torch.is_autocast_enabled(device_type):  # autocast does not know this kernel
            inputs = inputs.to(torch.get_autocast_dtype(device_type))
        bias = None if self.bias is None else self.bias.to(inputs.dtype)
        output = self._matmul(inputs, self.packed.codes, self.packed.state, bias=bias)
        for factors in self.packed.adapters:
            output = apply_factors(factors, inputs, output, bias)
        return output

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Nf4Linear":
        """Follow `to(device)`, which by itself moves only parameters and buffers."""
        self.packed.move_to(fn(self.packed.codes.new_empty(0)).device)
        return super()._apply(fn, recurse)


def packed_layers(model: nn.Module) -> dict[str, Nf4Linear]:
    """Return the model's 4-bit layers by path."""
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, Nf4Linear)}


def widen_layers(model: nn.Module, label: str) -> None:
    """Replace the 4-bit layers with plain ones that give the same results, and can learn."""
    layers = packed_layers(model)
    if layers:
        logger.info("The 4-bit weights of %s are widened to float32.", label)
    for path, layer in layers.items():
        plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        plain.weight = nn.Parameter(layer.weight)
        plain.bias = layer.bias
        model.set_submodule(path, plain)


def stored_quantization(config: PretrainedConfig) -> dict[str, Any]:
    """Return the settings of a checkpoint that is already quantised, or an empty dictionary."""
    for candidate in (config, config.get_text_config()):
        if settings := getattr(candidate, "quantization_config", None):
            return settings
    return {}


def import_bitsandbytes_quietly() -> None:
    """Import it if it is installed, before peft does so for any adapter at all.

    On some CPUs its import asks the hub for code through `kernels`, and advises trusting that. If
    its own library did not load, it says so again when it is used.
    """
    if "bitsandbytes" in sys.modules:
        return
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    its_logger = logging.getLogger("bitsandbytes")
    level = its_logger.level
    its_logger.setLevel(logging.CRITICAL)
    try:
        with suppress(ImportError):
            importlib.import_module("bitsandbytes")
    finally:
        its_logger.setLevel(level)
        del modules["kernels"]
        if kernels is not None:
            modules["kernels"] = kernels


def check_quantization(config: PretrainedConfig, wants_nf4: bool, label: str) -> None:
    """Refuse a format that cannot be trained. The `label` names the checkpoint in messages."""
    settings = stored_quantization(config)
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    if wants_nf4 or is_bitsandbytes:
        require_package("bitsandbytes", f"The quantisation of {label}")
        import_bitsandbytes_quietly()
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
    import_bitsandbytes_quietly()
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
