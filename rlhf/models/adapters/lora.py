"""LoRA through peft: which layers get an adapter, switching adapters off, and folding them in.

Bare names are never passed on to peft, since they also match vision towers and routers.
"""

import copy
import logging
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlhf.config import schema
from rlhf.errors import UserError
from rlhf.models.adapters.low_rank import read_factors
from rlhf.models.adapters.quantization import Nf4Linear, import_bitsandbytes_quietly, packed_layers
from rlhf.models.loading.stored_names import plain_name
from rlhf.models.structure import has_tied_head, language_modules, path_of

logger = logging.getLogger(__name__)

_MAMBA_FAMILIES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
# By family, the modules on which stock peft could not load an adapter. It refuses Mamba's, which
# fused kernels never call, and it garbles the names of Laguna's as it reads them.
_UNLOADABLE = dict.fromkeys(_MAMBA_FAMILIES, "out_proj") | {"laguna": "shared_experts"}
# The head of a critic or a reward model always learns.
_HEAD_NAMES = ("lm_head", "score")

_PEFT_MODULES = (BaseTunerLayer, AuxiliaryTrainingWrapper)
# This stack of experts holds two projections. As in peft, it gets the rank of both.
_FUSED_EXPERTS = r".*\.gate_up_proj"


@dataclass(frozen=True)
class LoraTargets:
    """What learns in a LoRA run.

    Attributes:
        layers: The paths of the linear layers that get an adapter.
        experts: The paths of the stacks of experts' matrices that get one.
        whole_modules: The paths of the modules that are trained in full.
        trains_tied_head: Whether those include a head that is tied to the embedding.
    """

    layers: list[str]
    experts: list[str]
    whole_modules: list[str]
    trains_tied_head: bool


def find_targets(
    model: PreTrainedModel, config: schema.LoraConfig, resumed: Collection[str] | None = None
) -> LoraTargets:
    """Return the targets in the language model, or refuse names that match nothing.

    Args:
        model: A model, with or without its head.
        config: The config's `model.lora` section.
        resumed: The `adapted_paths` of a checkpoint. A run keeps the targets that it began with,
            even if a later release would choose others.
    """
    modules = language_modules(model)
    all_layers = _adaptable_layers(model, modules)
    all_experts = _expert_stacks(modules)
    layers, experts = _select(config, all_layers, all_experts)
    if resumed is not None:
        linear = [path for path in modules if isinstance(modules[path], (nn.Linear, Conv1D))]
        layers = [path for path in linear if plain_name(path) in resumed]
        experts = [path for path in experts if plain_name(path.rpartition(".")[0]) in resumed]

    whole_modules, trains_tied_head = _whole_modules(model, modules, config.modules_to_save)
    inside_whole = tuple(f"{path}." for path in whole_modules)
    layers = [path for path in layers if not f"{path}.".startswith(inside_whole)]
    experts = [path for path in experts if not path.startswith(inside_whole)]
    if not layers and not experts:
        raise UserError("model.lora.modules_to_save leaves no layer to adapt. Name fewer modules.")
    if experts and config.dora:
        dense = [name for name in _last_names(layers) if not _matching_experts(experts, [name])]
        dense = [name for name in dense if name not in ("gate_proj", "up_proj")]
        raise UserError(
            "model.lora.dora cannot adapt stacked experts. Set it to false, or leave them out "
            f"with 'model.lora.targets=[{','.join(dense)}]'."
        )
    if all_experts and not experts:
        logger.info("The adapter leaves out the routed experts, which stay frozen.")
    return LoraTargets(layers, experts, whole_modules, trains_tied_head)


def _adaptable_layers(model: PreTrainedModel, modules: dict[str, nn.Module]) -> list[str]:
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    unloadable = _UNLOADABLE.get(model.config.model_type)
    paths = []
    for path, module in modules.items():
        if not _is_plain_linear(module) or module is model.get_output_embeddings():
            continue
        # One matrix cannot hold the adapters of the several layers that share it.
        is_shared = any(uses[weight] > 1 for weight in module.parameters())
        if is_shared or unloadable in path.split("."):
            continue
        paths.append(path)
    return paths


