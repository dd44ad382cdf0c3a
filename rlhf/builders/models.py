"""Load the models that a run needs, and no others, and put them on their ranks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from peft import LoraConfig
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

from rlhf.config.schema import Config
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.capabilities import enable_fast_path, is_fast
from rlhf.inference.sampler_model import InferenceCopy
from rlhf.models.loading import Pretrained, suit_to_device, transformer_layers
from rlhf.models.lora import adapters_off, add_lora
from rlhf.models.actor_critic import Critic, Policy, ValueHead
from rlhf.utils.seeding import derive_seed


@dataclass
class Models:
    """`policy` and `critic` own the weights. To run one with gradients, call its `_runner`."""

    policy: Policy
    policy_runner: nn.Module
    critic: Critic | None  # a separate one; a shared one is `policy.value_head`
    critic_runner: nn.Module | None
    frozen_reference: Policy | None
    has_reference: bool
    inference: InferenceCopy
    lora: LoraConfig | None
    fingerprints: dict[str, str]

    @property
    def all_fast(self) -> bool:
        return all(
            is_fast(network.model) for network in (self.policy, self.critic) if network is not None
        )

    @contextmanager
    def reference(self, world: World) -> Iterator[Policy]:
        """The policy as it was at step 0."""
        if self.frozen_reference is None:
            with adapters_off(self.policy):
                yield self.policy
        else:
            with world.resident(self.frozen_reference):
                yield self.frozen_reference

    def trained(self) -> dict[str, dict[str, nn.Parameter]]:
        """The parameters that learn, by name, under `policy` and `critic`."""
        parts: dict[str, nn.Module | None] = {
            "policy": self.policy.model,
            "critic": self.critic or self.policy.value_head,
        }
        return {
            role: {name: weight for name, weight in part.named_parameters() if weight.requires_grad}
            for role, part in parts.items()
            if part is not None
        }


def load_models(
    config: Config,
    source: Pretrained,
    world: World,
    needs_reference: bool,
    critic_source: Pretrained | None,
    shared: bool,
) -> Models:
    """Collective. `critic_source` is the start of a separate critic, and `shared` asks for a value head instead."""
    model = load_policy(source)
    fingerprints = {"model.name": source.fingerprint}
    inference = InferenceCopy(model, world, static=config.rollout.compile)
    as_policy = partial(
        Policy, temperature=config.rollout.temperature, head_rows=_head_rows(config)
    )

    reference = None
    if needs_reference and not config.model.lora.rank:
        reference = as_policy(copy.deepcopy(model).requires_grad_(False))
        suit_to_device(reference.model, world)
        world.place_frozen(reference, transformer_layers(reference.model))

    lora = make_trainable(model, config, world, "policy")
    value_head = ValueHead(model.get_output_embeddings().weight.shape[1]) if shared else None
    policy = as_policy(model, value_head=value_head, critic_trains_trunk=config.critic.train_trunk)
    policy_runner = world.place_trained(policy, transformer_layers(model))

    critic = critic_runner = None
    if critic_source is not None:
        critic = _load_critic(critic_source)
        fingerprints["critic.name"] = critic_source.fingerprint
        make_trainable(critic.model, config, world, "critic")
        critic_runner = world.place_trained(critic, transformer_layers(critic.model))
    return Models(
        policy,
        policy_runner,
        critic,
        critic_runner,
        reference,
        needs_reference,
        inference,
        lora,
        fingerprints,
    )


def load_policy(source: Pretrained) -> PreTrainedModel:
    model = source.load(AutoModelForCausalLM, "causal language model")
    enable_fast_path(model, "policy")
    return model


def _head_rows(config: Config) -> int:
    return max(16, config.update.microbatch_tokens // 4)


def _load_critic(source: Pretrained) -> Critic:
    if source.is_classifier:
        model = source.load(AutoModelForSequenceClassification, "reward model")
        score = getattr(model, "score", None)
        if not isinstance(score, nn.Linear) or score.out_features != 1:
            raise UserError(
                f"critic.name={source.name} must be a causal model with a single score, or a language model."
            )
        head = ValueHead(score.in_features)
        head.load_state_dict(score.state_dict(), strict=False)
    else:
        model = source.load(AutoModelForCausalLM, "causal language model")
        head = ValueHead(model.get_output_embeddings().weight.shape[1])
    enable_fast_path(model.base_model, "critic")
    return Critic(model.base_model, head)


def make_trainable(
    model: PreTrainedModel, config: Config, world: World, role: str
) -> LoraConfig | None:
    lora = None
    if config.model.lora.rank:
        lora = add_lora(model, config.model.lora, derive_seed(config.run.seed, "lora", role))
    suit_to_device(model, world)
    if config.model.activation_checkpointing:
        if not transformer_layers(model):
            raise UserError(
                f"Cannot find the {role}'s layers. Set model.activation_checkpointing=false."
            )
        # transformers' own switch works only in training mode, which would turn dropout on.
        for layer in transformer_layers(model):
            layer.forward = partial(
                checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
            )
    return lora
