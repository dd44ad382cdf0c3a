"""Plan a run for the machine at hand, or for the hardware that the `plan` section names."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cloudpickle
import psutil
import torch
import torch.distributed as dist

from rlhf.config.keys import with_changes
from rlhf.config.schema import Config
from rlhf.core.sizing import USABLE_SHARE
from rlhf.distributed.world import World
from rlhf.errors import RunError, UserError, first_line
from rlhf.models.trained import open_policy
from rlhf.planning.rehearsal import Footprint, rehearse
from rlhf.planning.remedies import Remedy, smallest_remedy
from rlhf.planning.workload import Workload
from rlhf.run.dry_run import Lengths

logger = logging.getLogger(__name__)

_DEFAULT_MEMORY_GB = 80
_ASSUMED_PROMPT_TOKENS = 1024


@dataclass(frozen=True)
class Plan:
    """What a run needs of each rank.

    Attributes:
        capacity: The bytes of a rank's device.
        remedy: The smallest change that was found to fit, if the run does not.
    """

    workload: Workload
    capacity: int
    footprint: Footprint
    remedy: Remedy | None = None

    @property
    def usable(self) -> float:
        return USABLE_SHARE * self.capacity

    @property
    def fits(self) -> bool:
        return self.footprint.peak <= self.usable


def plan_for_hardware(config: Config) -> Plan:
    """Plan for `plan.ranks` devices of `plan.memory_gb`. Only the models' configs are read."""
    if config.model.kind == "choice":
        raise UserError("plan.ranks and plan.memory_gb apply to language models only.")
    if config.model.precision == "auto":
        precision = "bf16" if config.hardware == "gpu" else "fp32"
        config = with_changes(config, {"model.precision": precision})
    capacity = round(1e9 * (config.plan.memory_gb or _DEFAULT_MEMORY_GB))
    workload = Workload(config, config.plan.ranks or 1, *_longest_allowed(config))
    return make_plan(workload, capacity)


def plan_for_this_machine(config: Config, world: World, lengths: Lengths) -> Plan:
    """Plan for the ranks that were launched, and for sequences as long as the data's."""
    if world.device.type == "cuda":
        capacity = torch.cuda.get_device_properties(world.device).total_memory
    else:
        capacity = psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return make_plan(Workload(config, world.size, *lengths), capacity)


def make_plan(workload: Workload, capacity: int) -> Plan:
    """Rehearse the workload, and look for a remedy if it does not fit."""
    if workload.config.vllm.colocate:
        raise UserError(
            "The memory of vllm.colocate=true cannot be planned, since the engine takes its own "
            "share of the card. Plan without it for the memory of the update."
        )
    # The fake ranks need a process that has joined no real ones.
    run: Callable[..., Footprint] = _rehearse_apart if dist.is_initialized() else _rehearse
    plan = Plan(workload, capacity, run(workload, capacity))
    if plan.fits:
        return plan
    logger.info("The run needs %.1f GB. Looking for a change that fits.", plan.footprint.peak / 1e9)
    remedy = smallest_remedy(workload, plan.footprint, plan.usable, partial(run, capacity=capacity))
    return Plan(workload, capacity, plan.footprint, remedy)


def _longest_allowed(config: Config) -> Lengths:
    context = open_policy(config.model, None).context
    if config.stage != "rl":
        limit = config.supervised.max_tokens or min(
            context or sys.maxsize, 2 * _ASSUMED_PROMPT_TOKENS
        )
        return Lengths(1, max(limit - 2, 1))
    response_tokens = config.rollout.max_new_tokens
    room = max(context - response_tokens, 1) if context else _ASSUMED_PROMPT_TOKENS
    prompt_tokens = config.data.max_prompt_tokens or min(room, _ASSUMED_PROMPT_TOKENS)
    return Lengths(prompt_tokens, response_tokens)


def _rehearse(workload: Workload, capacity: int) -> Footprint:
    try:
        return rehearse(workload, capacity)
    except RunError:
        raise
    except Exception as error:  # a model's code may need numbers, and fail without them in any way
        raise RunError(
            f"The memory cannot be planned, since this run's step does not work on fake tensors: "
            f"{type(error).__name__}: {first_line(error)}"
        ) from error


def _rehearse_apart(workload: Workload, capacity: int) -> Footprint:
    """Rehearse in a new process. The two pass only their own objects, through pipes."""
    done = subprocess.run(
        [sys.executable, "-m", "rlhf.planning.worker"],
        input=cloudpickle.dumps(partial(_rehearse, workload, capacity)),
        capture_output=True,
    )
    if done.returncode:
        raise RunError(f"The planner's process failed: {done.stderr.decode()[-500:]}")
    result = cloudpickle.loads(done.stdout)
    if isinstance(result, RunError):
        raise result
    return result
