"""Build the training of a choice policy: from labels, by PPO, or the one after the other."""

import copy
import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rlhf.algorithms.advantages import GAE
from rlhf.builders.algorithm import build_algorithm
from rlhf.builders.models import LOADING_ADVICE, ModelLoader
from rlhf.builders.run_context import RunContext
from rlhf.builders.settle import settle_steps
from rlhf.builders.splits import read_sources
from rlhf.builders.training import build_optimizer, build_updater
from rlhf.checkpoint.formats import is_checkpoint
from rlhf.classic.actor import Actor
from rlhf.classic.collator import DecisionCollator
from rlhf.classic.environment import Checked, environment_maker
from rlhf.classic.evaluator import ChoiceEvaluator
from rlhf.classic.experience import DecisionExperienceBuilder
from rlhf.classic.gaussian import Bounds, GaussianPolicy
from rlhf.classic.labels import LabelledChoice, encode_labels
from rlhf.classic.networks import ChoicePolicy, EncoderPolicy
from rlhf.classic.source import VectorSource
from rlhf.classic.storage import MLP, full_state_dict, is_saved_policy, save_policy, starting_policy
from rlhf.config.keys import with_changes
from rlhf.config.schema import Config
from rlhf.data.sets import EncodedSet
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.actor_critic import Trainable, trained_parameters
from rlhf.models.layers import transformer_layers
from rlhf.models.trained import check_base, load_weights, named_checkpoint
from rlhf.tasks.shopping_env import Shopping
from rlhf.tracking.progress import Progress
from rlhf.training.loop import TrainingLoop
from rlhf.training.microbatches import MicrobatchRunner
from rlhf.training.rl_step import RLStep
from rlhf.training.signals import deferred_signals
from rlhf.training.supervised.learner import Learner
from rlhf.training.supervised.losses import sft
from rlhf.training.supervised.step import SupervisedStep
from rlhf.utils.memory import memory_advice
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

# As a number of steps between evaluations or checkpoints, it leaves only the first and the last.
_NEVER = 10**6


class ChoiceSetup:
    """The environment and the labels, checked without loading weights. Every rank must make one.

    Attributes:
        labels: The training labels, if the run has any.
        example: A situation of the kind that the policy will read.
        bounds: The limits of an action, if actions are continuous.
        episode_limit: The most steps of an episode, or 0 without an environment.
    """

    def __init__(self, config: Config, world: World, for_training: bool = True) -> None:
        self._config = config
        self._world = world
        self.loader = ModelLoader(config, world)
        self.labels: EncodedSet[LabelledChoice] | None = None
        self._eval_labels: dict[str, EncodedSet[LabelledChoice]] = {}
        self.bounds: Bounds | None = None
        self.episode_limit = 0
        with world.propagate_errors():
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

    def make_env(self, seed: int, bookmark: Any = None) -> Checked:
        """Return a new environment, which goes on from `bookmark` if there is one."""
        make = environment_maker(self._config.env, {"shopping": Shopping})
        return Checked(make(), self._config.env, seed, bookmark)

    def load_policy(self) -> tuple[ChoicePolicy, str]:
        """Return the policy that `model.name` names, on the host, and its fingerprint."""
        config = self._config
        seed = derive_seed(config.run.seed, "policy")
        with memory_advice(LOADING_ADVICE):
            policy, fingerprint = starting_policy(config.model, self.example, self.bounds, seed)
        self._check_policy_fits_actions(policy)
        policy.cost(self.example)  # it refuses a situation that it cannot read
        policy.temperature = config.rollout.temperature
        if isinstance(policy, EncoderPolicy):
            policy.critic_trains_trunk = config.critic.train_trunk
        return policy, fingerprint

    def place_policy(self, policy: ChoicePolicy) -> Trainable:
        """Put the policy on the ranks, to be trained."""
        layers = []
        if isinstance(policy, EncoderPolicy):
            self.loader.precision.prepare(policy.encoder)
            layers = transformer_layers(policy.encoder)
        return Trainable(policy, self.loader.parallel.place_trained(policy, layers))

    def build_actor(self, policy: ChoicePolicy, progress: Progress) -> Actor:
        """Return what runs the policy."""
        token_budget = self._config.update.token_budget
        collator = DecisionCollator(policy, self.example, token_budget, self._world.device)
        runner = MicrobatchRunner(collator, self.loader.precision, self._world, progress)
        return Actor(policy, runner, self._world)

    def build_evaluator(
        self, actor: Actor, progress: Progress, plays: bool = True
    ) -> ChoiceEvaluator:
        """Return the evaluator. Unless it `plays` episodes, it only measures the fit to labels."""
        config = self._config
        make_env = self.make_env if plays and config.env.name else None
        return ChoiceEvaluator(
            actor, make_env, self._eval_labels, config.eval, config.run.seed, self._world, progress
        )

    def _read_labels(self, for_training: bool) -> EncodedSet[LabelledChoice]:
        """Read the evaluation sets, and return the training labels or else one of those sets."""
        # A label's row shows all of its situation, whatever environment the run also plays in.
        config = with_changes(self._config, {"env.name": None})
        train_sources, eval_sources = read_sources(config, config.data, for_training)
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
                f"model.name={self._config.model.name} was not trained for the continuous actions "
                f"of env.name={self._config.env.name}, or not for their bounds. Name a policy that "
                f"was, or start anew with model.name={MLP}."
            )

    def _check_model_reads_state(self) -> None:
        name = self._config.model.name
        state_is_text = bool(self.example.choices)
        is_trained = is_saved_policy(name) or is_checkpoint(Path(name))
        if name == MLP and state_is_text:
            advice = "text. Name an encoder"
        elif name != MLP and not state_is_text and not is_trained:
            advice = f"numbers. Set model.name={MLP}"
        else:
            return
        raise UserError(f"model.name={name} does not read the state, which is {advice}.")


