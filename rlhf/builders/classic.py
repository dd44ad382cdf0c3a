"""Assemble the training of a choice policy: from labels, by PPO, or one after the other."""

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from rlhf.builders.algorithm import build_objective
from rlhf.builders.run_context import RunContext
from rlhf.builders.settle import settle_steps
from rlhf.builders.task import LOADING_ADVICE
from rlhf.classic.environment import Checked, environment_maker
from rlhf.classic.evaluator import ChoiceEvaluator
from rlhf.classic.experience import ChoiceExperienceBuilder
from rlhf.classic.labels import Labelled, encode_labels
from rlhf.classic.collator import ChoiceMicrobatchRunner
from rlhf.classic.networks import ChoicePolicy, EncoderPolicy
from rlhf.classic.source import Actor, VectorSource
from rlhf.classic.storage import MLP, is_saved_policy, save_policy, starting_policy, whole_weights
from rlhf.config.keys import with_changes
from rlhf.config.schema import Config
from rlhf.data.sets import EncodedSet
from rlhf.data.splits import load_sources
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.loading import suit_to_device, transformer_layers
from rlhf.tasks.shopping_env import Shopping
from rlhf.tracking.progress import Progress
from rlhf.training.loop import TrainingLoop
from rlhf.training.optimizer import Optimizer
from rlhf.training.rl_step import RLStep
from rlhf.training.signals import deferred_signals
from rlhf.training.supervised.learner import Learner
from rlhf.training.supervised.losses import sft
from rlhf.training.supervised.step import SupervisedStep
from rlhf.training.updater import Updater
from rlhf.utils.memory import memory_advice
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)


class ChoiceTask:
    """The environment and the labels, checked. Making one loads no weights."""

    def __init__(self, config: Config, world: World, trains: bool = True) -> None:
        self.config, self.world = config, world
        self.train: EncodedSet[Labelled] | None = None
        self.held_out: dict[str, EncodedSet[Labelled]] = {}
        with world.propagate_errors():
            if config.data.path or config.data.mixture:
                training, evaluation = load_sources(
                    config.data, needs_eval=bool(config.eval.every) or not trains
                )
                self.held_out = {
                    k: EncodedSet(v, encode_labels, "labels", None, "")
                    for k, v in evaluation.items()
                }
                seen = {state for rows in self.held_out.values() for state in rows.prompt_hashes}
                self.train = EncodedSet(training, encode_labels, "labels", None, "", seen)
                self.example = self.train[0].decision.situation
            if config.env.name:
                self._make = environment_maker(config.env, {"shopping": Shopping})
                with closing(self.environment(0)) as environment:
                    self.example, self.limit = environment.reset()[0], environment.limit
            name = config.model.name
            if (name == MLP) == bool(self.example.choices) and not is_saved_policy(name):
                advice = (
                    "text. Name an encoder"
                    if self.example.choices
                    else f"numbers. Set model.name={MLP}"
                )
                raise UserError(f"model.name={name} does not read the state, which is {advice}.")

    def environment(self, seed: int, bookmark: Any = None) -> Checked:
        return Checked(self._make(), self.config.env, seed, bookmark)

    def policy(self) -> tuple[ChoicePolicy, str]:
        config = self.config
        with memory_advice(LOADING_ADVICE):
            policy, fingerprint = starting_policy(
                config.model, self.example, derive_seed(config.run.seed, "policy")
            )
        policy.cost(self.example)
        policy.temperature = config.rollout.temperature
        if isinstance(policy, EncoderPolicy):
            policy.critic_trains_trunk = config.critic.train_trunk
        return policy, fingerprint

    def actor(self, policy: ChoicePolicy, progress: Progress) -> Actor:
        return Actor(
            policy,
            ChoiceMicrobatchRunner(
                self.world, progress, self.config.update.microbatch_tokens, reader=policy
            ),
        )

    def evaluator(self, actor: Actor, plays: bool = True) -> ChoiceEvaluator:
        make = self.environment if plays and self.config.env.name else None
        return ChoiceEvaluator(actor, make, self.held_out, self.config.eval, self.config.run.seed)


@dataclass
class _Models:
    policy: ChoicePolicy
    policy_runner: nn.Module
    critic_runner: nn.Module | None = None


def choice_evaluator(config: Config, world: World, progress: Progress) -> ChoiceEvaluator:
    """Collective."""
    task = ChoiceTask(config, world, trains=False)
    return task.evaluator(task.actor(task.policy()[0].to(world.device), progress))


