"""The policy, with the models that go with it: its critic, its reference and any teacher."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic

import torch
from torch import Tensor, nn

from rlhf.algorithms import exact_kl
from rlhf.checkpoint.tensors import StoredTensor
from rlhf.config.checks import check_model
from rlhf.config.schema import (
    CriticConfig,
    DataConfig,
    LoraConfig,
    ModelConfig,
    ParallelConfig,
    RolloutConfig,
    TeacherConfig,
    UpdateConfig,
)
from rlhf.config.schema.option import section
from rlhf.core.collators import Sample
from rlhf.core.critic import RidgeCritic
from rlhf.core.microbatches import LocalMicrobatch, MicrobatchRunner, TokenScores, episode_runner
from rlhf.core.teacher import Teacher, TeacherScorer
from rlhf.data.episode import Episode
from rlhf.distributed.launch import follow_launcher
from rlhf.distributed.tensors import local_shard
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.actor_critic import (
    Critic,
    HeadClass,
    PolicyNetwork,
    Reference,
    Trainable,
    ValueHead,
    trained_parameters,
)
from rlhf.models.export.exporter import Exporter
from rlhf.models.export.usage import Usage
from rlhf.models.head import Entropy
from rlhf.models.loading.loader import LOADING_ADVICE, LoadedNetwork, ModelLoader
from rlhf.models.loading.policy_files import PolicyFiles
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.loading.trained import open_policy
from rlhf.models.teacher import LocalTeacher
from rlhf.utils.devices import memory_advice
from rlhf.utils.files import check_output_folder

_REFERENCE = "reference/"
_RIDGE = "ridge/"
_CHAT_KEYS = ("chat", "chat_template", "chat_template_kwargs")


class BasePolicy(Generic[Sample]):
    """What the `Updater` needs of any policy, whether it writes text or picks among choices.

    Attributes:
        actor: The policy's network, which holds the critic's head if the two share a trunk.
        critic: A separate critic, or None.
        ridge: The critic that is solved for and not trained, or None.
        runner: Runs the networks a microbatch at a time.
        parameters: The weights that learn, by role (`policy` or `critic`) and then by name.
        reference: Opens a context that yields the reference model, or is None.
        version: How many times it has been updated.
        updates_once: Whether its `Updater` takes one optimiser step for each experience, and reads
            no log-probabilities before that step's own pass.
    """

    def __init__(
        self,
        actor: Trainable,
        runner: MicrobatchRunner[Sample],
        parameters: dict[str, dict[str, nn.Parameter]],
        reference: Reference | None = None,
        critic: Trainable | None = None,
        exact_kl: Callable[[Tensor, Tensor, str], Tensor] = exact_kl,
    ) -> None:
        self.actor = actor
        self.critic = critic
        self.runner = runner
        self.world = runner.world
        self.precision = runner.precision
        self.parameters = parameters
        self.reference = reference
        self.exact_kl = exact_kl
        self.ridge: RidgeCritic | None = None
        self.teacher: TeacherScorer | None = None
        self.version = 0
        self.updates_once = False
        self._reference_weights: dict[str, Tensor] = {}

    @property
    def has_critic(self) -> bool:
        """Whether it has a critic of any kind."""
        return "critic" in self.parameters or self.ridge is not None

    @property
    def teacher_in_loss(self) -> LocalTeacher | None:
        """The teacher, if the update compares the policy with it over the whole vocabulary."""
        if self.teacher is None or self.teacher.is_sampled:
            return None
        assert isinstance(self.teacher.teacher, LocalTeacher)
        return self.teacher.teacher

    def passes(
        self, microbatch: LocalMicrobatch, entropy: Entropy, critic_only: bool = False
    ) -> Iterator[tuple[Trainable, dict[str, Any]]]:
        """Yield each network that learns from a microbatch, with the options of its pass."""
        # While only the critic learns, the policy runs only if the critic is its value head.
        if self.critic is None or not critic_only:
            options: dict[str, Any] = {"entropy": entropy, "values_only": critic_only}
            if self.teacher_in_loss is not None and not critic_only:
                options["teacher"] = self.teacher_in_loss.targets(microbatch.inputs)
            yield self.actor, options
        if self.critic is not None:
            yield self.critic, {}

    def reset_reference(self) -> None:
        """Make the policy, as it is now, its own reference. Every rank must call this."""
        weights = self.parameters["policy"]
        self._reference_weights = {name: weights[name].detach().clone() for name in weights}
        self.reference = self._with_reference_weights

    @contextmanager
    def _with_reference_weights(self) -> Iterator[nn.Module]:
        """Lend the policy's network to the reference, so an adapter needs no second model."""

        @torch.no_grad()
        def swap() -> None:
            for name, weight in self.parameters["policy"].items():
                ours, theirs = local_shard(weight), local_shard(self._reference_weights[name])
                held = ours.clone()
                ours.copy_(theirs)
                theirs.copy_(held)

        swap()
        try:
            yield self.actor.module
        finally:
            swap()

    def own_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield what the optimiser does not save: a ridge critic, and a reference once reset."""
        if self.ridge is not None:
            yield from ((_RIDGE + name, value) for name, value in vars(self.ridge).items())
        for name, weight in self._reference_weights.items():
            yield _REFERENCE + name, weight

    def without_own(
        self, tensors: Iterable[tuple[str, StoredTensor]]
    ) -> Iterator[tuple[str, StoredTensor]]:
        """Take what `own_tensors` gave out of a checkpoint's tensors, and yield the rest."""
        for key, value in tensors:
            if key.startswith(_RIDGE) and self.ridge is not None:
                self.ridge = replace(self.ridge, **{key.removeprefix(_RIDGE): value.read()})
                continue
            if not key.startswith(_REFERENCE):
                yield key, value
                continue
            name = key.removeprefix(_REFERENCE)
            self._reference_weights[name] = value.read_like(self.parameters["policy"][name])
            self.reference = self._with_reference_weights


