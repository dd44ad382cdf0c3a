"""Load the policy that a training checkpoint holds, as a plain model."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig as PeftLoraConfig
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.checkpoint.formats import Checkpoint, is_checkpoint, read_checkpoint, verify
from rlhf.checkpoint.resume import RESUME_KEYWORDS
from rlhf.checkpoint.run_folder import read_run_id
from rlhf.config.schema import DataConfig, LoraConfig, ModelConfig
from rlhf.config.stored import stored_settings
from rlhf.data.template import set_chat_template
from rlhf.errors import UserError
from rlhf.models.adapters.lora import add_lora, merge_adapters
from rlhf.models.adapters.quantization import widen_layers
from rlhf.models.loading.pretrained import LoadedModel, LoadOptions, Pretrained
from rlhf.models.loading.stored_names import StoredNames, adapted_paths
from rlhf.models.score_models import encoder_head, is_encoder
from rlhf.models.weights import ModelWeights


class Trained(Pretrained):
    """The model that a run began from, with the weights of one of its checkpoints laid over it.

    It stands wherever a `Pretrained` does. Adapters are merged in, and the critic is left out.

    Attributes:
        start: The model that the run began from, which may be another run's checkpoint.
        template_settings: The `data` section whose chat template the tokenizer is given, if any.
    """

    def __init__(self, checkpoint: Checkpoint, start: Pretrained) -> None:
        super().__init__(start.name, start.key, start.trust_remote_code, start.options)
        self.start = start
        self.config = start.config
        self.template_settings: DataConfig | None = getattr(start, "template_settings", None)
        self._checkpoint = checkpoint
        self._stage = checkpoint.config.get("stage", "rl")
        self._lora = LoraConfig(**checkpoint.config["model"]["lora"])
        self._has_new_head = self.is_classifier and not start.is_classifier
        if self._has_new_head:
            self.config.num_labels = 1
        if self.is_classifier:
            self.config.reward_format = checkpoint.state["run"].get("reward_format")

    @property
    def has_adapter_form(self) -> bool:
        """Whether it can be written as an adapter for a model that is stored whole."""
        return self._lora.rank > 0 and not self.is_classifier and is_stored_whole(self.start)

    @property
    def is_classifier(self) -> bool:
        return self._stage == "reward_model"

    @property
    def is_stored_as_used(self) -> bool:
        return False

    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = super().tokenizer()
        if self.template_settings is not None:
            set_chat_template(tokenizer, self.template_settings)
        return tokenizer

    def load(
        self, auto_class: Any, description: str, new_head: bool = False, **config_changes: Any
    ) -> LoadedModel:
        has_same_head = self.is_classifier == (auto_class is not self.policy_class)
        if has_same_head:
            model = self._load_start(auto_class, description, config_changes)
            self._lay_checkpoint_over(model)
            merge_adapters(model)
            if not self.options.keeps_4_bits:
                widen_layers(model, str(self._checkpoint.path))
        elif new_head:
            model = self._with_new_head(auto_class, config_changes)
        else:
            raise UserError(
                f"{self._checkpoint.path} was trained with stage={self._stage}, so it is not a "
                f"{description}."
            )
        return LoadedModel(model.requires_grad_(True), self._checkpoint.fingerprint)

    def load_with_adapter(self) -> tuple[PreTrainedModel, ModelWeights, PeftLoraConfig]:
        model = self._load_start(self.policy_class, "causal language model", {})
        weights = ModelWeights(model)
        lora = self._lay_checkpoint_over(model)
        assert lora is not None
        return model, weights, lora

    def beneath_adapter(self) -> Pretrained:
        self.start.processor_kwargs = self.processor_kwargs
        return self.start

    def _load_start(
        self, auto_class: Any, description: str, config_changes: dict[str, Any]
    ) -> PreTrainedModel:
        model, fingerprint = self.start.load(
            auto_class, description, self._has_new_head, **config_changes
        )
        check_base(self._checkpoint, self.name, fingerprint, self.key)
        return model

    def _lay_checkpoint_over(self, model: PreTrainedModel) -> PeftLoraConfig | None:
        lora = None
        if self._lora.rank:
            trunk = model.base_model if self.is_classifier else model
            stored = self._checkpoint.weight_names()
            lora = add_lora(trunk, self._lora, seed=0, resumed=adapted_paths(stored, "policy"))
        load_weights(self._as_trained(model), self._checkpoint, roles=("policy",))
        return lora

    def _with_new_head(self, auto_class: Any, config_changes: dict[str, Any]) -> PreTrainedModel:
        """Put the trained trunk under another head, as when a reward model starts from SFT."""
        trained, _ = self.load(self.policy_class, "causal language model")
        config = copy.deepcopy(self.config)
        config.update(config_changes)
        with torch.device("meta"):
            model_class = type(auto_class.from_config(config))
        return model_class.from_pretrained(
            None, config=config, state_dict=trained.state_dict(), dtype=torch.float32
        )

    def _as_trained(self, model: PreTrainedModel) -> nn.Module:
        """Arrange the model's parts under the names that its stage saves them by."""
        if self._stage == "reward_model":
            head = encoder_head(model) if is_encoder(self.config) else model.score
            return nn.ModuleDict({"model": model.base_model, "value_head": head})
        if self._stage == "rl":
            return model
        return nn.ModuleDict({"model": model})


