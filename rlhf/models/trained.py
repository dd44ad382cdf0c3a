"""Load the policy that a training checkpoint holds, as a plain model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.checkpoint.formats import Checkpoint, read_checkpoint
from rlhf.checkpoint.resume import RESUME_KEYWORDS
from rlhf.config.schema import LoraConfig, ModelConfig
from rlhf.errors import UserError
from rlhf.models.loading import LoadedModel, LoadOptions, Pretrained
from rlhf.models.lora import add_lora, merge_adapters
from rlhf.models.stored_names import StoredNames, adapted_paths


class Trained(Pretrained):
    """The model that a run began from, with the weights of one of its checkpoints laid over it.

    It stands wherever a `Pretrained` does. Adapters are merged in, and the critic is left out.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        base: str,
        key: str,
        trust_remote_code: bool = False,
        options: LoadOptions | None = None,
    ) -> None:
        super().__init__(base, key, trust_remote_code, options)
        self._checkpoint = checkpoint
        self._stage = checkpoint.config.get("stage", "rl")
        self._has_new_head = self.is_classifier and not super().is_classifier
        if self._has_new_head:
            self.config.num_labels = 1

    @property
    def is_classifier(self) -> bool:
        return self._stage == "reward_model"

    @property
    def is_stored_as_used(self) -> bool:
        return False

    def load(
        self, auto_class: Any, description: str, new_head: bool = False, **config_changes: Any
    ) -> LoadedModel:
        new_head = new_head or self._has_new_head
        model, fingerprint = super().load(auto_class, description, new_head, **config_changes)
        check_base(self._checkpoint, self.name, fingerprint)

        trunk = model.base_model if self.is_classifier else model
        lora = LoraConfig(**self._checkpoint.config["model"]["lora"])
        if lora.rank:
            stored = self._checkpoint.weight_names()
            add_lora(trunk, lora, seed=0, resumed=adapted_paths(stored, "policy"))
        load_weights(self._as_trained(model), self._checkpoint, roles=("policy",))
        merge_adapters(trunk)
        return LoadedModel(model.requires_grad_(True), self._checkpoint.fingerprint)

    def _as_trained(self, model: PreTrainedModel) -> nn.Module:
        """Arrange the model's parts under the names that its stage saves them by."""
        if self._stage == "reward_model":
            return nn.ModuleDict({"model": model.base_model, "value_head": model.score})
        if self._stage == "rl":
            return model
        return nn.ModuleDict({"model": model})


def named_checkpoint(resume: str) -> Checkpoint | None:
    """Return the checkpoint that `run.resume` names, if it names one."""
    if resume in RESUME_KEYWORDS:
        return None
    return read_checkpoint(Path(resume))


def open_policy(config: ModelConfig, checkpoint: Checkpoint | None) -> Pretrained:
    """Return the source of the policy: `model.name`, under a checkpoint if one is given."""
    options = LoadOptions.of_policy(config)
    if checkpoint is None:
        source = Pretrained(config.name, "model.name", config.trust_remote_code, options)
    else:
        source = Trained(checkpoint, config.name, "model.name", config.trust_remote_code, options)
    source.processor_kwargs = config.processor_kwargs
    return source


def check_base(checkpoint: Checkpoint, name: str, fingerprint: str) -> None:
    """Refuse to lay a checkpoint over another model than the one its run began from."""
    if checkpoint.fingerprints["model.name"] != fingerprint:
        raise UserError(
            f"model.name={name} is not the model that {checkpoint.path} was trained from. Name "
            f"that model as model.name, beside run.resume={checkpoint.path}."
        )


@torch.no_grad()
def load_weights(module: nn.Module, checkpoint: Checkpoint, roles: tuple[str, ...]) -> None:
    """Copy the checkpoint's weights of the roles "policy" or "critic" into an unsharded module."""
    parameters: dict[str, Tensor] = dict(module.named_parameters())
    names = StoredNames(parameters)
    for key, weight in checkpoint.weights():
        role, _, stored_name = key.partition(".")
        if role not in roles or names.is_obsolete(stored_name):
            continue
        name = names.find(stored_name)
        if name is None or parameters[name].shape != weight.shape:
            raise UserError(
                f"The weight {stored_name} of {checkpoint.path} does not fit this model."
            )
        parameters[name].copy_(weight)
