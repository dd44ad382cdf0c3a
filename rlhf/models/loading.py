"""Load Hugging Face checkpoints: from safetensors only, in float32, and with dropout off."""

import copy
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from rlhf.errors import UserError, first_line
from rlhf.models.multimodal import is_multimodal
from rlhf.models.processor import PROCESSOR_CONFIGS, ProcessorFiles
from rlhf.utils.hub import is_local

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_HEAD_PREFIXES = ("score.", "classifier.", "pooler.")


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
        processor_kwargs: Changes to the settings of a multimodal checkpoint's processor.
    """

    def __init__(self, name: str, key: str, trust_remote_code: bool = False) -> None:
        self.name = name
        self.key = key
        self.trust_remote_code = trust_remote_code
        self.processor_kwargs: dict[str, Any] = {}
        self.base = self._find_base()
        with self._explaining_failure():
            self.config = AutoConfig.from_pretrained(self.base, **self._code_options(self.base))
            if self.is_adapter and (num_labels := self._adapter_labels()):
                self.config.num_labels = num_labels
                self.config.architectures = ["PeftModelForSequenceClassification"]

    @property
    def is_classifier(self) -> bool:
        """Whether it has a trained head that scores a whole sequence."""
        architectures = self.config.architectures or ()
        return any(name.endswith("ForSequenceClassification") for name in architectures)

    @property
    def is_adapter(self) -> bool:
        """Whether it is a PEFT adapter for another model."""
        return self.base != self.name

    @property
    def is_multimodal(self) -> bool:
        """Whether it can be shown images."""
        return is_multimodal(self.config)

    @property
    def policy_class(self) -> Any:
        """The class of transformers that loads all of it as a model that writes text."""
        return AutoModelForImageTextToText if self.is_multimodal else AutoModelForCausalLM

    @property
    def context(self) -> int | None:
        """The most tokens that the model can take, if its config says."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Load the tokenizer. An adapter without one uses that of its base."""
        name = self.name if self._has_file(self.name, "tokenizer_config.json") else self.base
        with self._explaining_failure():
            tokenizer = AutoTokenizer.from_pretrained(name, **self._code_options(name))
        # Without its files, transformers makes an empty tokenizer and says nothing.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(
                f"{self.key}={self.name} has no tokenizer. Save the tokenizer beside the weights."
            )
        if self.is_multimodal:
            tokenizer.chat_template = self.processor().chat_template(tokenizer)
        return tokenizer

    def processor(self) -> ProcessorFiles:
        """Return a multimodal checkpoint's processor. An adapter without one uses its base's."""
        has_processor = any(self._has_file(self.name, file) for file in PROCESSOR_CONFIGS)
        name = self.name if has_processor else self.base
        return ProcessorFiles(name, self.config, self._hub_options(name), self.processor_kwargs)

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
        ids = []
        for declared in declarations:
            ids += declared if isinstance(declared, list) else [declared]
        # A config class's default id may lie outside a small vocabulary.
        usable = frozenset(i for i in ids if i is not None and 0 <= i < text_config.vocab_size)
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
        config = copy.deepcopy(self.config)
        for name, value in config_changes.items():
            setattr(config, name, value)
        with self._explaining_failure():
            model, report = auto_class.from_pretrained(
                self.base,
                config=config,
                dtype=torch.float32,
                use_safetensors=True,
                output_loading_info=True,
                **self._code_options(self.base),
            )
            missing = set(report["missing_keys"])
            head_comes_later = new_head or (self.is_adapter and self.is_classifier)
            self._refuse_missing_weights(missing, head_comes_later, description)
            adapted = self._attach_adapter(model, new_head) if self.is_adapter else None
            # The fingerprint comes before the merge, whose last bits differ between machines.
            fingerprint = _fingerprint(
                weight
                for name, weight in model.named_parameters()
                if name.replace(".original_module", "") not in missing
            )
            if adapted is not None:
                model = adapted.merge_and_unload()
        # The model is never put back in training mode, which keeps every kind of dropout off.
        return LoadedModel(model.eval().requires_grad_(True), fingerprint)

    def _find_base(self) -> str:
        if not self._has_file(self.name, "adapter_config.json"):
            return self.name
        if not self._has_file(self.name, ADAPTER_WEIGHTS):
            raise UserError(
                f"{self.key}={self.name} has no {ADAPTER_WEIGHTS}, and pickles are not loaded."
            )
        with self._explaining_failure():
            return self._adapter_config().base_model_name_or_path

    def _adapter_config(self) -> PeftConfig:
        return PeftConfig.from_pretrained(self.name, **self._hub_options(self.name))

    def _adapter_labels(self) -> int | None:
        """Return the number of outputs of the score head that the adapter brings, if any."""
        path = cached_file(self.name, ADAPTER_WEIGHTS, **self._hub_options(self.name))
        with safe_open(path, "pt") as file:
            names = file.keys()
            for name in names:
                if name.endswith((".score.weight", ".classifier.weight")):
                    return file.get_slice(name).get_shape()[0]
        return None

    def _attach_adapter(self, model: PreTrainedModel, new_head: bool) -> PeftModel:
        config = self._adapter_config()
        if new_head:
            config.task_type = None  # the head that it was made for is gone
        return PeftModel.from_pretrained(
            model, self.name, config=config, torch_device="cpu", **self._hub_options(self.name)
        )

    def _refuse_missing_weights(
        self, missing: set[str], head_comes_later: bool, description: str
    ) -> None:
        if head_comes_later:
            missing = {name for name in missing if not name.startswith(_HEAD_PREFIXES)}
        if missing:
            raise UserError(
                f"{self.key}={self.name} is not a trained {description}: "
                f"it has no weights for {min(missing)}."
            )

    def _hub_options(self, name: str) -> dict[str, Any]:
        return {"local_files_only": is_local(name, self.key)}

    def _code_options(self, name: str) -> dict[str, Any]:
        return self._hub_options(name) | {"trust_remote_code": self.trust_remote_code}

    def _has_file(self, name: str, file: str) -> bool:
        if Path(name).exists():
            return Path(name, file).exists()
        try:
            return cached_file(name, file, **self._hub_options(name)) is not None
        except OSError:
            return False

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            if "trust_remote_code" in str(error):
                advice = "If you trust its code, set model.trust_remote_code=true."
            else:
                advice = (
                    "It must be a hub id or folder with a config, a tokenizer and safetensors "
                    "weights."
                )
            raise UserError(
                f"Cannot load {self.key}={self.name}: {first_line(error)}\n{advice}"
            ) from error


def _fingerprint(weights: Iterable[Tensor]) -> str:
    """Digest about a thousand numbers of each weight, which is quick at any size."""
    digest = hashlib.sha256()
    for weight in weights:
        stride = weight.numel() // 1021 + 1
        sample = weight.detach().flatten()[::stride]
        digest.update(str(tuple(weight.shape)).encode() + sample.float().numpy().tobytes())
    return digest.hexdigest()[:16]
