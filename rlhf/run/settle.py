"""Fill in what a config leaves open until the device, the ranks or the data are known."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from rlhf.checkpoint.best import best_metric
from rlhf.checkpoint.retuned import earlier_values
from rlhf.checkpoint.run_folder import new_run_path
from rlhf.checkpoint.selection import data_rules, reading_rules, resumed_config, weights_to_evaluate
from rlhf.config.keys import flatten, with_changes
from rlhf.config.schema import Config
from rlhf.core.rate import choice_rate
from rlhf.distributed.parallelize import check_shard_ranks
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.loading.trained import open_policy
from rlhf.models.precision import Precision
from rlhf.run.algorithm import settle_critic, with_default_options


def join_ranks(config: Config) -> tuple[Config, World]:
    """Join the other ranks on this one's device, and settle the precision for that device."""
    if config.plan.is_set:  # the planner needs none of the hardware that it plans for
        if not config.run.dry:
            raise UserError(
                "plan.ranks and plan.memory_gb describe hardware to plan for. Add run.dry=true, or "
                "leave them out."
            )
        return config, World("cpu", config.parallel.timeout_seconds)
    world = World(config.hardware, config.parallel.timeout_seconds)
    check_shard_ranks(config.parallel, world.size)
    precision = Precision.resolve(config.model.precision, world.device)
    name = precision.name
    if config.model.precision == "auto":
        # A run that began in float32 goes on so. One in 16 bits takes this device's kind.
        stored = flatten(world.on_main(lambda: resumed_config(config)))
        began = (stored.get("hardware"), stored.get("model.precision"))
        overflows = name == "fp16" and not world.on_main(lambda: _holds_policy(precision, config))
        if began == (config.hardware, "fp32") or overflows:
            name = "fp32"
    return with_changes(config, {"model.precision": name}), world


def _holds_policy(precision: Precision, config: Config) -> bool:
    with suppress(UserError):  # Loading it says what is wrong.
        return precision.can_hold(open_policy(config.model, None).config)
    return True


def settle_training(config: Config, world: World) -> Config:
    """Name the run folder, and spell out what is `auto`. Every rank must call this."""
    config = with_changes(config, world.on_main(lambda: data_rules(config) | reading_rules(config)))
    if config.run.dir is None and not config.run.dry:
        folder = world.on_main(lambda: str(new_run_path()))
        config = with_changes(config, {"run.dir": folder})
    config = with_changes(config, {"checkpoint.best": best_metric(config)})
    config = with_changes(config, world.on_main(lambda: earlier_values(config)))
    if config.model.kind == "choice" and config.optim.lr == "auto":
        config = with_changes(config, {"optim.lr": choice_rate(config.model.name)})
    if config.stage == "rl":
        stored = world.on_main(lambda: resumed_config(config))
        with world.propagate_errors():
            config = settle_critic(config, stored)
            config = replace(config, algorithm=with_default_options(config.algorithm))
    return config


def settle_evaluation(config: Config, typed_keys: Collection[str], world: World) -> Config:
    """Name the model to score, and the checkpoint to lay over it. Every rank must call this."""
    return with_changes(config, world.on_main(lambda: weights_to_evaluate(config, typed_keys)))


def settle_steps(config: Config, num_examples: int) -> Config:
    """Turn a number of epochs into `run.steps`, which is possible only once the data is read."""
    if config.epochs is None:
        return config
    per_step = config.rollout.prompts if config.stage == "rl" else config.supervised.batch_size
    steps = math.ceil(config.epochs * num_examples / per_step)
    return with_changes(config, {"run.steps": steps})
