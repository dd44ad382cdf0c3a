"""A model and a tokenizer that the caller has already loaded.

A run always starts from files, so that it can be resumed, evaluated and exported by another
process. A model that equals the checkpoint it was loaded from is named by that checkpoint. Any
other is saved in the run folder.
"""

import copy
import logging
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.checkpoint.formats import saved_steps
from rlhf.checkpoint.run_folder import RunFolder
from rlhf.errors import UserError
from rlhf.models.loading import Pretrained
from rlhf.models.multimodal import is_multimodal
from rlhf.utils.files import new_folder

logger = logging.getLogger(__name__)

# These entries of a config tell how it was loaded, and do not change what the model computes.
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")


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
