"""What `run.dry=true` does."""

import logging

from rlhf.config.schema import Config
from rlhf.distributed.world import World
from rlhf.errors import RunError
from rlhf.planning.planner import plan_for_hardware, plan_for_this_machine
from rlhf.planning.report import describe_plan
from rlhf.run.dry_run import Lengths, describe_run
from rlhf.run.plan import prepare
from rlhf.utils.plugins import Objects

logger = logging.getLogger(__name__)


def run_dry(config: Config, world: World, objects: Objects) -> None:
    """Check the run and plan its memory, or only plan it for other hardware.

    Every rank must call this.
    """
    if config.plan.is_set:
        report = world.on_main(lambda: describe_plan(plan_for_hardware(config)))
        logger.info("%s\nThe data and the reward were not read.", report)
    elif lengths := describe_run(prepare(config, world, objects)):
        logger.info("%s", world.on_main(lambda: _plan_here(config, world, lengths)))
    logger.info("This was a dry run: nothing was trained, and no run folder was made.")


def _plan_here(config: Config, world: World, lengths: Lengths) -> str:
    """Return the plan, or why there is none. The run has passed its checks either way."""
    try:
        return describe_plan(plan_for_this_machine(config, world, lengths))
    except RunError as error:
        return str(error)
