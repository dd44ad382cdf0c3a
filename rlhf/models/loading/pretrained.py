"""Load Hugging Face checkpoints: from safetensors only, in float32, and with dropout off."""

import copy
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, PeftConfig
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from rlhf.config.schema import ModelConfig
from rlhf.data.image_store import ImageStore
from rlhf.errors import UserError, first_line
from rlhf.models.adapters import quantization
from rlhf.models.adapters.quantization import widen_layers
from rlhf.models.adapters.stored import ADAPTER_WEIGHTS, StoredAdapter
from rlhf.models.loading.stored_weights import fingerprint_of
from rlhf.models.longrope import exact_context
from rlhf.models.score_models import (
    classifier_class,
    complete_score_head,
    declare_openrlhf_head,
)
from rlhf.models.structure import is_multimodal
from rlhf.models.vision.processor import PROCESSOR_CONFIGS, ProcessorFiles
from rlhf.models.weights import ModelWeights
from rlhf.utils.hub import is_local

logger = logging.getLogger(__name__)

SCORE_HEADS = ("score.", "classifier.", "pre_classifier.", "pooler.")
_LANGUAGE_HEADS = ("lm_head.", "embed_out.", "head.", "output_projection.", "cls.", "vocab_")


class KeyReport:
    """What did not match, from the loading information of `from_pretrained`.

    Attributes:
        missing: The names of the model's weights that the checkpoint lacks.
        unused: The names of the checkpoint's weights that the model lacks.
    """

    def __init__(self, loading_info: dict[str, Any]) -> None:
        self.missing = set(loading_info["missing_keys"])
        self.unused = set(loading_info["unexpected_keys"])
        self._mismatched = sorted(loading_info["mismatched_keys"])

    def mark_loaded(self, names: dict[str, str]) -> None:
        """Note weights that were loaded afterwards: their names in the checkpoint and the model."""
        self.unused -= names.keys()
        self.missing -= set(names.values())

    def check(self, label: str, description: str, head_comes_later: bool) -> None:
        """Refuse a model that would have random weights, and warn of weights that go unused.

        Args:
            label: Names the checkpoint in messages.
            description: What it was loaded as.
            head_comes_later: Whether its head is replaced, by a new one or by an adapter's.
        """
        missing = self.missing
        unused = self.unused
        if head_comes_later:
            missing = {name for name in missing if not name.startswith(SCORE_HEADS)}
            unused = {name for name in unused if not name.startswith(_LANGUAGE_HEADS)}
        if missing:
            raise UserError(
                f"{label} is not a trained {description}: it has no weights for {min(missing)}."
            )
        if self._mismatched:
            name, stored_shape, expected_shape = self._mismatched[0]
            raise UserError(
                f"{label} does not match its config.json: {name} has the shape "
                f"{tuple(stored_shape)}, not {tuple(expected_shape)}. Correct the config."
            )
        if unused:
            logger.warning(
                "%s has %d weights that a %s does not use, such as %s. They are not trained.",
                label,
                len(unused),
                description,
                min(unused),
            )


@dataclass(frozen=True)
class LoadOptions:
    """How to read a checkpoint.

    Attributes:
        revision: Its branch, tag or commit on the hub.
        tokenizer: The hub id or folder of another tokenizer than its own.
        nf4: Whether to round its linear layers to 4 bits.
        keeps_4_bits: Whether weights in 4 bits stay so, and frozen. Otherwise they are widened.
        base: If it is an adapter, the model beneath it, in place of the one that it names.
    """

    revision: str | None = None
    tokenizer: str | None = None
    nf4: bool = False
    keeps_4_bits: bool = False
    base: str | None = None

    @classmethod
    def of_policy(cls, config: ModelConfig) -> "LoadOptions":
        """Return the options of `model.name`."""
        nf4 = config.quantization == "nf4"
        return cls(config.revision, config.tokenizer, nf4, keeps_4_bits=config.lora.rank > 0)


class LoadedModel(NamedTuple):
    """A model, and a short digest that tells its checkpoint from any other."""

    model: PreTrainedModel
    fingerprint: str