def _is_plain_linear(module: nn.Module) -> bool:
    """Whether a module only multiplies by its weight. Some routers derive from `nn.Linear` too."""
    forward = type(module).forward
    if forward in (nn.Linear.forward, Conv1D.forward, Nf4Linear.forward):
        return True
    return type(module).__name__ == "FalconLinear"


def _expert_stacks(modules: dict[str, nn.Module]) -> list[str]:
    return [
        f"{path}.{name}"
        for path, module in modules.items()
        if "Experts" in type(module).__name__
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3
    ]


def _select(
    config: schema.LoraConfig, layers: list[str], experts: list[str]
) -> tuple[list[str], list[str]]:
    names = config.targets if isinstance(config.targets, list) else [config.targets]
    names = list(map(str, names))
    if names == ["all-linear"]:
        return layers, experts
    chosen_experts = _matching_experts(experts, names)
    spellings = [path for stack in chosen_experts for path in _spellings(stack)]
    unknown = [name for name in names if not _matching([*layers, *spellings], [name])]
    if unknown or not names:
        raise UserError(
            f"model.lora.targets: the model has no linear layer {unknown}. "
            f"It has: {', '.join(_last_names([*layers, *experts]))}."
        )
    return _matching(layers, names), chosen_experts


def _spellings(stack: str) -> list[str]:
    """Return the paths that name a stack: its own, its module's, and those of its two halves."""
    module, _, name = stack.rpartition(".")
    if name == "gate_up_proj":
        return [stack, module, f"{module}.gate_proj", f"{module}.up_proj"]
    return [stack, module]


def _matching_experts(experts: list[str], names: list[str]) -> list[str]:
    chosen = []
    for stack in experts:
        own_path, module, *halves = _spellings(stack)
        names_both_halves = len(_matching(halves, names)) == 2
        if _matching([own_path, module], names) or names_both_halves:
            chosen.append(stack)
    return chosen


def _whole_modules(
    model: PreTrainedModel, modules: dict[str, nn.Module], names: list[str]
) -> tuple[list[str], bool]:
    candidates = [
        path
        for path, module in modules.items()
        if path and not isinstance(module, nn.ModuleList) and list(module.parameters())
    ]
    if model.get_output_embeddings() is None:
        names = [name for name in names if name not in _HEAD_NAMES]
    if unknown := [name for name in names if not _matching(candidates, [name])]:
        raise UserError(
            f"model.lora.modules_to_save: the model has no module {unknown} that can learn. "
            f"It has: {', '.join(_last_names(candidates))}."
        )
    paths = _matching(candidates, names)
    if packed := [path for path in paths if packed_layers(modules[path])]:
        raise UserError(
            f"model.lora.modules_to_save: {packed[0]} is stored in 4 bits, and cannot be trained "
            "in full. Leave it out."
        )
    if not paths or not has_tied_head(model):
        return paths, False
    head = model.get_output_embeddings()
    tied = [path_of(model, model.get_input_embeddings()), path_of(model, head)]
    if not set(tied) & set(paths):
        return paths, False
    if head.bias is not None:
        raise UserError(
            "model.lora.modules_to_save: peft cannot train a tied head that has a bias. Leave out "
            "the head and the embedding."
        )
    return list(dict.fromkeys([*paths, *tied])), True


def _matching(paths: Iterable[str], names: list[str]) -> list[str]:
    endings = tuple(f".{name}" for name in names)
    return [path for path in paths if f".{path}".endswith(endings)]


def _last_names(paths: Iterable[str]) -> list[str]:
    names = {path.rpartition(".")[2] for path in paths}
    return sorted(name for name in names if not name.isdigit())


def shortest_names(model: PreTrainedModel, layers: list[str]) -> list[str]:
    """Return the layers' bare names if these match nothing else in the model, or their paths."""
    names = _last_names(layers)
    modules = dict(model.named_modules())
    # In a model with experts, peft reads some bare names as names of experts.
    if _matching(modules, names) == layers and not _expert_stacks(modules):
        return names
    return layers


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
    import_bitsandbytes_quietly()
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
