"""Models that give a sequence one score, on any trunk and in the layouts that trainers write."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModelForSequenceClassification,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput

from rlhf.models.structure import is_multimodal, trunk_beside_head

_OPENRLHF_CLASSES = ("RewardModel", "CriticModel")


def declare_openrlhf_head(config: PretrainedConfig) -> None:
    """Have the config of a model in OpenRLHF's layout say that it gives a single score."""
    architectures = config.architectures or [""]
    if architectures[0].removeprefix("FSDP") in _OPENRLHF_CLASSES:
        config.num_labels = 1
        config.architectures = ["OpenRLHFForSequenceClassification"]


def is_encoder(config: PretrainedConfig) -> bool:
    """Whether it is of BERT's kind, in which every token sees the whole text."""
    decodes = getattr(config, "is_decoder", False) or getattr(config, "is_encoder_decoder", False)
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not decodes


def encoder_head(model: PreTrainedModel) -> nn.ModuleDict:
    """Return all of an encoder's classifier but its trunk. A checkpoint calls it `value_head`."""
    children = model.named_children()
    return nn.ModuleDict({name: child for name, child in children if child is not model.base_model})


def classifier_class(config: PretrainedConfig) -> Any:
    """Return what loads a sequence classifier. If the family has no such class, it gets one."""
    kind = type(config)
    is_language_model = kind in MODEL_FOR_CAUSAL_LM_MAPPING or is_multimodal(config)
    if kind in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or not is_language_model:
        return AutoModelForSequenceClassification
    if kind not in MODEL_MAPPING:
        return AutoModelForSequenceClassification  # it refuses, and names the families it knows
    return _generic_classifier(kind)  # type: ignore[arg-type]


class _ScoresLastToken:
    """The forward pass of our classifiers. That of transformers expects attention and a cache."""

    base_model: Any
    score: Any

    @classmethod
    def from_config(cls: Any, config: PretrainedConfig, **_: Any) -> PreTrainedModel:
        """Build a model without weights, as an auto class would."""
        return cls(config)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Any:
        """Score each row of `input_ids` (B, T) at the last token that the mask keeps."""
        trunk = self.base_model
        output = trunk(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)
        if attention_mask is None:
            attention_mask = torch.ones_like(input_ids)
        last_positions = attention_mask.cumsum(1).argmax(1)
        rows = torch.arange(len(input_ids), device=input_ids.device)
        logits = self.score(output.last_hidden_state[rows, last_positions])
        return SequenceClassifierOutput(logits=logits)


class _ScoreBesideHead(PreTrainedModel):
    """Adds a score head to a family whose `AutoModel` is the whole language model."""

    def post_init(self) -> None:
        self.score = nn.Linear(self.config.get_text_config().hidden_size, 1, bias=False)
        super().post_init()

    @property
    def base_model(self) -> PreTrainedModel:
        return trunk_beside_head(self)


@functools.cache
def _generic_classifier(config_class: type) -> type:
    """Build a class whose checkpoints hold `score`, and a trunk that `AutoModel` can read."""
    trunk_class = MODEL_MAPPING[config_class]
    if trunk_class.can_generate():
        parents = (trunk_class, _ScoreBesideHead)
    else:
        bases = trunk_class.__mro__
        family_class = next(base for base in bases if base.__name__.endswith("PreTrainedModel"))
        parents = (GenericForSequenceClassification, family_class)
    name = config_class.__name__.removesuffix("Config") + "ForSequenceClassification"
    attributes = {
        "__module__": trunk_class.__module__,  # transformers reads its abilities from that source
        "config_class": config_class,
        "base_model_prefix": trunk_class.base_model_prefix or "model",
    }
    return type(name, (_ScoresLastToken, *parents), attributes)


def writes_text(model: PreTrainedModel) -> bool:
    """Whether it is a language model. In some families, a classifier says that it can generate."""
    return model.can_generate() and not type(model).__name__.endswith("ForSequenceClassification")


def single_score_head(model: PreTrainedModel) -> nn.Linear | None:
    """Return the head of a causal sequence classifier, if it has just one output."""
    score = getattr(model, "score", None)
    if isinstance(score, nn.Linear) and score.out_features == 1:
        return score
    return None


@torch.no_grad()
def complete_score_head(
    model: PreTrainedModel, unused: set[str], find_file: Callable[[str], str | None]
) -> dict[str, str]:
    """Load the parts of a score head that transformers passes over: a bias, or another name.

    Args:
        model: The model, as it was loaded.
        unused: The names of the checkpoint's tensors that it did not take.
        find_file: Returns the path of one of the checkpoint's files, or None.

    Returns:
        The names of the tensors that were taken, and their names in the model.
    """
    score = getattr(model, "score", None)
    if not isinstance(score, nn.Linear):
        return {}
    default_prefix = "value_head" if "value_head.weight" in unused else "score"
    prefix = getattr(model.config, "value_head_prefix", default_prefix)
    taken = {}
    for part in ("weight", "bias"):
        if (name := f"{prefix}.{part}") in unused:
            setattr(score, part, nn.Parameter(_read_tensor(name, find_file).float()))
            taken[name] = f"score.{part}"
    if hasattr(model.config, "value_head_prefix"):
        model.config.value_head_prefix = "score"  # as an export will name it
    return taken


def _read_tensor(name: str, find_file: Callable[[str], str | None]) -> Tensor:
    path = find_file("model.safetensors")
    if path is None:
        with open(str(find_file("model.safetensors.index.json")), encoding="utf-8") as index:
            path = find_file(json.load(index)["weight_map"][name])
    with safe_open(str(path), "pt") as file:
        return file.get_tensor(name).clone()
