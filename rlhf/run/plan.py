"""Turn a config into a trainer or an evaluator, for any stage and kind of model.

`prepare` checks whatever can be checked without weights, and `build` only constructs.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlhf.config.schema import Config
from rlhf.core.callbacks import as_callbacks
from rlhf.core.loop import Evaluation, RunContext, TrainingLoop
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.loading.loader import ModelLoader
from rlhf.run.rl import RLPlan, rl_evaluator
from rlhf.run.settle import settle_training
from rlhf.run.supervised import SupervisedPlan
from rlhf.utils.plugins import NO_OBJECTS, Objects, load_object, require_package

if TYPE_CHECKING:  # Choice policies need an extra.
    from rlhf.run.choice import ChoicePlan


@dataclass(frozen=True)
class Plan:
    """A run that has been checked, with the user's code loaded and the rows encoded."""

    stage: "RLPlan | SupervisedPlan | ChoicePlan"
    callbacks: dict[str, Any]
    world: World


def prepare(config: Config, world: World, objects: Objects = NO_OBJECTS) -> Plan:
    """Check a run without loading weights or writing to its folder. Every rank must call this.

    `config` is as `settle_training` leaves it. `objects` are what its `python:NAME` stand for,
    and a rehearsal's stand-ins for `model.name`, `critic.name`, `teacher.name` and reward models.
    """
    with world.propagate_errors():
        references = config.run.callbacks
        callbacks = {name: load_object(name, "run.callbacks", objects) for name in references}
        if config.run.dry:  # A real run makes them when it opens its folder.
            as_callbacks(callbacks, config, world.is_main)
    if config.model.kind == "choice":
        return Plan(_choice_plan(config, world, objects, for_training=True), callbacks, world)
    stage = RLPlan if config.stage == "rl" else SupervisedPlan
    return Plan(stage(config, world, objects), callbacks, world)


@contextmanager
def build(
    plan: Plan, loader: ModelLoader | None = None, **stand_ins: Any
) -> Iterator[TrainingLoop]:
    """Yield the trainer at step 0, or at the checkpoint to resume from. Every rank must call this.

    The run folder is locked for as long as the context lasts. A rehearsal brings its own `loader`,
    and other stand-ins for the stage's `build`.
    """
    stage, world = plan.stage, plan.world
    context = RunContext(stage.config, world, stage.has_critic, plan.callbacks, stage.reward_code)
    with context.resources:
        context.checkpoints.expect({"data.path": stage.data_fingerprint})
        loader = loader or ModelLoader.of(stage.config, world, stage.images)
        loader.resume_from(context.checkpoints.resumed)
        yield stage.build(context, loader, **stand_ins)


@contextmanager
def open_trainer(config: Config, world: World) -> Iterator[TrainingLoop]:
    """Settle, prepare and build a run that names all of its parts. Every rank must call this."""
    with build(prepare(settle_training(config, world), world)) as trainer:
        yield trainer


@contextmanager
def open_evaluator(config: Config, world: World) -> Iterator[Evaluation]:
    """Yield an evaluator of the config's model. Every rank must call this."""
    if config.plan.is_set:
        raise UserError("plan.ranks and plan.memory_gb apply to training only. Leave them out.")
    with world.progress.shown(world.is_main), ExitStack() as resources:
        stage: SupervisedPlan | ChoicePlan
        if config.model.kind == "choice":
            stage = _choice_plan(config, world, NO_OBJECTS, for_training=False)
        elif config.stage != "rl":
            stage = SupervisedPlan(config, world, NO_OBJECTS, for_training=False)
        else:
            yield rl_evaluator(config, world, NO_OBJECTS, resources)
            return
        yield stage.evaluator(ModelLoader.of(config, world, stage.images), resources)


def _choice_plan(
    config: Config, world: World, objects: Objects, for_training: bool
) -> "ChoicePlan":
    require_package("gymnasium", "model.kind=choice")
    from rlhf.run.choice import ChoicePlan

    return ChoicePlan(config, world, objects, for_training)
