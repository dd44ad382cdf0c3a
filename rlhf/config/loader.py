"""Combine the layers of a config: defaults, recipe, its hardware preset, algorithm, command line."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlhf.config.checks import check_combinations, check_ranges
from rlhf.config.keys import OPTIONS, check_key, flatten
from rlhf.config.recipes import (
    algorithm_keys,
    read_algorithm,
    read_recipe,
    split_preset,
    without_algorithm,
    without_replaced,
)
from rlhf.config.schema import Config
from rlhf.errors import UserError, first_line

Layer = dict[str, Any]

_PATHS = (
    "run.dir",
    "run.resume",
    "model.name",
    "critic.name",
    "reward.model",
    "data.path",
    "data.eval_path",
)

OmegaConf.register_new_resolver("floor_divide", lambda a, b: int(a) // int(b), replace=True)


def load_config(overrides: Sequence[str]) -> Config:
    """The checked config for command-line arguments such as `["+recipe=quickstart", "optim.lr=1e-5"]`."""
    command_line: Layer = {}
    for override in overrides:
        command_line |= _parse(override)
    return compose_config(command_line)


def expand_sweep(overrides: Sequence[str]) -> list[list[str]]:
    """The arguments of each job, where `key=a,b` or `key=range(3)` stands for several values."""

    def alternatives(override: str) -> list[str]:
        try:
            parsed = OverridesParser.create().parse_override(override)
            values = list(parsed.sweep_string_iterator()) if parsed.is_sweep_override() else []
        except HydraException:
            return [override]  # plain text, or a mistake that `load_config` will name
        return [f"{override.partition('=')[0]}={value}" for value in values] or [override]

    return [list(job) for job in itertools.product(*map(alternatives, overrides))]


def compose_config(command_line: Layer) -> Config:
    """The same from dotted keys and their values."""
    recipe_name = command_line.pop("recipe", None)
    recipe = read_recipe(str(recipe_name)) if recipe_name else {}
    swapped_in = command_line.pop("algorithm", None) or command_line.pop("algorithm.name", None)
    if swapped_in and command_line.get("stage", recipe.get("stage", "rl")) != "rl":
        raise UserError(
            f"algorithm={swapped_in} applies to RL recipes only, and this one has a supervised stage."
        )
    for key in command_line:
        check_key(key, "on the command line")

    def for_hardware(hardware: str) -> Config:
        layers = _with_algorithm(
            _with_preset(recipe, hardware, f"in the recipe {recipe_name}"), swapped_in
        )
        config = _to_config(_merge(*layers, command_line))
        check_ranges(config)
        return config

    # Asking for a GPU imports torch, so a slip of the pen is caught on the CPU preset first.
    config = for_hardware("cpu")
    if config.hardware == "gpu" or (config.hardware == "auto" and _has_gpu()):
        config = replace(for_hardware("gpu"), hardware="gpu")
    else:
        config = replace(config, hardware="cpu")
    check_combinations(config)
    return config


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _parse(override: str) -> Layer:
    key, equals, text = override.lstrip("+").partition("=")
    if not equals:
        raise UserError(
            f"Cannot read the argument {override!r}: write key=value, or +recipe=NAME for a recipe."
        )
    like = re.sub(
        r"\.(terms|mixture|eval_sets)\.[^.]+\.", ".", key
    )  # an entry's key is read as its section's
    takes_text = key == "recipe" or (like in OPTIONS and OPTIONS[like].type in (str, str | None))
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if takes_text and text != "null" and not is_quoted:
        return {
            key: text
        }  # as typed: Hydra's grammar would trip over braces and commas, and retype 007
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={text}")
    except HydraException as error:
        raise UserError(
            f"Cannot read {override!r}: {first_line(error)}. Put text in quotes: key=\"'...'\"."
        ) from error
    if parsed.is_sweep_override():
        raise UserError(
            f"{override} gives several values. Give one, write a list as [a,b], or add --multirun."
        )
    value = parsed.value()
    if key == "rollout.stop" and isinstance(
        value, list
    ):  # Hydra's grammar has no way to write a line break
        value = [str(string).replace("\\n", "\n").replace("\\t", "\t") for string in value]
    return flatten({key: value})


def _with_preset(recipe: Layer, hardware: str, origin: str) -> Layer:
    common, preset = {}, {}
    for key, value in recipe.items():
        target, name = split_preset(key)
        check_key(name, origin)
        if target is None:
            common[name] = value
        elif target == hardware:
            preset[name] = value
    return _merge(common, preset)


def _with_algorithm(recipe: Layer, swapped_in: str | None) -> list[Layer]:
    if swapped_in in (None, recipe.get("algorithm.name", "ppo")):
        return [algorithm_keys(recipe), recipe]
    new_keys = read_algorithm(str(swapped_in))
    for key in new_keys:
        check_key(key, f"in the algorithm {swapped_in}")
    return [without_algorithm(recipe, str(swapped_in)), new_keys]


def _merge(*layers: Layer) -> Layer:
    merged: Layer = {}
    for layer in layers:
        merged = without_replaced(merged, layer) | layer
    return merged


def _to_config(flat: Layer) -> Config:
    node = OmegaConf.structured(Config)
    for section in {key.rpartition(".")[0] for key in OPTIONS}:
        OmegaConf.set_readonly(OmegaConf.select(node, section), False)
    try:
        for key, value in flat.items():
            value = os.path.expanduser(value) if key in _PATHS and isinstance(value, str) else value
            OmegaConf.update(node, key, value, force_add=True)
        return cast(Config, OmegaConf.to_object(node))
    except OmegaConfBaseException as error:
        raise UserError(f"Bad value for {error.full_key or key}: {first_line(error)}") from error
