"""Build the training of a choice policy: from labels, by PPO, or the one after the other."""

import copy
import logging
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rlhf.algorithms.advantages import GAE
from rlhf.checkpoint.formats import is_checkpoint
from rlhf.classic.actor import Actor, DecisionCollator
from rlhf.classic.environment import Checked, environment_maker
from rlhf.classic.evaluator import ChoiceEvaluator
from rlhf.classic.gaussian import Bounds, GaussianPolicy
from rlhf.classic.networks import ChoicePolicy, EncoderPolicy
from rlhf.classic.situation import LabelledChoice, encode_labels
from rlhf.classic.source import VectorSource
from rlhf.classic.storage import MLP, full_state_dict, is_saved_policy, save_policy, starting_policy
from rlhf.classic.trainer import ChoiceTrainer
from rlhf.config.keys import with_changes
from rlhf.config.schema import Config
from rlhf.core.loop import RunContext, TrainingLoop
from rlhf.core.microbatches import MicrobatchRunner
from rlhf.core.optimizer import Optimizer, ParameterGroup
from rlhf.core.policy import BasePolicy
from rlhf.data.sets import EncodedSet
from rlhf.distributed.signals import deferred_signals
from rlhf.distributed.world import World
from rlhf.envs.tasks.shopping_env import Shopping
from rlhf.errors import UserError
from rlhf.models.actor_critic import Trainable, trained_parameters
from rlhf.models.loading.loader import LOADING_ADVICE, ModelLoader
from rlhf.models.loading.trained import check_base, load_weights, named_checkpoint
from rlhf.models.structure import transformer_layers
from rlhf.run.algorithm import build_algorithm
from rlhf.run.settle import settle_steps
from rlhf.run.task import read_sources
from rlhf.supervised.learner import Learner
from rlhf.supervised.losses import sft
from rlhf.supervised.trainer import SupervisedTrainer
from rlhf.utils.devices import memory_advice
from rlhf.utils.plugins import Objects
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

# As a number of steps between evaluations or checkpoints, it leaves only the first and the last.
_NEVER = 10**6


