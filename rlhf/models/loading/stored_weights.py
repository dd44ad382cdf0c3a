"""A checkpoint's weights as its files hold them, and the digest that tells them from others."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from rlhf.models.adapters.quantization import packed_layers
from rlhf.models.structure import is_multimodal, language_modules


class _Entry(NamedTuple):
    """A tensor in a file, and the pattern of the converter that takes it, if one does."""

    file: str
    key: str
    pattern: str | None


class StoredWeights:
    """An index of safetensors files. It holds no tensor, and keeps no file open.

    Most weights are stored as they are used, at most under another key, and only the rows that are
    asked for are read. Transformers builds others from several tensors, such as a layer's experts.
    One of those is built whole whenever it is read.

    Args:
        model: The model that the files are for. Its parameters may be on the meta device.
        files: The paths of the files.
    """

    def __init__(self, model: PreTrainedModel, files: Iterable[str]) -> None:
        self._model = model
        transforms = get_model_conversion_mapping(model)
        renamings = [step for step in transforms if isinstance(step, WeightRenaming)]
        converters = [step for step in transforms if isinstance(step, WeightConverter)]
        self._converters = {
            pattern: converter for converter in converters for pattern in converter.source_patterns
        }
        state = model.state_dict()
        state |= {f"{path}.weight": torch.empty(0) for path in packed_layers(model)}
        prefix = model.base_model_prefix
        self._entries: dict[str, list[_Entry]] = defaultdict(list)
        self._unused: list[_Entry] = []
        for key, file in _files_by_key(files).items():
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = rename_source_key(key, [], [], prefix, state)
            if name in state:
                self._entries[name].append(_Entry(file, key, pattern))
            else:
                self._unused.append(_Entry(file, key, None))

        # A converter may make several weights. Its tensors are filed under the first of them.
        self._first_names = {name: name for name in self._entries}
        for name, entries in self._entries.items():
            if entries[0].pattern is not None:
                self._first_names |= dict.fromkeys(self._convert(name, "meta"), name)

    def __contains__(self, name: str) -> bool:
        return name in self._first_names

    def __getitem__(self, name: str) -> Tensor:
        return self.read(name)

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """Return rows of a weight, in its stored dtype. The result may be a view of the file."""
        first_name = self._first_names[name]
        entry = self._entries[first_name][0]
        is_plain = entry.pattern is None
        weight = _mapped(entry) if is_plain else self._convert(first_name, "cpu")[name]
        return weight[rows] if weight.ndim else weight

    def read_unused(self) -> dict[str, Tensor]:
        """Return a copy of each tensor that the model has no place for, by its stored name."""
        return {entry.key: _mapped(entry).clone() for entry in self._unused}

    def _convert(self, first_name: str, device: str) -> dict[str, Tensor]:
        entries = self._entries[first_name]
        converter = copy.deepcopy(self._converters[entries[0].pattern])
        for entry in entries:
            converter.add_tensor(first_name, entry.key, entry.pattern, _mapped(entry).to(device))
        weights = converter.convert(first_name, model=self._model, config=self._model.config)
        return {
            name: weight[0] if isinstance(weight, list) else weight
            for name, weight in weights.items()
        }


def _files_by_key(files: Iterable[str]) -> dict[str, str]:
    """The keys come in the order in which transformers stacks them: expert 2 before expert 10."""
    by_key: dict[str, str] = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            by_key |= dict.fromkeys(tensors.keys(), file)
    return {key: by_key[key] for key in sorted(by_key, key=dot_natural_key)}


def _mapped(entry: _Entry) -> Tensor:
    """Map a tensor into memory. Only the pages that are used get read, and they go with it."""
    with safe_open(entry.file, "pt") as tensors:
        return tensors.get_tensor(entry.key)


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
