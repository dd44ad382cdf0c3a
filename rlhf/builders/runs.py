"""Assemble a trainer or an evaluator for any stage and kind of model.

Whatever can be checked without weights is checked before any are loaded.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from types import ModuleType

from rlhf.builders.reinforcement import build_rl_evaluator, build_rl_loop
from rlhf.builders.settle import settle_training
from rlhf.builders.supervised import build_supervised_evaluator, build_supervised_loop
from rlhf.config.schema import Config
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.tracking.progress import Progress
from rlhf.training.loop import Evaluation, TrainingLoop
from rlhf.utils.plugins import require_package


@contextmanager
def open_evaluator(config: Config, world: World) -> Iterator[Evaluation]:
    """Yield an evaluator of the config's model. Every rank must call this."""
    if config.plan.is_set:
        raise UserError("plan.ranks and plan.memory_gb apply to training only. Leave them out.")
    with closing(Progress(world.is_main)) as progress, ExitStack() as resources:
        if config.model.kind == "choice":
            yield choice_builders().build_choice_evaluator(config, world, progress)
        elif config.stage == "rl":
            yield build_rl_evaluator(config, world, progress, resources)
        else:
            yield build_supervised_evaluator(config, world, progress)


@contextmanager
def open_trainer(config: Config, world: World) -> Iterator[TrainingLoop]:
    """Yield a training loop at step 0, or at the checkpoint to resume from.

    The run folder is locked for as long as the context lasts. Every rank must call this.
    """
    if config.model.attention == "flex" and world.device.type == "cpu":
        raise UserError(
            "model.attention=flex has no backward pass on a CPU. Set model.attention=sdpa."
        )
    config = settle_training(config, world)
    with ExitStack() as resources:
        if config.model.kind == "choice":
            yield choice_builders().build_choice_loop(config, world, resources)
        elif config.stage == "rl":
            yield build_rl_loop(config, world, resources)
        else:
            yield build_supervised_loop(config, world, resources)


def choice_builders() -> ModuleType:
    """Import the builders of choice policies, which need the optional package gymnasium."""
    require_package("gymnasium", "model.kind=choice")
    from rlhf.builders import classic

    return classic