def build_choice_evaluator(config: Config, world: World, progress: Progress) -> ChoiceEvaluator:
    """Return the evaluator of a policy alone. Every rank must call this."""
    setup = ChoiceSetup(config, world, for_training=False)
    policy, fingerprint = setup.load_policy()
    with world.propagate_errors():
        if checkpoint := named_checkpoint(config.run.resume):
            check_base(checkpoint, config.model.name, fingerprint)
            load_weights(policy, checkpoint, roles=("policy", "critic"))
    return setup.build_evaluator(setup.build_actor(policy.to(world.device), progress), progress)


def build_choice_loop(config: Config, world: World, resources: ExitStack) -> TrainingLoop:
    """Return the loop of a choice policy. Every rank must call this."""
    setup = ChoiceSetup(config, world)
    if config.stage == "sft":
        loop, _ = _build_supervised(config, setup, world, resources, plays=True)
        return loop
    return _build_ppo(config, setup, world, resources)


def _build_supervised(
    config: Config, setup: ChoiceSetup, world: World, resources: ExitStack, plays: bool
) -> tuple[TrainingLoop, ChoicePolicy]:
    labels = setup.labels
    assert labels is not None
    config = settle_steps(config, len(labels))
    context = RunContext(config, world, resources, is_prelude=not plays)
    progress = context.progress
    context.checkpoints.expect({"data.path": labels.fingerprint})
    policy, fingerprint = setup.load_policy()
    context.checkpoints.expect({"model.name": fingerprint})

    model = setup.place_policy(policy)
    actor = setup.build_actor(policy, progress)
    learner = Learner(
        model, "logprobs", None, sft, config.supervised, actor.runner, world, progress
    )
    policy_parameters, _ = _split_parameters(policy)
    optimizer = build_optimizer(config, policy_parameters)
    step = SupervisedStep(labels, learner, optimizer, config.supervised.batch_size, config.run.seed)
    evaluator = setup.build_evaluator(actor, progress, plays) if config.eval.every else None
    export = partial(save_policy, context.checkpoints.path / "final", policy, world)
    return context.build_loop(step, optimizer, evaluator, export, policy), policy


def _build_ppo(
    config: Config, setup: ChoiceSetup, world: World, resources: ExitStack
) -> TrainingLoop:
    with world.propagate_errors():
        algorithm = build_algorithm(config)
    assert isinstance(algorithm.advantage, GAE)
    context = RunContext(config, world, resources, has_critic=True)
    checkpoints = context.checkpoints
    progress = context.progress
    checkpoints.expect({"data.path": setup.labels.fingerprint if setup.labels else ""})
    policy, fingerprint = setup.load_policy()
    checkpoints.expect(
        {"model.name": fingerprint, "supervised.start_epochs": _start_fingerprint(config)}
    )
    if config.supervised.start_epochs:
        policy.load_state_dict(_train_start(config, setup, checkpoints.path / "start", world))

    reference = None
    if algorithm.needs_reference:
        frozen = copy.deepcopy(policy).requires_grad_(False)
        encoder = frozen.encoder if isinstance(frozen, EncoderPolicy) else None
        reference = setup.loader.place_reference(frozen, encoder)
    model = setup.place_policy(policy)
    actor = setup.build_actor(policy, progress)
    bookmarks = checkpoints.start.bookmarks
    source = VectorSource(
        setup.make_env, actor, config.env, config.run.seed, bookmarks, world, progress
    )
    resources.callback(source.close)
    experience_builder = DecisionExperienceBuilder(
        actor=actor,
        reference=reference,
        gae=algorithm.advantage,
        kl_direction=config.kl.estimator,
        num_envs=config.env.count,
        episode_limit=setup.episode_limit,
        world=world,
        progress=progress,
    )
    optimizer = build_optimizer(config, *_split_parameters(policy))
    algorithm = replace(algorithm, objective=replace(algorithm.objective, exact_kl=policy.exact_kl))
    updater = build_updater(
        config, algorithm, model, None, optimizer, actor.runner, world, progress
    )
    return context.build_loop(
        RLStep(source, source, experience_builder, updater, config.kl, world),
        optimizer,
        setup.build_evaluator(actor, progress) if config.eval.every else None,
        partial(save_policy, checkpoints.path / "final", policy, world),
        policy,
    )


def _train_start(
    config: Config, setup: ChoiceSetup, folder: Path, world: World
) -> dict[str, Tensor]:
    """Learn from the labels first, and return the weights.

    This is a run of its own, so a repeated command finds it finished.
    """
    start_config = with_changes(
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
    with ExitStack() as resources:
        loop, policy = _build_supervised(start_config, setup, world, resources, plays=False)
        with deferred_signals(world):
            loop.run()
        weights = full_state_dict(policy)
    logger.info("The supervised start is in %s/final. PPO goes on from it.", folder)
    return weights


def _start_fingerprint(config: Config) -> str:
    """The supervised start is PPO's reference, so a resume must have the same one."""
    supervised = config.supervised
    if not supervised.start_epochs:
        return ""
    return str([supervised.start_epochs, supervised.start_lr, supervised.batch_size])


def _split_parameters(
    policy: ChoicePolicy,
) -> tuple[dict[str, nn.Parameter], dict[str, nn.Parameter]]:
    """Return the parameters of the policy, and those of its critic."""
    named = trained_parameters(policy)
    critic = {name: weight for name, weight in named.items() if name.startswith("value_head.")}
    return {name: weight for name, weight in named.items() if name not in critic}, critic