class Policy(BasePolicy[Episode]):
    """A language model that learns, placed on the ranks. Make one with `Policy.load`.

    Attributes:
        model: The transformers model. Under FSDP2 its weights are this rank's shards.
        tokenizer: Its tokenizer.
        temperature: Divides the logits, in sampling and in training alike.
        reference: The policy as it was at the start, for `make_experience`, or None.
        version: How many times it has been updated.
    """

    actor: LoadedNetwork[PolicyNetwork]
    critic: LoadedNetwork[Critic] | None

    def __init__(
        self,
        files: PolicyFiles,
        loader: ModelLoader,
        *,
        temperature: float = 1.0,
        reference: bool = False,
        ridge: bool = False,
        head: HeadClass | None = None,
        critic: Pretrained | None = None,
        critic_trains_trunk: bool = False,
        teacher: tuple[Teacher, TeacherConfig] | None = None,
        use: str = "rl",
    ) -> None:
        """Load the networks. `head` goes on the separate `critic` if there is one.

        `use` is `rl`, `supervised`, or `evaluation` for a model that every rank holds whole.
        """
        self.files = files
        self.loader = loader
        self.tokenizer = files.tokenizer
        self.temperature = temperature
        with loader.world.phase("load"), memory_advice(LOADING_ADVICE):
            shared_head = head if critic is None else None
            actor = loader.load_policy(
                files.source, temperature, reference, shared_head, critic_trains_trunk, use
            )
            own_critic = None if critic is None else loader.load_critic(critic, head)
        network = actor.module
        self.model = network.model

        parameters = {"policy": trained_parameters(network.model)}
        capabilities = [network.capabilities]
        if own_critic is not None:
            parameters["critic"] = trained_parameters(own_critic.module)
            capabilities.append(own_critic.module.capabilities)
        elif network.value_head is not None:
            parameters["critic"] = trained_parameters(network.value_head)
        if teacher is not None and isinstance(teacher[0], LocalTeacher):
            capabilities.append(teacher[0].capabilities)
        runner = episode_runner(capabilities, loader)
        # The policy holds the only handle on its reference, so a reset frees the frozen copy.
        super().__init__(
            replace(actor, reference=None), runner, parameters, actor.reference, own_critic
        )
        self.ridge = RidgeCritic() if ridge else None
        if teacher is not None:
            self.teacher = TeacherScorer(*teacher, network, runner)

    @classmethod
    def load(
        cls,
        name: str | Path,
        world: World | None = None,
        *,
        value_head: bool | str | HeadClass = False,
        critic: str | Path | None = None,
        critic_trains_trunk: bool = False,
        reference: bool = False,
        temperature: float = 1.0,
        lora: int | Mapping[str, Any] = 0,
        parallel: str | Mapping[str, Any] = "auto",
        microbatch_tokens: int | str = "auto",
        images: bool = False,
        seed: int = 0,
        **options: Any,
    ) -> "Policy":
        """Load a language model to train. Every rank must call this.

        Args:
            name: A hub id, a folder, or a run's checkpoint.
            world: The ranks. None makes a `World()`.
            value_head: Whether it gets a critic that shares its trunk. True is the ridge
                regression. `gradient` is a head that the optimiser trains, and so is a class.
            critic: The model that a separate critic starts from.
            critic_trains_trunk: Whether the loss of a trained value head reaches the policy too.
            reference: Whether the policy as it is now is kept, as `reference`.
            temperature: Divides the logits, in sampling and in training alike.
            lora: The rank of an adapter, or the keys of `model.lora`. 0 trains all weights.
            parallel: `ddp`, `fsdp2`, or the keys of the `parallel` section. `auto` is DDP unless
                the launcher asks for FSDP2.
            microbatch_tokens: The most tokens in a forward pass, which changes only rounding.
            images: Whether its prompts will hold images.
            seed: Decides how an adapter or a head starts.
            **options: Other keys of the `model` section, such as `precision`, and `chat`,
                `chat_template` and `chat_template_kwargs` of the `data` section.

        Returns:
            The policy.

        Example:
            ```python
            policy = rlhf.Policy.load("distilbert/distilgpt2", value_head=True, reference=True)
            ```
        """
        world = world or World()
        data = section(DataConfig, {key: options.pop(key) for key in _CHAT_KEYS if key in options})
        adapter = section(LoraConfig, {"rank": lora} if isinstance(lora, int) else lora)
        model = section(ModelConfig, options, name=str(name), lora=adapter)
        layout = section(
            ParallelConfig, {"mode": parallel} if isinstance(parallel, str) else parallel
        )
        model, layout = follow_launcher(model, layout)
        check_model(model, layout)
        update = section(UpdateConfig, microbatch_tokens=microbatch_tokens)
        section(RolloutConfig, temperature=temperature)
        head = value_head if callable(value_head) else None
        if isinstance(value_head, str) and section(CriticConfig, fit=value_head).fit == "gradient":
            head = ValueHead
        if critic_trains_trunk and (head is None or critic is not None):
            raise UserError(
                'critic_trains_trunk needs a shared head: value_head="gradient", or a class.'
            )
        with world.propagate_errors():
            files = PolicyFiles(open_policy(model, None), data)
            critic_source = None if critic is None else files.open_critic(str(critic), model)
            if images and files.image_store is None:
                raise UserError(f"{name} reads only text. Leave images=True out.")
        loader = ModelLoader(
            world, model, layout, update, seed, files.image_store if images else None
        )
        policy = cls(
            files,
            loader,
            temperature=temperature,
            reference=reference,
            ridge=bool(value_head) and head is None and critic is None,
            head=head,
            critic=critic_source,
            critic_trains_trunk=critic_trains_trunk,
        )
        policy.exporter  # noqa: B018 (it reads the base's files, which may be gone by the end)
        return policy

    def score(self, episodes: list[Episode], with_logprobs: bool) -> TokenScores:
        """Return this rank's values, and log-probabilities if asked. Every rank must call this.

        They are (N,) each, with the responses laid end to end. What is not computed is 0. A ridge
        critic gets states in place of values.
        """
        network = self.actor.module
        scores = TokenScores.zeros(sum(episode.response_width for episode in episodes))
        with_states = self.ridge is not None
        if with_logprobs or with_states or network.value_head is not None:
            with self.world.phase("policy"):
                scores = self.runner.score(
                    network, episodes, values_only=not with_logprobs, with_states=with_states
                )
        if self.critic is not None:
            with self.world.phase("critic"):
                values = self.runner.score(self.critic.module, episodes).values
            scores = scores._replace(values=values)
        return scores

    @cached_property
    def exporter(self) -> Exporter:
        """What writes it out. Every rank must ask for it at the same point."""
        files = self.files
        usage = files.usage or Usage(files.stop_ids)
        return Exporter(
            self.actor.weights, self.actor.lora, files.source, self.tokenizer, self.world, usage
        )

    def save(self, folder: str | Path) -> None:
        """Write the model, or its adapter, as transformers loads it. Every rank must call this.

        Args:
            folder: A new or empty folder. Nothing that is there already is ever replaced.
        """
        path = Path(folder).expanduser().absolute()
        self.world.on_main(lambda: check_output_folder(path))
        self.exporter.export(path)