def choice_trainer(config: Config, world: World, resources: ExitStack) -> TrainingLoop:
    """Collective."""
    task = ChoiceTask(config, world)
    if config.stage == "sft":
        return _supervised(config, world, resources, task, plays=True)
    return _reinforced(config, world, resources, task)


def _supervised(
    config: Config, world: World, resources: ExitStack, task: ChoiceTask, plays: bool
) -> TrainingLoop:
    assert task.train is not None
    config = settle_steps(config, len(task.train))
    session = RunContext(config, world, resources)
    store = session.checkpoints
    store.expect({"data.path": task.train.fingerprint})
    policy, fingerprint = task.policy()
    store.expect({"model.name": fingerprint})
    runner, actor = (
        world.place_trained(policy, _suited_layers(policy, world)),
        task.actor(policy, session.progress),
    )
    evaluator = task.evaluator(actor, plays) if config.eval.every else None
    write = partial(save_policy, store.path / "final", policy, world)
    optimizer = Optimizer({"policy": _trained(policy)["policy"]}, config)
    learner = Learner(policy, runner, None, sft, config.supervised, actor.passes)
    step = SupervisedStep(optimizer, config.run.seed, task.train, learner)
    return session.build_loop(step, optimizer, evaluator, write)


def _reinforced(
    config: Config, world: World, resources: ExitStack, task: ChoiceTask
) -> TrainingLoop:
    with world.propagate_errors():
        objective = build_objective(config)
    session = RunContext(config, world, resources, has_critic=True)
    store = session.checkpoints
    store.expect({"data.path": task.train.fingerprint if task.train else ""})
    policy, fingerprint = task.policy()
    options = config.supervised
    anchor = (
        str([options.start_epochs, options.start_lr, options.batch_size])
        if options.start_epochs
        else ""
    )
    store.expect({"model.name": fingerprint, "supervised.start_epochs": anchor})
    if options.start_epochs:
        with ExitStack() as inner:
            start = _supervised(
                _start_config(config, str(store.path / "start")), world, inner, task, plays=False
            )
            with deferred_signals(world):
                start.run()
            policy.load_state_dict(whole_weights(start.training_step.learner.model))  # type: ignore[arg-type]
        logger.info("The supervised start is in %s/start/final. PPO goes on from it.", store.path)

    frozen = copy.deepcopy(policy).requires_grad_(False) if objective.needs_reference else None
    if frozen is not None:
        world.place_frozen(frozen, _suited_layers(frozen, world))

    @contextmanager
    def reference() -> Iterator[ChoicePolicy]:
        assert frozen is not None
        with world.resident(frozen):
            yield frozen

    models = _Models(policy, world.place_trained(policy, _suited_layers(policy, world)))
    actor = task.actor(policy, session.progress)
    write = partial(save_policy, store.path / "final", policy, world)
    optimizer = Optimizer(_trained(policy), config)
    source = VectorSource(
        task.environment, actor, config.env, config.run.seed, store.start.bookmarks
    )
    resources.callback(source.close)
    annotator = ChoiceExperienceBuilder(
        None if frozen is None else reference, actor.passes, objective, task.limit
    )
    updater = Updater(models, optimizer, actor.passes, objective)
    step = RLStep(config.kl, source, source, annotator, updater)
    return session.build_loop(
        step, optimizer, task.evaluator(actor) if config.eval.every else None, write
    )


def _start_config(config: Config, folder: str) -> Config:
    """A run of its own, which a repeated command finds finished."""
    changes = {
        "stage": "sft",
        "wandb.mode": "disabled",
        "run.dir": folder,
        "run.resume": "auto",
        "run.max_responses": None,
        "optim.lr": config.supervised.start_lr,
        "optim.schedule": "linear",
        "optim.warmup_steps": 0,
        "supervised.epochs": config.supervised.start_epochs,
        "eval.every": 10**6 if config.eval.every else 0,
        "checkpoint.every": config.checkpoint.every or 10**6,
        "checkpoint.keep": 1,
        "checkpoint.best": None,
    }
    return with_changes(config, changes)


def _suited_layers(policy: ChoicePolicy, world: World) -> list[nn.Module]:
    if not isinstance(policy, EncoderPolicy):
        return []
    suit_to_device(policy.encoder, world)
    return transformer_layers(policy.encoder)


def _trained(policy: ChoicePolicy) -> dict[str, dict[str, nn.Parameter]]:
    named = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
    critic = {name: named.pop(name) for name in list(named) if name.startswith("value_head.")}
    return {"policy": named, "critic": critic}
