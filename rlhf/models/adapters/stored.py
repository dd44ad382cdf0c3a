"""Fold a PEFT adapter from disk into its base model, and account for each of its tensors."""

import copy
import logging
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import torch
from peft import PeftConfig, get_peft_model, set_peft_model_state_dict
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.adapters.lora import merge_adapters
from rlhf.models.adapters.quantization import import_bitsandbytes_quietly
from rlhf.models.loading.stored_weights import fingerprint_of_files
from rlhf.models.structure import has_tied_head, is_multimodal, language_model

logger = logging.getLogger(__name__)

ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Under this key, the file of an adapter of ours has the `fingerprint_of_files` of its base.
BASE_FINGERPRINT = "rlhf_base"
_EMBEDDINGS = ("embed_tokens", "wte", "embed_in", "word_embeddings", "embeddings")
_OUTPUT_HEADS = ("lm_head", "embed_out")


class StoredAdapter:
    """An adapter's files. Making one reads the shapes of its tensors, and no values.

    Args:
        config: Its `adapter_config.json`.
        weights_path: Its safetensors file.
        label: Names it in messages.
    """

    def __init__(self, config: PeftConfig, weights_path: str, label: str) -> None:
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise UserError(
                f"{label} is an adapter that cannot be folded into its model's weights. "
                "Name a LoRA adapter or a whole model."
            )
        self.config = config
        self._weights_path = weights_path
        self._label = label
        with safe_open(weights_path, "pt") as file:
            self._shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            self._base_fingerprint = (file.metadata() or {}).get(BASE_FINGERPRINT)

    @property
    def num_labels(self) -> int | None:
        """The number of outputs of the score head that it brings, if any."""
        return self._rows_of(("score", "classifier"))

    @property
    def vocabulary_size(self) -> int | None:
        """The number of rows of the embedding that it brings, if any."""
        return self._rows_of(_EMBEDDINGS)

    def check_base(self, find_files: Callable[[], list[str]]) -> None:
        """Refuse a base whose weights are not those that the adapter was trained on."""
        if self._base_fingerprint and self._base_fingerprint != fingerprint_of_files(find_files()):
            raise UserError(
                f"{self._label} was trained on other weights than "
                f"{self.config.base_model_name_or_path} now holds. Name the model that it began "
                "from as --base to rlhf export and rlhf chat. If that was the final/ of a run that "
                "has gone on, look in that run's set-aside/."
            )

    def attach(self, model: PreTrainedModel, drop_head: bool) -> "AttachedAdapter":
        """Put the adapter on a model. With `drop_head`, the head that it was made for is gone."""
        config = copy.deepcopy(self.config)
        tensors = load_file(self._weights_path)
        if drop_head:
            config.task_type = None
            tensors = {name: tensors[name] for name in tensors if not _is_in(name, _OUTPUT_HEADS)}
        self._fit_vocabulary(model)
        import_bitsandbytes_quietly()
        attached = AttachedAdapter(model, self._is_for_text_class(model))
        try:
            with warnings.catch_warnings(), torch.random.fork_rng([]):
                warnings.simplefilter("ignore")  # what matters among them is reported below
                torch.default_generator.manual_seed(0)  # a weight that it lacks is fingerprinted
                adapted = get_peft_model(attached.target, config)
                report = set_peft_model_state_dict(adapted, tensors)
        except (KeyError, RuntimeError, ValueError) as error:
            raise self._misfit(textwrap.shorten(str(error), 400)) from error

        # With a resized embedding, peft writes the tensors of its wrappers under several names.
        wrappers = tuple(
            f"{path}."
            for path, module in adapted.named_modules()
            if isinstance(module, AuxiliaryTrainingWrapper)
        )
        if unused := [name for name in report.unexpected_keys if not name.startswith(wrappers)]:
            raise self._misfit(f"the model has no place for {min(unused)}")
        self._check_missing(adapted, set(report.missing_keys))
        return attached

    def _check_missing(self, adapted: nn.Module, missing: set[str]) -> None:
        """Allow only whole layers to lack their LoRA weights, since those then add nothing."""
        prefix = f".{PEFT_TYPE_TO_PREFIX_MAPPING[self.config.peft_type]}"
        names = [name for name, _ in adapted.named_parameters() if prefix in name]
        lacking = [name for name in names if name in missing]
        if not lacking:
            return
        loaded_layers = {name.split(prefix)[0] for name in names if name not in missing}
        is_in_part = any(name.split(prefix)[0] in loaded_layers for name in lacking)
        starts_at_zero = getattr(self.config, "init_lora_weights", None) in (True, "gaussian")
        if is_in_part or not loaded_layers or not starts_at_zero:
            raise self._misfit(f"it has no weights for {lacking[0]}")
        logger.warning(
            "%s has no weights for some layers that its config targets, such as %s. They stay as "
            "they are.",
            self._label,
            lacking[0].split(prefix)[0],
        )

    def _misfit(self, reason: str) -> UserError:
        return UserError(
            f"{self._label} does not fit its base, {self.config.base_model_name_or_path}: "
            f"{reason}.\nCheck base_model_name_or_path in its adapter_config.json, or merge it "
            "where it was made and name the result."
        )

    def _rows_of(self, modules: tuple[str, ...]) -> int | None:
        for name, shape in self._shapes.items():
            path = name.replace(".base_layer.", ".").replace(".token_adapter.", ".")
            if path.endswith(tuple(f".{module}.weight" for module in modules)):
                return shape[0]
        return None

    def _is_for_text_class(self, model: PreTrainedModel) -> bool:
        """Whether it was made on the language model of a multimodal checkpoint, loaded alone."""
        in_text_class = (name.startswith("base_model.model.model.layers.") for name in self._shapes)
        return is_multimodal(model.config) and any(in_text_class)

    @torch.no_grad()
    def _fit_vocabulary(self, model: PreTrainedModel) -> None:
        """Make room for the tokens that the adapter has added."""
        size = self.vocabulary_size
        if size is None or size == len(model.get_input_embeddings().weight):
            return
        old_size = len(model.get_input_embeddings().weight)
        has_own_head = model.get_output_embeddings() is not None and not has_tied_head(model)
        if has_own_head and self._rows_of(_OUTPUT_HEADS) != size:
            raise self._misfit(f"it brings embeddings for {size} tokens, but no head for them")
        with torch.random.fork_rng([]):
            model.resize_token_embeddings(size, mean_resizing=False)
        # The new rows are random, and would make the fingerprint so.
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if layer is not None:
                layer.weight[old_size:] = 0


