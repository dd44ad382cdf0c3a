"""The sections whose entries the user names: mixture sources, evaluation sets and reward terms."""

import math
import os
import re
import typing
from dataclasses import dataclass, fields, replace
from typing import Any

from rlhf.config.keys import Tag
from rlhf.config.schema import DataConfig, EvalConfig, RewardConfig, RewardSource
from rlhf.config.secrets import register_secret
from rlhf.errors import UserError, suggest

# An entry's name becomes part of metric names, where these are taken.
RESERVED_NAMES = ("mean", "std", "reward", "finished", "failures", "unscored")


@dataclass(frozen=True)
class HeldOutSource(RewardSource):
    """An entry of `eval.rewards`. If it is `pairwise`, its judge picks one of two responses."""

    pairwise: bool = False


def data_entries(data: DataConfig, section: str) -> dict[str, tuple[DataConfig, float]]:
    """Return the settings and the weight of each entry of `mixture` or `eval_sets`, by name.

    An entry's own keys go over those of `data`. An entry may be just a path.
    """
    types = {
        each.name: each.type for each in fields(data) if Tag.SHARED not in each.metadata["tags"]
    }
    inherited = replace(data, subset=None, split=None)
    entries = {}
    for name, entry in getattr(data, section).items():
        key = f"data.{section}.{name}"
        if isinstance(entry, str):
            entry = {"path": entry}
        settings, weight = _read_entry(entry, types, key)
        if not settings.get("path") or weight <= 0:
            raise UserError(f"{key} needs a path, and a weight above 0.")
        entries[name] = (replace(inherited, **settings), weight)
    return entries


def reward_entries(reward: RewardConfig) -> dict[str, tuple[RewardSource, float]]:
    """Return each reward term and its weight, by name. A lone reward has the empty name."""
    if reward.is_set and not reward.terms:
        return {"": (reward, 1.0)}
    types = {field.name: field.type for field in fields(RewardSource)}
    terms = {}
    for name, entry in reward.terms.items():
        settings, weight = _read_entry(entry, types, f"reward.terms.{name}")
        terms[name] = (RewardSource(**settings), weight)
    return terms


def judge_entries(options: EvalConfig) -> dict[str, tuple[HeldOutSource, float]]:
    """Return each held-out judge of `eval.rewards` and its weight, by name."""
    types = {field.name: field.type for field in fields(HeldOutSource)}
    judges = {}
    for name, entry in options.rewards.items():
        settings, weight = _read_entry(entry, types, f"eval.rewards.{name}")
        judges[name] = (HeldOutSource(**settings), weight)
    return judges


def read_key(variable: str | None, key: str) -> str | None:
    """Return the secret in the environment variable that the config's `key` names."""
    if not variable:
        return None
    secret = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]+", secret):
        raise UserError(f"The variable that {key} names is not set. Export the key in it.")
    register_secret(secret, f"${{oc.env:{variable}}}", is_credential=True)
    return secret


def _read_entry(entry: Any, types: dict[str, Any], key: str) -> tuple[dict[str, Any], float]:
    """Check the entry at `key` against the types of its options. Return those and its weight."""
    name = key.split(".", 2)[2]
    if not re.fullmatch(r"[\w-]+", name) or name in RESERVED_NAMES:
        raise UserError(
            f"{key}: {name} cannot name a metric, or names one of ours. Choose another name."
        )
    if not isinstance(entry, dict):
        raise UserError(f"{key} is a section. Its keys are: weight, {', '.join(types)}.")
    types = types | {"weight": float}
    settings = {}
    for option, value in entry.items():
        if option not in types:
            raise UserError(
                f"Unknown key {key}.{option}.{suggest(option, types)} "
                f"The keys are: {', '.join(types)}."
            )
        settings[option] = _converted(value, types[option], f"{key}.{option}")
    weight = settings.pop("weight", 1.0)
    return settings, weight


def _converted(value: Any, annotation: Any, key: str) -> Any:
    """Return the value as its option's type. Only a whole number is ever converted."""
    allowed: tuple[Any, ...]
    if typing.get_origin(annotation) in (dict, list):
        allowed = (typing.get_origin(annotation),)
    else:
        allowed = typing.get_args(annotation) or (annotation,)
    if type(value) is int and int not in allowed:
        if str in allowed:
            return str(value)
        if float in allowed:
            return float(value)
    if type(value) not in allowed or (type(value) is float and not math.isfinite(value)):
        raise UserError(f"{key} must be of type {allowed[0].__name__}, not {value!r}.")
    return value