class Pretrained:
    """A checkpoint on the hub or in a folder. Making one reads its config, and no weights.

    Attributes:
        name: The hub id or folder. It may hold a PEFT adapter.
        base: The model beneath the adapter, or else `name` again.
        key: The config key that named it, for messages.
        config: The Hugging Face config.
        options: How it is read.
        processor_kwargs: Changes to the settings of a multimodal checkpoint's processor.
    """

    def __init__(
        self,
        name: str,
        key: str,
        trust_remote_code: bool = False,
        options: LoadOptions | None = None,
    ) -> None:
        self.name = name
        self.key = key
        self.trust_remote_code = trust_remote_code
        self.options = options or LoadOptions()
        self.processor_kwargs: dict[str, Any] = {}
        self._label = f"{key}={name}"
        if self.options.revision and Path(name).exists():
            raise UserError(
                f"{self._label} is a folder, which has no model.revision. Leave it out."
            )
        self._revisions = {name: self.options.revision}
        with self._explaining_failure():
            self._adapter = self._find_adapter()
            self.base = name
            if self._adapter is not None:
                adapter = self._adapter.config
                if self.options.base not in (None, adapter.base_model_name_or_path):
                    adapter.base_model_name_or_path, adapter.revision = self.options.base, None
                self.base = adapter.base_model_name_or_path
                self._revisions[self.base] = adapter.revision
            self.config = self.read_config()
        declare_openrlhf_head(self.config)
        if self._adapter is not None and self._adapter.num_labels:
            self.config.num_labels = self._adapter.num_labels
            self.config.architectures = ["PeftModelForSequenceClassification"]
        quantization.check_quantization(self.config, self.options.nf4, self._label)

    @property
    def is_classifier(self) -> bool:
        """Whether it has a trained head that scores a whole sequence."""
        architectures = self.config.architectures or ()
        return any(name.endswith("ForSequenceClassification") for name in architectures)

    @property
    def is_adapter(self) -> bool:
        """Whether it is a PEFT adapter for another model."""
        return self._adapter is not None

    @property
    def is_stored_as_used(self) -> bool:
        """Whether its files hold the model's weights, with nothing to merge, widen or round."""
        is_quantized = self.options.nf4 or quantization.stored_quantization(self.config)
        return not (self.is_adapter or is_quantized)

    @property
    def is_multimodal(self) -> bool:
        """Whether it can be shown images."""
        return is_multimodal(self.config)

    @property
    def policy_class(self) -> Any:
        """The class of transformers that loads all of it as a model that writes text."""
        return AutoModelForImageTextToText if self.is_multimodal else AutoModelForCausalLM

    @property
    def classifier_class(self) -> Any:
        """The class that loads it with a head that scores a whole sequence."""
        return classifier_class(self.config)

    @property
    def vocabulary_size(self) -> int:
        """The number of tokens that it has embeddings for, with those that an adapter adds."""
        added = self._adapter.vocabulary_size if self._adapter else None
        return added or self.config.get_text_config().vocab_size

    @property
    def context(self) -> int | None:
        """The most tokens that the model can take, if its config says."""
        return exact_context(self.config)

    def read_config(self) -> PretrainedConfig:
        """Return the config as it is stored, without what we or an adapter change in it."""
        return AutoConfig.from_pretrained(self.base, **self._code_options(self.base))

    def commit(self) -> str | None:
        """Return the commit on the hub that is read, or None for a folder."""
        if Path(self.base).exists():
            return None
        return Path(str(self.find_file(self.base, "config.json"))).parent.name

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Load the tokenizer. An adapter without one uses that of its base."""
        name = self.name if self._has_file(self.name, "tokenizer_config.json") else self.base
        tokenizer = self.read_tokenizer(self.options.tokenizer or name)
        # Some publishers give a model a few tokens that it has no embeddings for.
        if len(tokenizer) > self.vocabulary_size and len(tokenizer) > self._published_tokens():
            raise UserError(
                f"The tokenizer of {self.options.tokenizer or name} has {len(tokenizer)} tokens, "
                f"but {self._label} has embeddings for {self.vocabulary_size}. Set "
                "model.tokenizer to one that fits, or resize the model's embeddings and save it."
            )
        if self.is_multimodal and not self.options.tokenizer:
            tokenizer.chat_template = self.processor().chat_template(tokenizer)
        # `rlhf.data.chat.tokenize` refuses a text with a token that has no embedding.
        tokenizer.num_embeddings = self.vocabulary_size
        return tokenizer

    def processor(self) -> ProcessorFiles:
        """Return a multimodal checkpoint's processor. An adapter without one uses its base's."""
        has_processor = any(self._has_file(self.name, file) for file in PROCESSOR_CONFIGS)
        name = self.name if has_processor else self.base
        return ProcessorFiles(name, self.config, self._hub_options(name), self.processor_kwargs)

    def image_store(self, tokenizer: PreTrainedTokenizerBase) -> ImageStore | None:
        """Return a new store for the images that it is to be shown, unless it reads only text."""
        token_id = getattr(self.config, "image_token_id", None)
        if self.is_multimodal and token_id is not None:
            return ImageStore(tokenizer, partial(self.processor().load, tokenizer), token_id)
        if self.processor_kwargs:
            raise UserError(f"model.processor_kwargs is set, but {self.name} reads only text.")
        return None

    def save_processor(self, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
        """Write the tokenizer, and a multimodal checkpoint's processor, for an export."""
        tokenizer.save_pretrained(folder)
        if self.is_multimodal:
            self.processor().save(folder, tokenizer)

    def eos_ids(self, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
        """Return every id that the tokenizer, the config or the generation config calls an end."""
        text_config = self.config.get_text_config()
        declarations = [tokenizer.eos_token_id, getattr(text_config, "eos_token_id", None)]
        if self._has_file(self.base, "generation_config.json"):
            generation = GenerationConfig.from_pretrained(self.base, **self._hub_options(self.base))
            declarations.append(generation.eos_token_id)
        ids: list[int | None] = []
        for declared in declarations:
            ids += declared if isinstance(declared, list) else [declared]
        # A config class's default id may lie outside a small vocabulary.
        usable = frozenset(i for i in ids if i is not None and 0 <= i < self.vocabulary_size)
        if not usable:
            raise UserError(
                f"{self.key}={self.name} declares no EOS token, so no response could end. "
                "Set eos_token in its tokenizer, or eos_token_id in its config."
            )
        return usable

    def load(
        self, auto_class: Any, description: str, new_head: bool = False, **config_changes: Any
    ) -> LoadedModel:
        """Load the weights on the CPU, with an adapter merged in.

        Args:
            auto_class: The class of transformers that builds the model.
            description: What that class loads, for messages.
            new_head: Whether the checkpoint may lack the weights of the class's head.
            config_changes: Attributes to set on the model's config.
        """
        with self._explaining_failure():
            model, keys = self._load_base(auto_class, config_changes)
            head_comes_later = new_head or (self.is_adapter and self.is_classifier)
            keys.check(self._label, description, head_comes_later)
            if self._adapter is None:
                fingerprint = fingerprint_of(model, keys.missing)
            else:
                self._adapter.check_base(self.weight_files)
                attached = self._adapter.attach(model, drop_head=new_head)
                # The fingerprint comes before the merge, whose last bits differ between machines.
                fingerprint = fingerprint_of(attached.target, keys.missing)
                attached.merge()
        if not self.options.keeps_4_bits:
            widen_layers(model, self._label)
        # The model is never put back in training mode, which keeps every kind of dropout off.
        return LoadedModel(model.eval().requires_grad_(True), fingerprint)

    def load_with_adapter(self) -> tuple[PreTrainedModel, ModelWeights, LoraConfig]:
        """Load a language model with its adapter unmerged, and return that adapter's settings."""
        assert self._adapter is not None
        with self._explaining_failure():
            model, keys = self._load_base(self.policy_class, {})
            keys.check(self._label, "causal language model", head_comes_later=False)
            self._adapter.check_base(self.weight_files)
            model = self._adapter.attach(model, drop_head=False).target
        return model.eval(), ModelWeights(model), self._adapter.config

    def beneath_adapter(self) -> "Pretrained":
        """Return the model that its adapter lies on, as the adapter was trained on it."""
        is_rounded = self.nf4_settings(self.policy_class) is not None
        options = LoadOptions(self._revisions[self.base], nf4=is_rounded)
        base = Pretrained(self.base, self.key, self.trust_remote_code, options)
        base.processor_kwargs = self.processor_kwargs
        return base

    def load_on_meta(
        self, auto_class: Any, description: str, new_head: bool, config_changes: dict[str, Any]
    ) -> tuple[PreTrainedModel, set[str]]:
        """Check and build the model as `load` does, but on the meta device, reading no weights.

        Returns the model, and the names of the weights that the checkpoint lacks.
        """
        with self._explaining_failure():
            model, keys = self._load_base(auto_class, config_changes, device_map={"": "meta"})
            keys.check(self._label, description, new_head)
        vars(model).pop("hf_device_map", None)
        return model, keys.missing

    def weight_files(self) -> list[str]:
        """Return the paths of the safetensors files, which a load has fetched."""
        whole = self.find_file(self.base, "model.safetensors")
        named = getattr(self.config, "transformers_weights", None)
        if whole is not None and named is None:
            return [whole]
        path = Path(str(self.find_file(self.base, named or "model.safetensors.index.json")))
        if path.suffix != ".json":
            return [str(path)]
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        return [str(self.find_file(self.base, name)) for name in sorted(names)]

    def nf4_settings(self, auto_class: Any) -> BitsAndBytesConfig | None:
        """Return how loading rounds the base to 4 bits, or None if it takes it as it is stored."""
        if quantization.stored_quantization(self.config):
            return None
        if self.is_adapter and (path := self.find_file(self.name, quantization.QUANTIZATION_FILE)):
            return quantization.read_settings(path, self._label)
        if not self.options.nf4:
            return None
        return quantization.nf4_settings(auto_class, self.config, self.trust_remote_code)

    def _load_base(
        self, auto_class: Any, config_changes: dict[str, Any], **options: Any
    ) -> tuple[PreTrainedModel, KeyReport]:
        config = copy.deepcopy(self.config)
        config.update(config_changes)
        model, report = auto_class.from_pretrained(
            self.base,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            use_kernels=False,  # newer releases would download kernels from the hub, and run them
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # the report refuses them, in plainer words
            **quantization.loading_options(config, self.nf4_settings(auto_class)),
            **self._code_options(self.base),
            **options,
        )
        stored = quantization.stored_quantization(self.config)
        quantization.adopt_quantized(model, stored, self._label)
        keys = KeyReport(report)
        keys.mark_loaded(
            complete_score_head(model, keys.unused, partial(self.find_file, self.base))
        )
        return model, keys

    def _find_adapter(self) -> StoredAdapter | None:
        if not self._has_file(self.name, "adapter_config.json"):
            return None
        weights_path = self.find_file(self.name, ADAPTER_WEIGHTS)
        if weights_path is None:
            raise UserError(f"{self._label} has no {ADAPTER_WEIGHTS}, and pickles are not loaded.")
        config = PeftConfig.from_pretrained(self.name, **self._hub_options(self.name))
        return StoredAdapter(config, weights_path, self._label)

    def read_tokenizer(self, name: str) -> PreTrainedTokenizerBase:
        """Load the tokenizer of the folder or hub id `name`, as it is stored."""
        label = f"model.tokenizer={name}" if name == self.options.tokenizer else self._label
        with self._explaining_failure(label):
            tokenizer = AutoTokenizer.from_pretrained(name, **self._code_options(name))
        # Without its files, transformers makes an empty tokenizer and says nothing.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(
                f"{label} has no tokenizer. Save the tokenizer beside the weights, or name one in "
                "model.tokenizer."
            )
        return tokenizer

    def _published_tokens(self) -> int:
        """Return the size of the base's own tokenizer, or 0 if it has none."""
        if not self._has_file(self.base, "tokenizer_config.json"):
            return 0
        return len(self.read_tokenizer(self.base))

    def _hub_options(self, name: str) -> dict[str, Any]:
        is_own = name in self._revisions
        key = self.key if is_own else "model.tokenizer"
        return {"local_files_only": is_local(name, key), "revision": self._revisions.get(name)}

    def _code_options(self, name: str) -> dict[str, Any]:
        return self._hub_options(name) | {"trust_remote_code": self.trust_remote_code}

    def find_file(self, name: str, file: str) -> str | None:
        """Return the path of a file of the folder or hub id `name`, or None if it has none."""
        if Path(name).exists():
            return str(Path(name, file)) if Path(name, file).exists() else None
        try:
            return cached_file(name, file, **self._hub_options(name))
        except OSError:
            return None

    def _has_file(self, name: str, file: str) -> bool:
        return self.find_file(name, file) is not None

    @contextmanager
    def _explaining_failure(self, label: str | None = None) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, NotImplementedError, SafetensorError) as error:
            if "trust_remote_code" in str(error):
                advice = "If you trust its code, set model.trust_remote_code=true."
            else:
                advice = (
                    "It must be a hub id or folder with a config, a tokenizer and safetensors "
                    "weights. model.tokenizer can name a policy's tokenizer apart."
                )
            raise UserError(
                f"Cannot load {label or self._label}: {first_line(error)}\n{advice}"
            ) from error
