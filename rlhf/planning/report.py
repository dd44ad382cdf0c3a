"""What `run.dry=true` does, and the plan as it is printed."""

import logging
from collections.abc import Iterator
from typing import Any

from rlhf.config.schema import Config
from rlhf.distributed.world import World
from rlhf.errors import RunError
from rlhf.planning.ledger import PARTS
from rlhf.planning.planner import Plan, plan_for_hardware, plan_for_this_machine
from rlhf.planning.rehearsal import Footprint
from rlhf.run.dry_run import Lengths, describe_run
from rlhf.run.plan import prepare
from rlhf.utils.plugins import Objects

logger = logging.getLogger(__name__)

# Python's lists of an episode's ids, actions and log-probabilities, and the batch's tensors.
_HOST_BYTES_PER_TOKEN = 130
_LABEL_WIDTH = 20
_COLUMN_WIDTH = 11


def describe_plan(plan: Plan) -> str:
    """Return the table of a plan's memory, and its verdict."""
    lines = [*_heading(plan), "", *_table(plan.footprint), "", _host_memory(plan)]
    lines.append(f"A checkpoint takes {_gb(plan.footprint.checkpoint)} GB.")
    lines += _caveats(plan)
    lines.append(_verdict(plan))
    return "\n".join(lines)


def _heading(plan: Plan) -> Iterator[str]:
    workload = plan.workload
    config = workload.config
    footprint = plan.footprint
    settings = [config.hardware, config.model.precision]
    if workload.num_ranks > 1:
        settings.append(config.parallel.mode)
    yield (
        f"The plan for {workload.num_ranks} rank(s) of {plan.capacity / 1e9:.3g} GB "
        f"({', '.join(settings)}), if every sequence has {workload.sequence_tokens:,} tokens:"
    )
    sizes = [f"{footprint.microbatch_tokens:,} tokens a microbatch"]
    if footprint.rows_in_flight is not None:
        sizes.append(f"at most {footprint.rows_in_flight} responses in flight")
    if footprint.recomputes:
        sizes.append("activation checkpointing")
    yield f"{', '.join(sizes)}."


def _table(footprint: Footprint) -> Iterator[str]:
    def row(label: str, cells: list[str]) -> str:
        return label.ljust(_LABEL_WIDTH) + "".join(cell.rjust(_COLUMN_WIDTH) for cell in cells)

    phases = footprint.phases
    yield row("GB on a rank", list(phases))
    for part in PARTS:
        sizes = [parts.get(part, 0) for parts in phases.values()]
        if max(sizes) > footprint.peak / 1000:
            yield row(part, [_gb(size) if size else "-" for size in sizes])
    yield row("peak", [_gb(sum(parts.values())) for parts in phases.values()])
    if any(footprint.exchanged.values()):
        yield row("received in a step", [_gb(footprint.exchanged.get(name, 0)) for name in phases])


def _host_memory(plan: Plan) -> str:
    workload = plan.workload
    footprint = plan.footprint
    episodes = _HOST_BYTES_PER_TOKEN * workload.rank_responses * workload.sequence_tokens
    parts = {"episodes": episodes, "what is offloaded": footprint.offloaded}
    if workload.config.checkpoint.every:
        parts["a checkpoint being written"] = footprint.checkpoint_share
    listing = ", ".join(f"{_gb(size)} for {name}" for name, size in parts.items() if size)
    return (
        f"Host memory of a rank, beside the libraries: {_gb(sum(parts.values()))} GB ({listing}), "
        f"and {_gb(footprint.loading)} GB while it loads."
    )


def _caveats(plan: Plan) -> Iterator[str]:
    config = plan.workload.config
    if config.vllm.urls or config.teacher.url:
        yield "The vLLM servers need hardware of their own, which is not counted."
    if config.model.quantization or config.teacher.quantization:
        yield "Weights in 4 bits are counted unquantised, so the run needs less than this."


def _verdict(plan: Plan) -> str:
    memory = (
        f"Memory: about {_gb(plan.footprint.peak)} GB a rank, of the {_gb(plan.usable)} that leave "
        "a tenth to spare."
    )
    if plan.fits:
        return f"{memory} The run fits."
    if plan.remedy is None:
        return (
            f"{memory} The run does not fit, and no change was found that is enough. Shorten the "
            "sequences, or choose a smaller model or larger devices."
        )
    settings = " ".join(_override(key, value) for key, value in plan.remedy.settings.items())
    return (
        f"{memory} The run does not fit.\nThe smallest change that is enough, at "
        f"{_gb(plan.remedy.footprint.peak)} GB: {settings}"
    )


def _override(key: str, value: Any) -> str:
    if isinstance(value, list):
        return f"'{key}=[{','.join(value)}]'"
    return f"{key}={str(value).lower()}"


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f}" if size >= 1e9 else f"{size / 1e9:.2f}"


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
