"""What the commands share: logging, signals, and errors as messages. This imports no torch."""

import argparse
import gc
import importlib
import logging
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from rlhf.arguments import requested_description
from rlhf.config.ignored import ignored_key_warnings
from rlhf.config.loader import load_config
from rlhf.config.schema import Config
from rlhf.config.secrets import redact
from rlhf.distributed.launch import apply_launcher
from rlhf.errors import RunError, UserError
from rlhf.tracking.console import printable, show_messages
from rlhf.usercode.failures import call_inline, describe_failure

if TYPE_CHECKING:
    from rlhf.distributed.world import World

T = TypeVar("T")

logger = logging.getLogger("rlhf")


def run_command(job: Callable[[Config, "World"], object], options: argparse.Namespace) -> int:
    """Run `job` on the config that the parsed arguments give, and return the exit status."""

    def work() -> None:
        description = requested_description(options)
        if description is None:
            run(job, load_config(options.overrides, options.config_dir))
        else:
            print(printable(description), end="")

    return as_exit_status(work)


def train(
    config: Config,
    world: "World",
    on_step: Callable[[dict[str, Any]], object] | None = None,
    objects: Mapping[str, Any] | None = None,
) -> Config:
    """Train, or describe the run if it is a dry one. Return the config with its folder named.

    The config is settled already if it comes with the `objects` that `rlhf.fit` was given.
    """
    from rlhf.distributed.signals import deferred_signals
    from rlhf.results.closing import closing_lines
    from rlhf.run.plan import build, prepare
    from rlhf.run.settle import settle_training

    for warning in ignored_key_warnings(config):
        logger.warning("%s", warning)
    if objects is None:
        config = settle_training(config, world)
    if config.run.dry:
        from rlhf.planning.report import run_dry

        run_dry(config, world, objects or {})
        return config
    with build(prepare(config, world, objects or {})) as trainer, deferred_signals(world):
        if on_step is not None:
            trainer.listeners.append(partial(call_inline, "on_step", on_step))
        trainer.run()
    logger.info("%s", closing_lines(config, trainer.state))
    return config


def as_exit_status(work: Callable[[], object]) -> int:
    """Call `work`, print the message of any `RunError`, and return the exit status."""
    try:
        work()
    except RunError as error:
        print(printable(redact(f"rlhf: {error}")), file=sys.stderr, flush=True)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception:
        report = traceback.format_exc()
        redacted_report = redact(report)
        if redacted_report == report:  # It holds no secret, so Python may print it.
            raise
        print(redacted_report, end="", file=sys.stderr, flush=True)
        return 1
    return 0


def run(job: Callable[[Config, "World"], T], config: Config) -> T:
    """Set up the libraries, the ranks and logging, and call `job`. Every rank must call this."""
    config = apply_launcher(config)
    _import_libraries()
    from rlhf.run.settle import join_ranks
    from rlhf.utils.devices import OutOfMemory

    config, world = join_ranks(config)
    show_messages(world.is_main)
    if not config.plan.is_set:
        _log_hardware(config, world)
    try:
        result = job(config, world)
        world.gather(None)  # Wait until every rank has finished.
    except SystemExit as error:  # Only users' code exits this way, perhaps with status 0.
        raise UserError(f"Code {describe_failure(error)}. The run is not finished.") from error
    except RuntimeError as error:
        if (lost := world.explain_lost_rank(error)) is not None:
            raise lost from error
        raise
    except OutOfMemory:
        raise  # The other ranks are inside a collective, and closing would wait for them.
    except RunError:
        world.close()
        raise
    world.close()
    return result


def _log_hardware(config: Config, world: "World") -> None:
    import torch

    if world.device.type == "cuda":
        details = [torch.cuda.get_device_name()]
    else:
        details = [f"{torch.get_num_threads()} threads"]
    details.append(config.model.precision)
    if world.size > 1 or config.parallel.mode == "fsdp2":
        details.append(f"{world.size} ranks with {config.parallel.mode}")
    logger.info(
        "Hardware: %s (%s). Model: %s", config.hardware, ", ".join(details), config.model.name
    )


def _import_libraries() -> None:
    """Import torch and the rest without the garbage collector, which would only slow that down."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module("rlhf.run.plan")
    finally:
        if was_enabled:
            gc.enable()
