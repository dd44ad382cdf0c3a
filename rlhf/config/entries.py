"""The sections whose entries the user names: a mixture's sources, evaluation sets and reward terms."""

import math
import os
import re
import typing
from dataclasses import fields, replace
from typing import Any

from rlhf.config.schema import DataConfig, RewardConfig, RewardSource
from rlhf.errors import UserError, suggest

_OF_THE_WHOLE = (
    "mixture",
    "eval_sets",
    "eval_path",
    "eval_split",
    "chat_template",
    "max_prompt_tokens",
)


def data_entries(data: DataConfig, section: str) -> dict[str, tuple[DataConfig, float]]:
    """By name, each entry's own settings over those of `data`, and its weight. An entry may be just a path."""
    known = {f.name: f.type for f in fields(DataConfig) if f.name not in _OF_THE_WHOLE}
    found = {}
    for name, entry in getattr(data, section).items():
        key = f"data.{section}.{name}"
        own, weight = _checked({"path": entry} if isinstance(entry, str) else entry, known, key)
        if not own.get("path") or weight <= 0:
            raise UserError(f"{key} needs a path, and a weight above 0.")
        found[name] = replace(replace(data, subset=None, split=None), **own), weight
    return found


def reward_entries(reward: RewardConfig) -> dict[str, tuple[RewardSource, float]]:
    """By name, each term and its weight. A lone reward is the term without a name."""
    known = {f.name: f.type for f in fields(RewardSource)}
    checked = {
        name: _checked(entry, known, f"reward.terms.{name}") for name, entry in reward.terms.items()
    }
    terms = {name: (RewardSource(**own), weight) for name, (own, weight) in checked.items()}
    return terms or ({"": (reward, 1.0)} if reward.is_set else {})


def read_key(variable: str | None, key: str) -> str | None:
    """The secret in the environment variable that the config's `key` names."""
    secret = os.environ.get(variable, "").strip() if variable else None
    if secret is not None and not re.fullmatch(r"[!-~]+", secret):
        raise UserError(f"The variable that {key} names is not set. Export the key in it.")
    return secret


def _checked(entry: Any, known: dict[str, Any], key: str) -> tuple[dict[str, Any], float]:
    name = key.split(".", 2)[2]
    if not re.fullmatch(r"[\w-]+", name) or name in (
        "mean",
        "std",
        "reward",
        "finished",
        "failures",
        "unscored",
    ):
        raise UserError(
            f"{key}: {name} cannot name a metric, or names one of ours. Choose another name."
        )
    if not isinstance(entry, dict):
        raise UserError(f"{key} is a section. Its keys are: weight, {', '.join(known)}.")
    own, known = dict(entry), known | {"weight": float}
    for option, value in entry.items():
        if option not in known:
            raise UserError(
                f"Unknown key {key}.{option}.{suggest(option, known)} The keys are: {', '.join(known)}."
            )
        kinds = (
            (dict,)
            if typing.get_origin(known[option]) is dict
            else typing.get_args(known[option]) or (known[option],)
        )
        if type(value) is int and int not in kinds and (str in kinds or float in kinds):
            own[option] = str(value) if str in kinds else float(value)
        if type(own[option]) not in kinds or (type(value) is float and not math.isfinite(value)):
            raise UserError(f"{key}.{option} must be of type {kinds[0].__name__}, not {value!r}.")
    return own, own.pop("weight", 1.0)
