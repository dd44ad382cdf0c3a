"""Load Hugging Face checkpoints: safetensors only, in float32, with dropout off."""

import copy
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from rlhf.distributed.world import World
from rlhf.errors import UserError, first_line
from rlhf.kernels.cpu.fused import fuse_layers
from rlhf.kernels.cpu.linear import LINEAR_LAYERS, speed_up_linears
from rlhf.utils.hub import is_local


@dataclass
class Pretrained:
    """A model by hub id or folder, or an adapter with the model beneath it. Making one loads no weights."""

    name: str
    key: str  # the config key that named it, for messages
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        self.base = self.name
        if self._has("adapter_config.json"):
            if not self._has("adapter_model.safetensors"):
                raise UserError(
                    f"{self.key}={self.name} has no adapter_model.safetensors, and pickles are not loaded."
                )
            with self._explaining():
                self.base = PeftConfig.from_pretrained(
                    self.name, **self._where(self.name)
                ).base_model_name_or_path
        with self._explaining():
            self.config = AutoConfig.from_pretrained(self.base, **self._options(self.base))
            if self.is_adapter and (labels := self._adapter_labels()):
                self.config.num_labels, self.config.architectures = (
                    labels,
                    ["PeftModelForSequenceClassification"],
                )

    def _adapter_labels(self) -> int | None:
        """The outputs of the score head that an adapter brings, if it brings one."""
        with safe_open(
            cached_file(self.name, "adapter_model.safetensors", **self._where(self.name)), "pt"
        ) as file:
            heads = [
                name
                for name in file.keys()  # noqa: SIM118
                if name.endswith((".score.weight", ".classifier.weight"))
            ]
            return file.get_slice(heads[0]).get_shape()[0] if heads else None

    @property
    def is_classifier(self) -> bool:
        return any(
            name.endswith("ForSequenceClassification") for name in self.config.architectures or ()
        )

    @property
    def is_adapter(self) -> bool:
        return self.base != self.name

    @property
    def context(self) -> int | None:
        """The most tokens that the model can take, if it says."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        name = self.name if self._has("tokenizer_config.json") else self.base
        with self._explaining():
            tokenizer = AutoTokenizer.from_pretrained(name, **self._options(name))
        # Without its files, transformers makes an empty tokenizer and says nothing.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(
                f"{self.key}={self.name} has no tokenizer. Save the tokenizer beside the weights."
            )
        return tokenizer

    def eos_ids(self, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
        """Every id that the tokenizer, the model's config or its generation config calls an end."""
        declared = [
            tokenizer.eos_token_id,
            getattr(self.config.get_text_config(), "eos_token_id", None),
        ]
        if self._has("generation_config.json", self.base):
            declared.append(
                GenerationConfig.from_pretrained(self.base, **self._where(self.base)).eos_token_id
            )
        ids = {
            i
            for entry in declared
            for i in (entry if isinstance(entry, list) else [entry])
            if i is not None
        }
        # A config class's default id may lie outside a small vocabulary.
        if not (
            usable := frozenset(i for i in ids if 0 <= i < self.config.get_text_config().vocab_size)
        ):
            raise UserError(
                f"{self.key}={self.name} declares no EOS token, so no response could end. "
                "Set eos_token in its tokenizer, or eos_token_id in its config."
            )
        return usable

    def load(self, auto_class: Any, what: str, new_head: bool = False) -> PreTrainedModel:
        """An adapter is merged in, and `fingerprint` is set. `what` names the kind of model that `auto_class` loads."""
        with self._explaining():
            model, report = auto_class.from_pretrained(
                self.base,
                config=copy.deepcopy(self.config),
                dtype=torch.float32,
                use_safetensors=True,
                output_loading_info=True,
                **self._options(self.base),
            )
            head_comes_later = new_head or (self.is_adapter and self.is_classifier)
            absent = set(report["missing_keys"])
            if missing := sorted(
                k
                for k in absent
                if not (head_comes_later and k.startswith(("score.", "classifier.", "pooler.")))
            ):
                raise UserError(
                    f"{self.key}={self.name} is not a trained {what}: it has no weights for {missing[0]}."
                )
            if self.is_adapter:
                adapter = PeftConfig.from_pretrained(self.name, **self._where(self.name))
                adapter.task_type = (
                    None if new_head else adapter.task_type
                )  # the head that it was made for is gone
                options = {"config": adapter, "torch_device": "cpu"} | self._where(self.name)
                adapted = PeftModel.from_pretrained(model, self.name, **options)
            # Taken before the merge, whose last bits differ between machines.
            self.fingerprint = _fingerprint(
                w
                for name, w in model.named_parameters()
                if name.replace(".original_module", "") not in absent
            )
            if self.is_adapter:
                model = adapted.merge_and_unload()
        # Never put back in training mode: that is what keeps every kind of dropout off.
        return model.eval().requires_grad_(True)

    def _where(self, name: str) -> dict[str, Any]:
        return {"local_files_only": is_local(name, self.key)}

    def _options(self, name: str) -> dict[str, Any]:
        return self._where(name) | {"trust_remote_code": self.trust_remote_code}

    def _has(self, file: str, name: str | None = None) -> bool:
        name = name or self.name
        where = self._where(name)
        if Path(name).exists():
            return (Path(name) / file).exists()
        try:
            return cached_file(name, file, **where) is not None
        except OSError:
            return False

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            advice = (
                "If you trust its code, set model.trust_remote_code=true."
                if "trust_remote_code" in str(error)
                else "It must be a hub id or folder with a config, a tokenizer and safetensors weights."
            )
            raise UserError(
                f"Cannot load {self.key}={self.name}: {first_line(error)}\n{advice}"
            ) from error


def transformer_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The repeated blocks, which are the units of sharding and of activation checkpointing."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    stacks = (
        module
        for module in model.modules()
        if isinstance(module, nn.ModuleList) and len(module) == depth
    )
    return list(next(stacks, []))


def suit_to_device(model: PreTrainedModel, world: World) -> None:
    """Call it once it is settled which weights are frozen. It changes no result beyond rounding."""
    if world.bf16:
        # Frozen matrices are stored as autocast would round them, which halves their memory.
        embedding = model.get_input_embeddings().weight
        for module in model.modules():
            if (
                isinstance(module, LINEAR_LAYERS)
                and not module.weight.requires_grad
                and module.weight is not embedding
            ):
                module.to(torch.bfloat16)
    elif world.device.type == "cpu":
        fuse_layers(model)
        speed_up_linears(model)


def _fingerprint(weights: Iterable[Tensor]) -> str:
    """Tells checkpoints apart by a sample of each weight, which is quick at any size."""
    digest = hashlib.sha256()
    for weight in weights:
        sample = weight.detach().flatten()[:: weight.numel() // 1021 + 1]
        digest.update(str(tuple(weight.shape)).encode() + sample.float().numpy().tobytes())
    return digest.hexdigest()[:16]
