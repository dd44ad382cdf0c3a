"""Write the trained model so that the tools which loaded its base load it too.

transformers saves a config and a tokenizer in the terms of its own release, and only the weights
that its class has. So an export gets the base's own files, with just what the run has changed.
"""

import copy
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_imports

from rlhf.distributed.sharing import discarding_on_failure, make_partial_folder
from rlhf.distributed.world import World
from rlhf.errors import RunError
from rlhf.models.adapters.quantization import QUANTIZATION_FILE, stored_quantization
from rlhf.models.adapters.stored import ADAPTER_WEIGHTS, BASE_FINGERPRINT
from rlhf.models.export.model_files import ModelFiles
from rlhf.models.export.usage import Usage
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.loading.stored_weights import StoredWeights, fingerprint_of_files, sample
from rlhf.models.loading.trained import is_stored_whole
from rlhf.models.score_models import writes_text
from rlhf.models.weights import ModelWeights
from rlhf.utils.devices import is_planned
from rlhf.utils.files import partial_name, publish, writing

logger = logging.getLogger(__name__)

CARD = "README.md"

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
                # transformers overrules some declared classes by the model's type or hub id. An
                # export has no such id, and an adapter no type, so it names the class that ran.
                if settings.get("tokenizer_class") != saved["tokenizer_class"] + "Fast":
                    settings["tokenizer_class"] = saved["tokenizer_class"]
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


class Exporter:
    """Writes a model's current weights as a whole model, or as an adapter.

    Every rank must make one, soon after the model was loaded, and call the same methods.

    Args:
        weights: Reads the weights.
        lora: The settings of the model's adapter, if it has one.
        source: The model that training began from.
        tokenizer: Its tokenizer.
        world: The ranks.
        usage: How the model is prompted and decoded.

    Attributes:
        writes_adapter: True for a LoRA run, unless it began from an adapter or a checkpoint. Then
            no saved model lies beneath ours, and the merged model is written.
    """

    def __init__(
        self,
        weights: ModelWeights,
        lora: LoraConfig | None,
        source: Pretrained,
        tokenizer: PreTrainedTokenizerBase,
        world: World,
        usage: Usage,
    ) -> None:
        self.writes_adapter = lora is not None and is_stored_whole(source)
        self._weights = weights
        self.lora = lora
        self._source = source
        self._tokenizer = tokenizer
        self._world = world
        self._usage = usage
        self._unused_weights: dict[str, Tensor] = {}
        if not is_planned(world.device):
            world.on_main(self._read_base)

    def export(self, path: Path) -> None:
        """Write all of it to a new folder, in float32, and compare what was written."""
        samples: dict[str, bytes] = {}

        def write(folder: Path, is_shared: bool) -> None:
            samples.update(self._write_weights(folder, torch.float32, is_shared, is_final=True))

        def add_files(folder: Path) -> None:
            self._add_files(folder)
            card = (
                "With `name` set to this folder, this code uses the model as training did.\n\n"
                f"```python\n{self.example(folder, path.name)}\n```\n"
            )
            (folder / CARD).write_text(card, "utf-8")

        self._publish(path, write, add_files)
        self._world.on_main(lambda: self._compare(path, samples))

    def export_weights(self, path: Path, dtype: torch.dtype) -> None:
        """Write only the weights and their config, for a server. An adapter stays in float32."""

        def write(folder: Path, is_shared: bool) -> None:
            self._write_weights(folder, torch.float32 if self.writes_adapter else dtype, is_shared)

        self._publish(path, write, lambda folder: None)

    def write_into(self, folder: Path, dtype: torch.dtype) -> None:
        """Write all of it but a card into a folder that exists, with the weights in `dtype`."""
        self._write_weights(folder, dtype, is_shared=False, is_final=True)
        self._world.on_main(lambda: self._add_files(folder))

    def example(self, folder: Path, name: str) -> str:
        """Return the code with which to use what was written to `folder`, once it is `name`."""
        return self._usage.example(folder, name, self._weights.new_skeleton(), self._tokenizer)

    def _read_base(self) -> None:
        source = self._source
        model = None if self.writes_adapter else self._weights.new_skeleton()
        self._base = BaseFiles(source, self._tokenizer, model)
        self._unused_weights = self._base.unused_weights
        if self.writes_adapter:
            self._base_fingerprint = fingerprint_of_files(source.weight_files())
            self._base_revision = source.options.revision or source.commit()

    def _publish(
        self, path: Path, write: Callable[[Path, bool], None], add_files: Callable[[Path], None]
    ) -> None:
        folder = partial_name(path)
        is_shared = make_partial_folder(path, self._world)

        def finish() -> None:
            with writing(path):
                add_files(folder)
                publish(path)

        with discarding_on_failure(path, self._world):
            write(folder, is_shared)
            self._world.on_main(finish)

    def _write_weights(
        self, folder: Path, dtype: torch.dtype, is_shared: bool, is_final: bool = False
    ) -> dict[str, bytes]:
        """If the files are for a reader, return on rank 0 a `sample` of each weight."""
        if not self.writes_adapter:
            files = ModelFiles(self._weights, dtype, is_final=is_final)
            files.write(folder, self._world, is_shared, self._unused_weights if is_final else {})
            return files.samples
        tensors = {}
        for name, weight in self._weights.adapter():
            if self._world.is_main:
                tensors[name] = weight.to("cpu", dtype).contiguous()
        self._world.on_main(lambda: self._save_adapter(folder, tensors))
        return {name: sample(tensor) for name, tensor in tensors.items()} if is_final else {}

    def _save_adapter(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        config = copy.deepcopy(self.lora)
        assert config is not None
        name = self._source.name
        config.base_model_name_or_path = str(Path(name).resolve()) if Path(name).exists() else name
        config.revision = self._base_revision
        config.task_type = "CAUSAL_LM"
        config.inference_mode = True
        settings = self._source.nf4_settings(self._source.policy_class)
        metadata = {"format": "pt", BASE_FINGERPRINT: self._base_fingerprint}
        with writing(folder):
            config.save_pretrained(folder)
            if settings is not None:
                settings.to_json_file(folder / QUANTIZATION_FILE)
            save_file(tensors, folder / ADAPTER_WEIGHTS, metadata=metadata)

    def _add_files(self, folder: Path) -> None:
        if not self.writes_adapter:
            self._base.restore_config(folder)
        self._base.write_tokenizer(folder, self._tokenizer)
        model = self._weights.new_skeleton()
        if writes_text(model):
            self._usage.write_generation_config(folder, model.generation_config)

    def _compare(self, folder: Path, samples: dict[str, bytes]) -> None:
        """Read a sample of each weight back by transformers' names, and load no whole model."""
        stored: dict[str, Tensor] | StoredWeights
        if self.writes_adapter:
            stored = load_file(folder / ADAPTER_WEIGHTS)
        else:
            files = map(str, folder.glob("*.safetensors"))
            stored = StoredWeights(self._weights.new_skeleton(), files)
        for name, expected in samples.items():
            if name not in stored or sample(stored[name]) != expected:
                raise RunError(
                    f"{folder} does not give the trained {name} back. The checkpoints are not "
                    "affected. Check the disk, and write the model with rlhf export."
                )
        logger.info(
            "Read back from %s, a probe of each of %d weights equals the trained one.",
            folder,
            len(samples),
        )
