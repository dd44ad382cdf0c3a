"""Complete the config of `rlhf.fit` for a model, a tokenizer or an adapter given as an object."""

import copy
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.checkpoint.formats import saved_steps
from rlhf.checkpoint.run_folder import RunFolder
from rlhf.config.keys import with_changes
from rlhf.config.schema import Config
from rlhf.data.given import read_splits
from rlhf.distributed.world import World
from rlhf.errors import UserError, first_line
from rlhf.models.adapters.quantization import import_bitsandbytes_quietly
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.loading.trained import open_policy
from rlhf.models.structure import is_multimodal
from rlhf.run.given import Given
from rlhf.run.settle import settle_training
from rlhf.utils import files
from rlhf.utils.files import new_folder

logger = logging.getLogger(__name__)

# Their hooks place or watch a model, and do not change what it computes.
_HOOKING_LIBRARIES = ("transformers", "accelerate", "peft", "torch")
# These entries of a config tell how it was loaded, and do not change what the model computes.
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")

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


@contextmanager
def settled(given: Given, config: Config, world: World) -> Iterator[tuple[Config, dict[str, Any]]]:
    """Yield the config that trains on the objects, and those. Every rank must call this."""
    objects = dict(given.objects)
    config = settle_training(config, world)
    with ExitStack() as resources:
        with world.propagate_errors():
            for name in objects.keys() & {"python:dataset", "python:stream"}:
                objects[name] = read_splits(objects[name], config)
        if config.run.dry:
            folder = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        else:
            folder = Path(str(config.run.dir)).absolute()

        had_base = (folder / "base").exists()
        changes = world.on_main(lambda: _store_objects(given, config, folder))
        if world.is_main and not had_base and changes.get("model.name") == str(folder / "base"):
            written = [file.name for file in (folder / "base").iterdir()]
            resources.callback(_discard_unused_copy, folder, written)
        changes["run.callbacks"] = [*config.run.callbacks, *given.callbacks]
        config = with_changes(config, changes)
        if given.peft_config is not None:
            with world.propagate_errors():
                targets = lora_targets(given.peft_config, open_policy(config.model, None))
            config = with_changes(config, {"model.lora.targets": targets})
        yield config, objects


def _store_objects(given: Given, config: Config, folder: Path) -> dict[str, object]:
    """Return the names that take the place of `python:model` and `python:tokenizer`."""
    options = config.model
    changes: dict[str, object] = {}
    if "python:model" in given.objects:
        if options.name != "python:model":
            raise UserError("Give the model as an argument or as model.name, not both.")
        has_tokenizer = options.tokenizer is not None
        changes["model.name"] = store_model(
            given.objects["python:model"], has_tokenizer, folder, options.trust_remote_code
        )
    if "python:tokenizer" in given.objects:
        changes["model.tokenizer"] = store_tokenizer(given.objects["python:tokenizer"], folder)
    return changes


def _discard_unused_copy(folder: Path, written: list[str]) -> None:
    """A run that was refused before it began must not leave a whole model behind."""
    if not (folder / "config.yaml").exists():
        files.remove(folder / "base", written)


def store_model(model: Any, has_tokenizer: bool, run: Path, trust_remote_code: bool) -> str:
    """Return the name under which the model can be loaded, and save it if need be."""
    if isinstance(model, PeftModel):
        model = copy.deepcopy(model).merge_and_unload()
    _check_can_be_stored(model)
    source = model.name_or_path
    if source and _equals_stored(model, source, trust_remote_code):
        return str(source)

    folder = run / "base"
    if folder.exists() and _equals_stored(model, str(folder), trust_remote_code):
        return str(folder)
    if not source and not has_tokenizer:
        raise UserError("The model was not loaded from anywhere, so pass its tokenizer too.")
    with closing(RunFolder(run)) as run_folder:
        if saved_steps(run) or (run / "final").exists():
            raise UserError(
                f"The model is not the one that the run in {run} began with. Pass that one to "
                "resume, or choose a new run.dir."
            )
        if folder.exists():
            run_folder.set_aside([folder], "the model that it was given before")
        logger.info("The model differs from any saved one, so a copy goes to %s.", folder)
        with new_folder(folder) as partial:
            _shallow_copy(model).save_pretrained(partial)
            if source and (is_multimodal(model.config) or not has_tokenizer):
                original = Pretrained(source, "model.name_or_path", trust_remote_code)
                original.save_processor(partial, original.tokenizer())
    return str(folder)


