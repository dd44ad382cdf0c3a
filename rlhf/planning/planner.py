"""Plan a run for the machine at hand, or for the hardware that the `plan` section names.

The parts of the memory show which changes could be enough. Those are then rehearsed, mildest first.
"""

import itertools
import logging
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cloudpickle
import psutil
import torch
import torch.distributed as dist

from rlhf.config.keys import with_changes
from rlhf.config.schema import Config
from rlhf.core.sizing import USABLE_SHARE
from rlhf.distributed.world import World
from rlhf.errors import RunError, UserError, first_line
from rlhf.models.loading.trained import open_policy
from rlhf.planning.ledger import (
    ACTIVATIONS,
    BUCKETS,
    CACHE,
    FROZEN,
    GRADIENTS,
    LOGITS,
    OPTIMIZER,
    SAMPLER_WEIGHTS,
    TRAINED,
)
from rlhf.planning.rehearsal import Footprint, rehearse
from rlhf.planning.workload import Workload
from rlhf.run.dry_run import Lengths

logger = logging.getLogger(__name__)

_DEFAULT_MEMORY_GB = 80
_ASSUMED_PROMPT_TOKENS = 1024

_MOST_REHEARSALS = 5
_MOST_CHANGES = 5
_MODEL_PARTS = (TRAINED, FROZEN, GRADIENTS, OPTIMIZER)


@dataclass(frozen=True, eq=False)
class Change:
    """Settings that save memory.

    Attributes:
        cost: Orders the changes. Those that cost only time come first, then those that need other
            hardware, and last those that change what is trained.
        shares: For each part that it shrinks, the least share of that part that can remain.
    """

    settings: Mapping[str, Any]
    cost: int
    shares: Mapping[str, float]


class Remedy(NamedTuple):
    """Settings with which the run was rehearsed and fits, and its footprint then."""

    settings: dict[str, Any]
    footprint: Footprint


def _smallest_remedy(workload: Workload, footprint: Footprint, capacity: int) -> Remedy | None:
    """Return the mildest changes with which the run fits, if any are found."""
    usable = USABLE_SHARE * capacity
    rehearsed: dict[frozenset[Change], Footprint] = {frozenset(): footprint}
    for changes in _combinations(list(_changes(workload, footprint))):
        if any(changes <= failed for failed in rehearsed):
            continue
        least_peaks = [
            _least_peak(known, changes - made)
            for made, known in rehearsed.items()
            if made < changes
        ]
        if max(least_peaks) > usable:
            continue
        settings = _settings(changes)
        config = with_changes(workload.config, settings)
        num_ranks = settings.get("plan.ranks", workload.num_ranks)
        try:
            result = _rehearse(replace(workload, config=config, num_ranks=num_ranks), capacity)
        except UserError:  # this model cannot take one of the changes
            continue
        if result.peak <= usable:
            return Remedy(settings, result)
        rehearsed[changes] = result
        if len(rehearsed) > _MOST_REHEARSALS:
            break
    return None


