"""A short digest that tells one checkpoint's weights from any other's."""

import hashlib
from collections.abc import Collection, Iterable

from safetensors import safe_open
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
    return digest(map(sample, counted_weights(model, missing)))


def fingerprint_of_files(files: Iterable[str]) -> str:
    """Digest a checkpoint as it is stored, whatever class loads it and however it is split."""
    samples: dict[str, bytes] = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            samples |= {key: sample(tensors.get_tensor(key)) for key in tensors.keys()}  # noqa: SIM118
    return digest(samples[key] for key in sorted(samples))


def sample(weight: Tensor) -> bytes:
    """Return the part of a weight that the fingerprint looks at."""
    stride = weight.numel() // 1021 + 1
    numbers = weight.detach().flatten()[::stride]
    return str(tuple(weight.shape)).encode() + numbers.float().cpu().numpy().tobytes()


def digest(samples: Iterable[bytes]) -> str:
    """Return the fingerprint, from the `sample` of each of the `counted_weights`."""
    return hashlib.sha256(b"".join(samples)).hexdigest()[:16]


def counted_weights(model: PreTrainedModel, missing: Collection[str]) -> list[Tensor]:
    """Return the weights that the fingerprint covers, in order."""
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
