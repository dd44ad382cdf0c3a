"""What an export takes over from its base, so that every tool which read the base reads it too.

transformers saves a config and a tokenizer in the terms of its own release, and only the weights
that its class has. So an export gets the base's own files, with just what the run has changed.
"""

import json
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_imports

from rlhf.models.loading import Pretrained
from rlhf.models.quantization import stored_quantization
from rlhf.models.score_models import writes_text
from rlhf.models.stored_weights import StoredWeights

_CONFIG = "config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_TOKENIZER_FILES = (
    _TOKENIZER_CONFIG,
    _SPECIAL_TOKENS,
    "added_tokens.json",
    "merges.txt",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
)
_DTYPE_KEYS = ("dtype", "torch_dtype")
# These declare layers that predict further tokens, which transformers does not load.
_EXTRA_LAYER_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")

Settings = dict[str, Any]


class BaseFiles:
    """The base's files, which are read at once, since they may be gone by the end of a run.

    Args:
        source: The base.
        tokenizer: The run's tokenizer, whose files may lie elsewhere.
        model: The model that is to be written whole, or None for an adapter. It needs no weights.

    Attributes:
        unused_weights: The base's tensors that the model has no place for.
    """

    def __init__(
        self, source: Pretrained, tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel | None
    ) -> None:
        self._source = source
        self._files: dict[str, bytes] = {}
        origin = tokenizer.name_or_path
        # The files of a tokenizer that the caller has made or changed in memory are another's.
        if origin and _identity(source.read_tokenizer(origin)) == _identity(tokenizer):
            for file in {*_TOKENIZER_FILES, *tokenizer.vocab_files_names.values()}:
                self._read(origin, file)
            self._read_code(origin, json.loads(self._files.get(_TOKENIZER_CONFIG, "{}")))

        self.unused_weights: dict[str, Tensor] = {}
        if model is None:
            return
        self._config = json.loads(Path(str(source.find_file(source.base, _CONFIG))).read_bytes())
        self._config_as_saved = json.loads(source.read_config().to_json_string())
        self._read_code(source.base, self._config)
        # Quantised tensors cannot lie among widened ones, and a reward model predicts no tokens.
        self._keeps_unused = writes_text(model) and not stored_quantization(source.config)
        if self._keeps_unused:
            self.unused_weights = StoredWeights(model, source.weight_files()).read_unused()

    def restore_config(self, folder: Path) -> None:
        """Replace the config that transformers has saved by the base's, with the same changes."""
        saved = json.loads((folder / _CONFIG).read_bytes())
        config = _with_changes(self._config, self._config_as_saved, saved)
        config.pop("transformers_weights", None)  # the weights have the usual names
        config |= dict.fromkeys(_DTYPE_KEYS, saved["dtype"])
        for part in (config, *(value for value in config.values() if isinstance(value, dict))):
            part |= {key: saved["dtype"] for key in _DTYPE_KEYS if part.get(key)}
            if not self._keeps_unused:
                part |= {key: 0 for key in _EXTRA_LAYER_KEYS if part.get(key)}
            # transformers 4 ignores this key of a base that 5 has saved, and takes its defaults.
            rope = part.get("rope_parameters") or {}
            if "rope_theta" in rope:
                part.setdefault("rope_theta", rope["rope_theta"])
                if rope.get("rope_type", "default") != "default":
                    part.setdefault("rope_scaling", rope)
        _write_json(folder / _CONFIG, config)

    def write_tokenizer(self, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
        """Write the tokenizer's own files, with the run's chat template and padding."""
        self._source.save_processor(folder, tokenizer)
        saved = json.loads((folder / _TOKENIZER_CONFIG).read_bytes())
        for file, content in self._files.items():
            (folder / file).write_bytes(content)

        for file in (_TOKENIZER_CONFIG, _SPECIAL_TOKENS):
            if not (folder / file).exists():
                continue
            stored = json.loads((folder / file).read_bytes())
            settings = dict(stored)
            stored_pad = settings.get("pad_token")
            if isinstance(stored_pad, dict):
                stored_pad = stored_pad["content"]
            if stored_pad != tokenizer.pad_token:
                settings["pad_token"] = tokenizer.pad_token
            if file == _TOKENIZER_CONFIG:
                settings.setdefault("tokenizer_class", saved["tokenizer_class"])
                if "chat_template" in settings and isinstance(tokenizer.chat_template, str):
                    settings["chat_template"] = tokenizer.chat_template
                _use_names_of_release_4(settings)
            if settings != stored:
                _write_json(folder / file, settings)

    def _read(self, name: str, file: str) -> str | None:
        path = self._source.find_file(name, file)
        if path is not None:
            self._files[file] = Path(path).read_bytes()
        return path

    def _read_code(self, name: str, settings: Settings) -> None:
        """Read the modules that `auto_map` names, for readers who use them. None is run."""
        entries = settings.get("auto_map") or {}
        modules = []
        for entry in entries.values() if isinstance(entries, dict) else [entries]:
            classes = [entry] if isinstance(entry, str) else entry
            modules += [reference.partition(".")[0] for reference in classes if reference]
        while modules:
            module = modules.pop()
            is_new = module.isidentifier() and f"{module}.py" not in self._files
            if is_new and (path := self._read(name, f"{module}.py")):
                modules += get_relative_imports(path)


def _with_changes(original: Settings, before: Settings, after: Settings) -> Settings:
    """Return `original`, changed in the ways in which `after` differs from `before`."""
    result = dict(original)
    for key in before.keys() - after.keys():
        result.pop(key, None)
    for key, value in after.items():
        if key in _DTYPE_KEYS or (key in before and value == before[key]):
            continue
        is_section = key.endswith("_config") and isinstance(value, dict) and before.get(key)
        if is_section and isinstance(original.get(key), dict):
            result[key] = _with_changes(original[key], before[key], value)
        elif not is_section or _with_changes(before[key], before[key], value) != before[key]:
            result[key] = value
        if key == "id2label":
            result.pop("num_labels", None)
    return result


def _use_names_of_release_4(settings: Settings) -> None:
    """Reword a tokenizer's config that transformers 5 has saved. Both releases read the result."""
    if settings["tokenizer_class"] == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")


def _identity(tokenizer: PreTrainedTokenizerBase) -> tuple[Any, ...]:
    """Return what tells one tokenizer from another, but for its padding and chat template."""
    special = tokenizer.special_tokens_map | {"pad_token": None}
    return tokenizer.get_added_vocab(), special, tokenizer("A probe, 12.\n")["input_ids"]


def _write_json(path: Path, settings: Settings) -> None:
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", "utf-8")
