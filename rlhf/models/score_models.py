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
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModelForSequenceClassification,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification

from rlhf.models.multimodal import is_multimodal

_OPENRLHF_CLASSES = ("RewardModel", "CriticModel")


def declare_openrlhf_head(config: PretrainedConfig) -> None:
    """Have the config of a model in OpenRLHF's layout say that it gives a single score."""
    architectures = config.architectures or [""]
    if architectures[0].removeprefix("FSDP") in _OPENRLHF_CLASSES:
        config.num_labels = 1
        config.architectures = ["OpenRLHFForSequenceClassification"]


def classifier_class(config: PretrainedConfig) -> Any:
    """Return what loads a sequence classifier. If the family has no such class, it gets one."""
    kind = type(config)
    is_language_model = kind in MODEL_FOR_CAUSAL_LM_MAPPING or is_multimodal(config)
    if kind in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or not is_language_model:
        return AutoModelForSequenceClassification
    if kind not in MODEL_MAPPING:
        return AutoModelForSequenceClassification  # it refuses, and names the families it knows
    return _generic_classifier(kind)


@functools.cache
def _generic_classifier(config_class: type) -> type:
    """Build the class as transformers builds its own, so that it writes the usual layout."""
    trunk_class = MODEL_MAPPING[config_class]
    family_class = next(
        base for base in trunk_class.__mro__ if base.__name__.endswith("PreTrainedModel")
    )
    name = config_class.__name__.removesuffix("Config") + "ForSequenceClassification"
    attributes = {
        "__module__": trunk_class.__module__,  # transformers reads its abilities from that source
        "config_class": config_class,
        "base_model_prefix": trunk_class.base_model_prefix or "model",
        "from_config": classmethod(lambda cls, config, **_: cls(config)),
    }
    return type(name, (GenericForSequenceClassification, family_class), attributes)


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