def store_tokenizer(tokenizer: Any, run: Path) -> str:
    """Save the tokenizer in the run folder, and return where it is."""
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise UserError(
            f"tokenizer must be one of transformers, and not a {type(tokenizer).__name__}. Of a "
            "processor, pass its .tokenizer."
        )
    folder = run / "tokenizer"
    with closing(RunFolder(run)) as run_folder:
        is_stored = (folder / "tokenizer_config.json").exists()
        if is_stored and _is_same_tokenizer(tokenizer, type(tokenizer).from_pretrained(folder)):
            return str(folder)
        if folder.exists() and (saved_steps(run) or (run / "final").exists()):
            raise UserError(
                f"The tokenizer is not the one that the run in {run} began with. Pass that one "
                "to resume, or choose a new run.dir."
            )
        if folder.exists():
            run_folder.set_aside([folder], "the tokenizer that it was given before")
        with new_folder(folder) as partial:
            tokenizer.save_pretrained(partial)
    return str(folder)


def _check_can_be_stored(model: Any) -> None:
    is_stock = type(model).__module__.startswith(("transformers.", "transformers_modules."))
    if not (isinstance(model, PreTrainedModel) and is_stock):
        raise UserError(
            f"model must be a name, or a model of transformers or peft. A {type(model).__name__} "
            "could not be loaded again from its weights."
        )
    if getattr(model, "is_quantized", False):
        raise UserError(
            "A model that is already quantised cannot be copied. Pass its name, with "
            '{"model.quantization": "nf4"} among the overrides.'
        )
    if getattr(model, "_hf_peft_config_loaded", False):
        raise UserError(
            "The model has an adapter loaded into it. Pass the adapter's folder as model, or a "
            "peft.PeftModel."
        )
    if any(weight.is_meta for weight in model.parameters()):
        raise UserError("Some of the model's weights are not loaded. Pass its name instead.")
    for path, module in model.named_modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        for code in filter(None, [*hooks, vars(module).get("forward")]):
            home = getattr(getattr(code, "func", code), "__module__", None) or ""
            if home.partition(".")[0] not in _HOOKING_LIBRARIES:
                raise UserError(
                    f"The model's {path or 'root'} has a hook or a patched forward from {home}. "
                    "Training loads the model again from its weights, and would go without it. "
                    "Remove it."
                )


def _equals_stored(model: PreTrainedModel, name: str, trust_remote_code: bool) -> bool:
    """Whether loading `name` gives the same settings and weights. It reads no pickle or hub."""
    try:
        stored = type(model).from_pretrained(
            name,
            dtype="auto",
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=trust_remote_code,
        )
    except (OSError, ValueError, RuntimeError):
        return False
    weights = model.state_dict()
    stored_weights = stored.state_dict()
    if _settings(model) != _settings(stored) or weights.keys() != stored_weights.keys():
        return False
    return all(
        torch.equal(weight.cpu().float(), stored_weights[key].float())
        for key, weight in weights.items()
    )


def _settings(model: PreTrainedModel) -> dict[str, Any]:
    settings = {key: v for key, v in model.config.to_dict().items() if key not in _INCIDENTAL}
    if model.can_generate():
        settings["generation_eos"] = model.generation_config.eos_token_id
    return settings


def _shallow_copy(model: PreTrainedModel) -> PreTrainedModel:
    """Copy all but the weights, since saving a model writes to its config."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def _is_same_tokenizer(first: PreTrainedTokenizerBase, second: PreTrainedTokenizerBase) -> bool:
    attributes = ("chat_template", "bos_token", "eos_token")
    has_same_settings = all(getattr(first, name) == getattr(second, name) for name in attributes)
    return has_same_settings and first.get_vocab() == second.get_vocab()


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
        import_bitsandbytes_quietly()
        try:
            inject_adapter_in_model(copy.deepcopy(peft_config), model)
        except ValueError as error:
            raise UserError(f"peft_config does not fit the model: {first_line(error)}") from error
    paths = [path for path, module in model.named_modules() if isinstance(module, LoraLayer)]
    names = sorted({path.rpartition(".")[2] for path in paths})
    if paths == [path for path in all_paths if path.rpartition(".")[2] in names]:
        return names
    return paths