def _changes(workload: Workload, footprint: Footprint) -> Iterator[Change]:
    config = workload.config
    num_ranks = workload.num_ranks
    on_gpu = config.hardware == "gpu"
    is_sharded = config.parallel.mode == "fsdp2"
    can_shard = not (config.model.quantization or config.teacher.quantization)
    one_sequence = min(workload.sequence_tokens / footprint.microbatch_tokens, 1)
    if on_gpu and not config.update.is_auto:
        shares = {ACTIVATIONS: one_sequence / 20, LOGITS: 0, CACHE: 0}
        yield Change({"update.microbatch_tokens": "auto"}, 1, shares)
    if not on_gpu and one_sequence < 1:
        settings = {"update.microbatch_tokens": workload.sequence_tokens}
        yield Change(settings, 1, {ACTIVATIONS: one_sequence, LOGITS: one_sequence})
    if not on_gpu and (footprint.rows_in_flight or 0) > 8:
        yield Change({"rollout.max_rows": 8}, 1, {CACHE: 0})
    if not footprint.recomputes:
        yield Change({"model.activation_checkpointing": True}, 3, {ACTIVATIONS: 0.05})
    if num_ranks > 1 and can_shard and not is_sharded:
        shares = dict.fromkeys(_MODEL_PARTS, 1 / num_ranks) | {BUCKETS: 0, ACTIVATIONS: 0.05}
        yield Change({"parallel.mode": "fsdp2"}, 2, shares)
    if on_gpu and not config.parallel.offload:
        yield Change({"parallel.offload": True}, 4, {FROZEN: 0})
    if on_gpu and not config.parallel.offload_activations:
        remaining = 0.2 if footprint.recomputes else 0.02
        yield Change({"parallel.offload_activations": True}, 5, {ACTIVATIONS: remaining})
    context = 2 * config.parallel.context
    if num_ranks % context == 0 and one_sequence == 1:
        yield Change({"parallel.context": context}, 6, {ACTIVATIONS: 0.5})
    if config.stage == "rl" and not config.vllm.urls:
        yield Change({"vllm.urls": ["http://SERVER:8000"]}, 25, {SAMPLER_WEIGHTS: 0, CACHE: 0})
    if on_gpu and can_shard:
        for factor in (2, 4, 8):
            more_ranks = {"plan.ranks": factor * num_ranks, "parallel.mode": "fsdp2"}
            remaining = 1 / factor if is_sharded else 1 / (factor * num_ranks)
            shares = dict.fromkeys(_MODEL_PARTS, remaining) | {BUCKETS: 0}
            yield Change(more_ranks, 25 * factor, shares)
    if not config.model.lora.rank:
        shares = {TRAINED: 0.5, FROZEN: 0, GRADIENTS: 0, OPTIMIZER: 0, BUCKETS: 0}
        shares |= {SAMPLER_WEIGHTS: 1 if is_sharded else 0, ACTIVATIONS: 0.5}
        yield Change({"model.lora.rank": 16}, 60, shares)
    if config.stage == "rl" and config.critic.kind == "separate":
        shares = dict.fromkeys((TRAINED, GRADIENTS, OPTIMIZER, BUCKETS), 0.5)
        yield Change({"critic.kind": "shared"}, 55, shares)


def _combinations(changes: list[Change]) -> list[frozenset[Change]]:
    """Return the sets of changes that do not contradict each other, mildest first."""
    combinations = [
        frozenset(combination)
        for count in range(1, _MOST_CHANGES + 1)
        for combination in itertools.combinations(changes, count)
        if sum("plan.ranks" in change.settings for change in combination) <= 1
    ]
    return sorted(combinations, key=lambda chosen: sum(change.cost for change in chosen))


def _settings(changes: frozenset[Change]) -> dict[str, Any]:
    ordered = sorted(changes, key=lambda change: (change.cost, list(change.settings)))
    return {key: value for change in ordered for key, value in change.settings.items()}


def _least_peak(footprint: Footprint, changes: frozenset[Change]) -> float:
    """Return a peak that the changes are not expected to beat."""
    totals = []
    for parts in footprint.phases.values():
        sizes: dict[str, float] = dict(parts)
        for change in changes:
            sizes = {part: size * change.shares.get(part, 1) for part, size in sizes.items()}
        totals.append(sum(sizes.values()))
    return max(totals)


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
    plan = Plan(workload, capacity, _rehearse(workload, capacity))
    if plan.fits:
        return plan
    logger.info("The run needs %.1f GB. Looking for a change that fits.", plan.footprint.peak / 1e9)
    return replace(plan, remedy=_smallest_remedy(workload, plan.footprint, capacity))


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
    if dist.is_initialized():  # The fake ranks need a process that has joined no real ones.
        return _rehearse_apart(workload, capacity)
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
        [sys.executable, "-m", __name__],
        input=cloudpickle.dumps((workload, capacity)),
        capture_output=True,
    )
    if done.returncode:
        raise RunError(f"The planner's process failed: {done.stderr.decode()[-500:]}")
    result = cloudpickle.loads(done.stdout)
    if isinstance(result, RunError):
        raise result
    return result


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        try:
            answer: Footprint | RunError = _rehearse(*cloudpickle.load(sys.stdin.buffer))
        except RunError as refusal:
            answer = refusal
    cloudpickle.dump(answer, sys.stdout.buffer)
