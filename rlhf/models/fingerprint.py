"""A short digest that tells one checkpoint's weights from any other's."""

import hashlib
from collections.abc import Collection

from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

from rlhf.models.multimodal import is_multimodal
from rlhf.models.nf4 import packed_layers
from rlhf.models.trunks import language_modules


def fingerprint_of(model: PreTrainedModel, missing: Collection[str]) -> str:
    """Digest about a thousand numbers of each weight, which is quick at any size.

    The `missing` weights were not in the checkpoint, and do not count. Stored runs and caches hold
    these digests, so the result for a checkpoint must never change.
    """
    digest = hashlib.sha256()
    for weight in _counted_weights(model, missing):
        stride = weight.numel() // 1021 + 1
        sample = weight.detach().flatten()[::stride]
        digest.update(str(tuple(weight.shape)).encode() + sample.float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _counted_weights(model: PreTrainedModel, missing: Collection[str]) -> list[Tensor]:
    weights = [
        weight
        for name, weight in model.named_parameters()
        if name.replace(".original_module", "") not in missing
    ]
    if _has_text_only_class(model):
        modules = language_modules(model).values()
        language = {weight for module in modules for weight in module.parameters()}
        weights = [weight for weight in weights if weight in language]
    return [*weights, *(layer.packed.codes for layer in packed_layers(model).values())]


def _has_text_only_class(model: PreTrainedModel) -> bool:
    """Whether release 0.1 loaded, and digested, only the language model of this checkpoint."""
    if not is_multimodal(model.config) or model.get_output_embeddings() is None:
        return False
    return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), type(model)) is not type(model)