class AttachedAdapter:
    """A model whose adapter is yet to be merged.

    Attributes:
        target: The model that peft is given. For an adapter that was made on a multimodal
            checkpoint's text class, it is that class around the model's own modules.
    """

    def __init__(self, model: PreTrainedModel, as_text_class: bool) -> None:
        self._model = model
        self._tied_head = model.get_output_embeddings() if has_tied_head(model) else None
        self.target = model
        if as_text_class:
            with torch.device("meta"):
                self.target = AutoModelForCausalLM.from_config(model.config.get_text_config())
            self.target.model = language_model(model)
            self.target.lm_head = model.get_output_embeddings()

    @torch.no_grad()
    def merge(self) -> None:
        """Fold the adapter in, so that the model gives what it gave with it."""
        head: Any = self._tied_head
        must_untie = head is not None and self._adapts_embedding_or_head()
        if must_untie:  # or each of the two would get the other's adapter too
            head.weight = nn.Parameter(head.weight.clone())
        merge_adapters(self.target)
        model = self._model
        if self.target is not model and self.target.lm_head is not None:
            model.set_output_embeddings(self.target.lm_head)

        embedding = model.get_input_embeddings()
        if must_untie and head.weight.equal(embedding.weight):
            head.weight = embedding.weight
        if head is not None and not has_tied_head(model):
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False

    def _adapts_embedding_or_head(self) -> bool:
        ends = nn.ModuleList([self.target.get_input_embeddings()])
        ends.append(self.target.get_output_embeddings())
        return any(isinstance(module, BaseTunerLayer) for module in ends.modules())


def _is_in(name: str, modules: tuple[str, ...]) -> bool:
    return any(f".{module}." in name for module in modules)
