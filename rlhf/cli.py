"""What the commands share: arguments, logging, signals, and errors as messages. Importing it imports no torch."""

import argparse
import gc
import importlib
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rlhf.config.keys import with_changes
from rlhf.config.loader import load_config
from rlhf.config.recipes import algorithm_files, recipe_files
from rlhf.config.schema import Config
from rlhf.distributed.launch import apply_launcher
from rlhf.errors import RunError, UserError
from rlhf.tracking.console import Handler, printable
from rlhf.usercode.failures import call_inline, describe_failure

if TYPE_CHECKING:
    from rlhf.distributed.world import World

T = TypeVar("T")

logger = logging.getLogger("rlhf")


def make_parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m rlhf.{name}",
        description=description,
        epilog=_listing(),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="+recipe=NAME, then any keys to change"
    )
    return parser


def main(job: Callable[[Config, "World"], object], overrides: Sequence[str]) -> int:
    """Run `job` on the config that the arguments give, and return the exit status."""
    return as_exit_status(lambda: run(job, load_config(overrides)))


def train(
    config: Config, world: "World", on_step: Callable[[dict[str, Any]], object] | None = None
) -> Config:
    from rlhf.builders.dry_run import describe_run
    from rlhf.builders.runs import open_trainer
    from rlhf.builders.settle import settle_training
    from rlhf.training.signals import deferred_signals

    if config.run.dry:
        describe_run(config, world)
        return config
    config = settle_training(config, world)
    with open_trainer(config, world) as trainer, deferred_signals(world):
        if on_step is not None:
            trainer.callbacks.append(partial(call_inline, "on_step", on_step))
        trainer.run()
    logger.info("The model is in %s/final, and the report beside it.", config.run.dir)
    return config


def as_exit_status(work: Callable[[], object]) -> int:
    try:
        work()
    except RunError as error:
        print(printable(f"rlhf: {error}"), file=sys.stderr, flush=True)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def run(job: Callable[[Config, "World"], T], config: Config) -> T:
    config = apply_launcher(config)
    _import_libraries()
    import datasets
    import torch
    import transformers

    from rlhf.distributed.world import World
    from rlhf.utils.memory import OutOfMemory, keep_freed_memory

    # Our messages say what matters of theirs, such as missing weights.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    world = World(config)
    if world.device.type == "cpu":
        keep_freed_memory()
    logger.handlers, logger.propagate = (
        [Handler() if world.is_main else logging.NullHandler()],
        False,
    )
    logger.setLevel(logging.INFO)
    device = (
        torch.cuda.get_device_name()
        if world.device.type == "cuda"
        else f"{torch.get_num_threads()} threads"
    )
    ranks = (
        f", {world.size} ranks with {config.parallel.mode}"
        if world.size > 1 or world.sharded
        else ""
    )
    precision = "bf16" if world.bf16 else "fp32"
    logger.info(
        "Hardware: %s (%s, %s%s). Model: %s",
        config.hardware,
        device,
        precision,
        ranks,
        config.model.name,
    )
    config = with_changes(config, {"model.precision": precision})
    try:
        result = job(config, world)
        world.gather(None)
    except SystemExit as error:  # we never exit so, and its status may well be 0
        raise UserError(f"Code {describe_failure(error)}. The run is not finished.") from error
    except RuntimeError as error:
        if (lost := world.explain_lost_rank(error)) is not None:
            raise lost from error
        raise
    except OutOfMemory:
        raise  # the other ranks are inside a collective, and closing would wait for them
    except RunError:
        world.close()
        raise
    world.close()
    return result


def _import_libraries() -> None:
    """With the garbage collector paused, which would take a third of the time and find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module("rlhf.builders.runs")
    finally:
        if was_enabled:
            gc.enable()


def _listing() -> str:
    def section(title: str, files: dict[str, Path]) -> str:
        summaries = {
            name: printable(path.read_text("utf-8", "replace").partition("\n")[0].lstrip("# "))
            for name, path in files.items()
        }
        return title + "".join(f"\n  {name:<17} {summary}" for name, summary in summaries.items())

    return section("+recipe=", recipe_files()) + "\n\n" + section("algorithm=", algorithm_files())