class ChoicePlan:
    """The environment and the labels, checked without loading weights. Every rank must make one.

    Attributes:
        labels: The training labels, if the run has any.
        example: A situation of the kind that the policy will read.
        bounds: The limits of an action, if actions are continuous.
        episode_limit: The most steps of an episode, or 0 without an environment.
    """

    images = None
    reward_code = ()

    def __init__(
        self, config: Config, world: World, objects: Objects, for_training: bool = True
    ) -> None:
        self.config = config
        self._world = world
        self._objects = objects
        self.has_critic = config.stage == "rl"
        self.labels: EncodedSet[LabelledChoice] | None = None
        self._eval_labels: dict[str, EncodedSet[LabelledChoice]] = {}
        self.bounds: Bounds | None = None
        self.episode_limit = 0
        with world.propagate_errors():
            self.algorithm = build_algorithm(config) if self.has_critic and for_training else None
            if config.data.path or config.data.mixture:
                self.labels = self._read_labels(for_training)
            if config.env.name:
                with closing(self.make_env(seed=0)) as env:
                    example, _ = env.reset()
                    self.bounds = env.bounds
                    self.episode_limit = env.limit
            else:
                assert self.labels is not None
                example = self.labels[0].decision.situation
            self.example = example
            self._check_model_reads_state()
            if self.bounds is not None and self.labels is not None:
                raise UserError(
                    f"env.name={config.env.name} has continuous actions, and labels can only name "
                    "choices. Leave data.path out."
                )
        self.data_fingerprint = self.labels.fingerprint if self.labels else ""
        if config.stage == "sft" and for_training:
            assert self.labels is not None
            self.config = settle_steps(config, len(self.labels))

    def make_env(self, seed: int, bookmark: Any = None) -> Checked:
        """Return a new environment, which goes on from `bookmark` if there is one."""
        make = environment_maker(self.config.env, {"shopping": Shopping}, self._objects)
        return Checked(make(), self.config.env, seed, bookmark)

    def load_policy(self) -> tuple[ChoicePolicy, str]:
        """Return the policy that `model.name` names, on the host, and its fingerprint."""
        config = self.config
        seed = derive_seed(config.run.seed, "policy")
        with memory_advice(LOADING_ADVICE):
            policy, fingerprint = starting_policy(config.model, self.example, self.bounds, seed)
        self._check_policy_fits_actions(policy)
        policy.cost(self.example)  # it refuses a situation that it cannot read
        policy.temperature = config.rollout.temperature
        if isinstance(policy, EncoderPolicy):
            policy.critic_trains_trunk = config.critic.train_trunk
        return policy, fingerprint

    def build(self, context: RunContext, loader: ModelLoader) -> TrainingLoop:
        """Load the policy, and return its trainer. Every rank must call this."""
        if self.algorithm is None:
            return self._supervised(context, loader, plays=True)
        config, algorithm, checkpoints = self.config, self.algorithm, context.checkpoints
        assert isinstance(algorithm.advantage, GAE)
        network, fingerprint = self.load_policy()
        checkpoints.expect(
            {"model.name": fingerprint, "supervised.start_epochs": _start_fingerprint(config)}
        )
        if config.supervised.start_epochs:
            network.load_state_dict(self._train_start(checkpoints.path / "start", loader))

        reference = None
        if algorithm.needs_reference:
            frozen = copy.deepcopy(network).requires_grad_(False)
            encoder = frozen.encoder if isinstance(frozen, EncoderPolicy) else None
            reference = loader.place_reference(frozen, encoder)
        placed = _place(network, loader)
        actor = self._actor(network, loader)
        parameters = _parameters_by_role(network)
        policy = BasePolicy(placed, actor.runner, parameters, reference, exact_kl=network.exact_kl)
        bookmarks = checkpoints.start.bookmarks
        source = VectorSource(
            self.make_env, actor, config.env, config.run.seed, bookmarks, self._world
        )
        context.resources.callback(source.close)
        context.show(network)
        updater = algorithm.updater(policy, config)
        evaluator = self._evaluator(actor) if config.eval.every else None
        return ChoiceTrainer(
            context, source, actor, algorithm.advantage, updater, evaluator, self.episode_limit
        )

    def evaluator(self, loader: ModelLoader, resources: ExitStack) -> ChoiceEvaluator:
        """Return the evaluator of the policy alone. Every rank must call this."""
        network, fingerprint = self.load_policy()
        with self._world.propagate_errors():
            if checkpoint := named_checkpoint(self.config.run.resume):
                check_base(checkpoint, self.config.model.name, fingerprint)
                load_weights(network, checkpoint, roles=("policy", "critic"))
        return self._evaluator(self._actor(network.to(self._world.device), loader))

    def _supervised(
        self, context: RunContext, loader: ModelLoader, plays: bool
    ) -> SupervisedTrainer:
        config = context.config
        assert self.labels is not None
        network, fingerprint = self.load_policy()
        context.checkpoints.expect({"model.name": fingerprint})
        placed = _place(network, loader)
        actor = self._actor(network, loader)
        learner = Learner(placed, "logprobs", None, sft, config.supervised, actor.runner)
        weights = ParameterGroup(_parameters_by_role(network)["policy"], float(config.optim.lr))
        scale = learner.runner.loss_scale
        optimizer = Optimizer({"policy": weights}, config.optim, config.run.steps, scale)
        evaluator = self._evaluator(actor, plays) if config.eval.every else None
        context.show(network)
        export = partial(save_policy, policy=network, world=self._world)
        return SupervisedTrainer(context, self.labels, learner, optimizer, evaluator, export)

    def _train_start(self, folder: Path, loader: ModelLoader) -> dict[str, Tensor]:
        """Learn from the labels first, and return the weights.

        This is a run of its own, so a repeated command finds it finished.
        """
        assert self.labels is not None
        config = settle_steps(_start_config(self.config, folder), len(self.labels))
        context = RunContext(config, self._world, is_prelude=True)
        with context.resources:
            context.checkpoints.expect({"data.path": self.data_fingerprint})
            trainer = self._supervised(context, loader, plays=False)
            with deferred_signals(self._world):
                trainer.run()
            network: Any = trainer.learner.model.module
            weights = full_state_dict(network)
        logger.info("The supervised start is in %s/final. PPO goes on from it.", folder)
        return weights

    def _actor(self, network: ChoicePolicy, loader: ModelLoader) -> Actor:
        world = self._world
        collator = DecisionCollator(network, self.example, loader.token_budget, world.device)
        return Actor(network, MicrobatchRunner(collator, loader.precision, world), world)

    def _evaluator(self, actor: Actor, plays: bool = True) -> ChoiceEvaluator:
        """Unless it `plays` episodes, it only measures the fit to labels."""
        config = self.config
        make_env = self.make_env if plays and config.env.name else None
        return ChoiceEvaluator(
            actor, make_env, self._eval_labels, config.eval, config.run.seed, self._world
        )

    def _read_labels(self, for_training: bool) -> EncodedSet[LabelledChoice]:
        """Read the evaluation sets, and return the training labels or else one of those sets."""
        # A label's row shows all of its situation, whatever environment the run also plays in.
        config = with_changes(self.config, {"env.name": None})
        train_sources, eval_sources = read_sources(config, config.data, self._objects, for_training)
        for name, sources in eval_sources.items():
            self._eval_labels[name] = EncodedSet(sources, encode_labels, "labels", None, "")
        if not for_training:
            return next(iter(self._eval_labels.values()))
        return EncodedSet(train_sources, encode_labels, "labels", None, "")

    def _check_policy_fits_actions(self, policy: ChoicePolicy) -> None:
        if self.bounds is None:
            return
        if not (isinstance(policy, GaussianPolicy) and policy.has_bounds(self.bounds)):
            raise UserError(
                f"model.name={self.config.model.name} was not trained for the continuous actions "
                f"of env.name={self.config.env.name}, or not for their bounds. Name a policy that "
                f"was, or start anew with model.name={MLP}."
            )

    def _check_model_reads_state(self) -> None:
        name = self.config.model.name
        state_is_text = bool(self.example.choices)
        is_trained = is_saved_policy(name) or is_checkpoint(Path(name))
        if name == MLP and state_is_text:
            advice = "text. Name an encoder"
        elif name != MLP and not state_is_text and not is_trained:
            advice = f"numbers. Set model.name={MLP}"
        else:
            return
        raise UserError(f"model.name={name} does not read the state, which is {advice}.")