def named_checkpoint(resume: str) -> Checkpoint | None:
    """Return the checkpoint that `run.resume` names, if it names one."""
    if resume in RESUME_KEYWORDS:
        return None
    return read_checkpoint(Path(resume))


def is_stored_whole(source: Pretrained) -> bool:
    """Whether a model's own files hold all of it, so that an adapter can name it as its base."""
    return not (source.is_adapter or isinstance(source, Trained))


def open_model(
    name: str, key: str, trust_remote_code: bool = False, options: LoadOptions | None = None
) -> Pretrained:
    """Return the model that a hub id, a folder or a training checkpoint holds."""
    if not is_checkpoint(Path(name)):
        if read_run_id(Path(name)) is not None:
            raise UserError(
                f"{key}={name} is a run's folder. Name its final/, or one of its checkpoints/."
            )
        return Pretrained(name, key, trust_remote_code, options)
    options = options or LoadOptions()
    if options.nf4 or options.revision:
        raise UserError(
            f"{key}={name} is a training checkpoint, to which model.quantization and "
            "model.revision do not apply. Write it out with rlhf export --merge, and name that."
        )
    checkpoint = verify(Path(name))
    return open_checkpoint(checkpoint, f"{name}'s base", trust_remote_code, None, options.tokenizer)


def open_checkpoint(
    checkpoint: Checkpoint,
    key: str,
    trust_remote_code: bool,
    base: str | None = None,
    tokenizer: str | None = None,
) -> Trained:
    """Return a checkpoint's model as its run would export it, with the run's chat template.

    `base` and `tokenizer` replace the names that the run gave. `key` names the base in messages.
    """
    settings = stored_settings(checkpoint.config, ("model.", "data.chat", "data.system_prompt"))
    if settings.model.kind == "choice":
        raise UserError(f"{checkpoint.path} holds a choice policy. It needs model.kind=choice.")
    base = base or settings.model.name
    options = LoadOptions.of_policy(settings.model)
    options = replace(options, tokenizer=tokenizer or options.tokenizer)
    if Path(base).exists():
        options = replace(options, revision=None)
    source = Trained(checkpoint, open_model(base, key, trust_remote_code, options))
    source.options = replace(source.options, keeps_4_bits=False)
    if settings.data.chat_template is not None and tokenizer is None:
        source.template_settings = settings.data
    return source


def open_policy(config: ModelConfig, checkpoint: Checkpoint | None) -> Pretrained:
    """Return the source of the policy: `model.name`, under a checkpoint if one is given."""
    options = LoadOptions.of_policy(config)
    source = open_model(config.name, "model.name", config.trust_remote_code, options)
    if checkpoint is not None:
        source = Trained(checkpoint, source)
    source.processor_kwargs = config.processor_kwargs
    return source


def check_base(
    checkpoint: Checkpoint, name: str, fingerprint: str, key: str = "model.name"
) -> None:
    """Refuse to lay a checkpoint over another model than the one its run began from."""
    if checkpoint.fingerprints["model.name"] != fingerprint:
        raise UserError(
            f"{key}={name} is not the model that {checkpoint.path} was trained from. Name that "
            "model as model.name beside run.resume, or as --base to rlhf export and rlhf chat."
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
