"""Load the models that a run needs, and no others, and put them on their ranks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

import torch
from peft import LoraConfig
from torch import nn
from transformers import PreTrainedModel

from rlhf.checkpoint.formats import Checkpoint
from rlhf.config.schema import Config, ModelConfig, ParallelConfig, UpdateConfig
from rlhf.data.image_store import ImageStore
from rlhf.distributed.parallelize import Parallelizer, check_shard_ranks
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.kernels.cpu.runtime import keep_freed_memory
from rlhf.models.actor_critic import (
    Critic,
    HeadClass,
    OwnHead,
    PolicyNetwork,
    Reference,
    Trainable,
    ValueHead,
    trained_parameters,
)
from rlhf.models.adapters.lora import adapters_off, add_lora
from rlhf.models.adapters.quantization import packed_layers
from rlhf.models.capabilities import Capabilities, enable_fast_paths
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.loading.sharded import ModelReader, apply_precision
from rlhf.models.loading.stand_ins import quick_random_weights, unknown_weights
from rlhf.models.loading.stored_names import adapted_paths
from rlhf.models.longrope import score_as_sampled
from rlhf.models.precision import Precision
from rlhf.models.reward_model import RewardModel
from rlhf.models.score_models import single_score_head
from rlhf.models.structure import (
    checkpoint_activations,
    freeze_encoders,
    headless,
    transformer_layers,
)
from rlhf.models.vision.images import ban_media_tokens, enable_images
from rlhf.models.weights import ModelWeights
from rlhf.utils.devices import is_planned
from rlhf.utils.seeding import derive_seed

LOADING_ADVICE = (
    "The models do not fit. Set model.lora.rank, parallel.offload=true or parallel.mode=fsdp2."
)


Network = TypeVar("Network", PolicyNetwork, Critic)


@dataclass(frozen=True)
class LoadedNetwork(Trainable, Generic[Network]):
    """A network that learns, placed on the ranks.

    Attributes:
        weights: Reads its weights, for the sampler and the export.
        lora: The settings of its adapters, if it has any.
        fingerprint: Tells the checkpoint that it began from.
        reference: Gives the policy as it was at step 0, if that was asked for.
    """

    module: Network
    weights: ModelWeights
    lora: LoraConfig | None
    fingerprint: str
    reference: Reference | None = None


class ModelLoader:
    """Loads models as the sections of the config ask. Every rank must call each method.

    With `images`, the policy and the critic are made ready to be shown those.
    """

    def __init__(
        self,
        world: World,
        model: ModelConfig,
        layout: ParallelConfig,
        update: UpdateConfig,
        seed: int = 0,
        images: ImageStore | None = None,
    ) -> None:
        check_shard_ranks(layout, world.size)
        if world.device.type == "cpu" and not is_planned(world.device):
            keep_freed_memory()
            update = update.on_cpu()
        self.world = world
        self.model = model
        self.layout = layout
        self.update = update
        self.token_budget = update.token_budget
        self.seed = seed
        self.images = images
        self.precision = Precision.resolve(model.precision, world.device)
        self.parallel = Parallelizer(world, layout, self.precision.matmul_dtype)
        # DoRA starts from the norms of the weights, so it needs them before they are sharded.
        needs_weights = bool(model.lora.rank) and model.lora.dora
        self.reader = ModelReader(world, self.parallel.is_sharded and not needs_weights)
        self._resumed_names: list[str] | None = None

    @classmethod
    def of(cls, config: Config, world: World, images: ImageStore | None = None) -> "ModelLoader":
        """Return the loader of a run."""
        return cls(world, config.model, config.parallel, config.update, config.run.seed, images)

    def probe(self, model: PreTrainedModel, role: str) -> Capabilities:
        """Switch on the fast paths that the model can take, and its reading of any images."""
        with quick_random_weights(model):
            if self.images is None:
                return enable_fast_paths(model, role)
            return enable_images(model, self.images, role)

    def resume_from(self, checkpoint: Checkpoint | None) -> None:
        """Have the networks that are loaded next get the adapters that the checkpoint holds."""
        if checkpoint is not None and self.model.lora.rank:
            self._resumed_names = self.world.on_main(checkpoint.weight_names)

    def load_policy(
        self,
        source: Pretrained,
        temperature: float,
        with_reference: bool = False,
        head: HeadClass | None = None,
        critic_trains_trunk: bool = False,
        use: str = "rl",
    ) -> LoadedNetwork[PolicyNetwork]:
        """Load a language model. See `Policy` for its `use`."""
        load = source.load if use == "evaluation" else partial(self.reader.load, source)
        model, fingerprint = load(source.policy_class, "causal language model")
        score_as_sampled(model)
        capabilities = self.probe(model, "policy")
        if use != "supervised":  # Written text may hold a placeholder, and a sampled one may not.
            ban_media_tokens(model)
        settings = (capabilities, temperature, self.update.head_chunk_size)
        if use == "evaluation":
            policy = PolicyNetwork(model.to(self.world.device), *settings)
            return LoadedNetwork(policy, policy, ModelWeights(model), None, fingerprint)

        # The copy is made before the policy gets adapters or is sharded.
        reference = None
        if with_reference and not self.model.lora.rank:
            frozen = PolicyNetwork(copy.deepcopy(model).requires_grad_(False), *settings)
            reference = self.place_reference(frozen, frozen.model)
        value_head = head and self._new_head(head, _hidden_size(model))
        policy = PolicyNetwork(model, *settings, value_head, critic_trains_trunk)
        if with_reference and reference is None:
            reference = partial(adapters_off, policy)
        loaded = self.make_trainable(policy, ModelWeights(model), fingerprint, "policy")
        return replace(loaded, reference=reference)

    def load_critic(self, source: Pretrained, head: HeadClass | None) -> LoadedNetwork[Critic]:
        """Load a separate critic. Without a `head` of the user's, it keeps a reward model's."""
        head = head or ValueHead
        if source.is_classifier:
            model, fingerprint = self.reader.load(source, source.classifier_class, "reward model")
            score = single_score_head(model)
            if score is None:
                raise UserError(
                    f"critic.name={source.name} must be a causal model with a single score, or a "
                    "language model."
                )
            value_head = self._new_head(head, score.in_features)
            if head is ValueHead:
                value_head.load_state_dict(score.state_dict(), strict=False)
        else:
            model, fingerprint = self.reader.load(
                source, source.policy_class, "causal language model"
            )
            value_head = self._new_head(head, _hidden_size(model))
        trunk = headless(model)
        score_as_sampled(trunk)
        critic = Critic(trunk, self.probe(trunk, "critic"), value_head)
        return self.make_trainable(critic, ModelWeights(trunk), fingerprint, "critic")

    def load_reward_model(self, source: Pretrained, label: int | None) -> RewardModel:
        """Load a frozen model that scores whole sequences."""
        reader = ModelReader(self.world, self.parallel.is_sharded)
        return RewardModel(source, label, self.token_budget, reader, self.parallel, self.precision)

    def _new_head(self, head: HeadClass, hidden_size: int) -> nn.Module:
        if head is ValueHead:
            return ValueHead(hidden_size)
        with torch.random.fork_rng([]):  # Every rank must start it alike.
            torch.default_generator.manual_seed(derive_seed(self.seed, "head"))
            module = head(hidden_size)
        if not isinstance(module, nn.Module) or not trained_parameters(module):
            raise UserError("critic.head must be a torch.nn.Module that has weights to train.")
        return OwnHead(module)

    def make_trainable(
        self, network: Network, weights: ModelWeights, fingerprint: str, role: str
    ) -> LoadedNetwork[Network]:
        """Give a network its adapters, precision and activation checkpointing, and place it."""
        model = network.model
        if self.parallel.is_sharded and packed_layers(model):
            raise UserError(
                f"The {role} is stored in 4 bits, and cannot be sharded. Set parallel.mode=ddp."
            )
        lora = None
        if self.model.lora.rank:
            seed = derive_seed(self.seed, "lora", role)
            with unknown_weights(model):
                lora = add_lora(model, self.model.lora, seed, self._resumed_adapters(role))
        else:
            weights.round_as_used(self.precision.compute_dtype)
        freeze_encoders(model)
        apply_precision(model, self.precision)
        offload = self.layout.offload_activations
        if self.model.activation_checkpointing or offload:
            checkpoint_activations(model, role, offload)
        wrapped = self.parallel.place_trained(network, transformer_layers(model))
        return LoadedNetwork(network, wrapped, weights, lora, fingerprint)

    def place_reference(self, frozen: nn.Module, transformer: PreTrainedModel | None) -> Reference:
        """Place a frozen copy of a policy. `transformer` is the Hugging Face model within it."""
        layers = []
        if transformer is not None:
            apply_precision(transformer, self.precision)
            layers = transformer_layers(transformer)
        self.parallel.place_frozen(frozen, layers)

        @contextmanager
        def reference() -> Iterator[nn.Module]:
            with self.parallel.on_device(frozen):
                yield frozen

        return reference

    def _resumed_adapters(self, role: str) -> frozenset[str] | None:
        if self._resumed_names is None:
            return None
        # A reward model in training is saved as the policy.
        return adapted_paths(self._resumed_names, "critic" if role == "critic" else "policy")


def _hidden_size(model: PreTrainedModel) -> int:
    return model.get_output_embeddings().weight.shape[1]