def _place(network: ChoicePolicy, loader: ModelLoader) -> Trainable:
    layers = []
    if isinstance(network, EncoderPolicy):
        loader.precision.prepare(network.encoder)
        layers = transformer_layers(network.encoder)
    return Trainable(network, loader.parallel.place_trained(network, layers))


def _start_config(config: Config, folder: Path) -> Config:
    return with_changes(
        config,
        {
            "stage": "sft",
            "run.dir": str(folder),
            "run.resume": "auto",
            "run.epochs": None,
            "run.max_seconds": None,
            "run.max_responses": None,
            "run.callbacks": [],
            "supervised.epochs": config.supervised.start_epochs,
            "optim.lr": config.supervised.start_lr,
            "optim.schedule": "linear",
            "optim.final_lr": 0.0,
            "optim.warmup_steps": 0,
            "optim.warmup_ratio": None,
            "eval.every": _NEVER if config.eval.every else 0,
            "eval.patience": None,
            "checkpoint.every": config.checkpoint.every or _NEVER,
            "checkpoint.keep": 1,
            "checkpoint.best": None,
            "wandb.mode": "disabled",
        },
    )


def _start_fingerprint(config: Config) -> str:
    """The supervised start is PPO's reference, so a resume must have the same one."""
    supervised = config.supervised
    if not supervised.start_epochs:
        return ""
    return str([supervised.start_epochs, supervised.start_lr, supervised.batch_size])


def _parameters_by_role(network: ChoicePolicy) -> dict[str, dict[str, nn.Parameter]]:
    by_role: dict[str, dict[str, nn.Parameter]] = {"policy": {}, "critic": {}}
    for name, weight in trained_parameters(network).items():
        by_role["critic" if name.startswith("value_head.") else "policy"][name] = weight
    return by_role
