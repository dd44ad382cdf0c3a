"""The declaration of one option, and the check of its value."""

import copy
import math
import operator
from collections.abc import Collection, Mapping
from dataclasses import Field, field, fields, replace
from enum import Flag, auto
from typing import Any, TypeVar

from rlhf.errors import UserError, suggest

T = TypeVar("T")

_BOUNDS = (
    ("least", "at least", operator.ge),
    ("above", "above", operator.gt),
    ("below", "below", operator.lt),
)
# A run is of the kind of its stage, except that a choice policy's RL is "choice". A supervised run
# is also "sampling" if it has a reward, since its evaluation then samples responses.
SUPERVISED = ("sft", "reward_model", "dpo")
EVERY_RUN = ("rl", *SUPERVISED, "choice")


class Tag(Flag):
    """What the rest of the program must know of an option."""

    NONE = 0
    FIXED = auto()  # decides what a checkpoint means, so a resume refuses to change it
    REWARD = auto()  # decides what a response earns
    EVALUATION = auto()  # also decides whether two scores of `checkpoint.best` can be compared
    ENDING = auto()  # decides when the run ends
    INCIDENTAL = auto()  # does not change what is learnt; models and data are compared by content
    ROWS = auto()  # decides which rows are trained on
    ENCODING = auto()  # decides how a row is encoded, and whether it fits
    SHARED = auto()  # applies to all the data, so no entry can set it for itself
    RECORDED = auto()  # says what an export is and how it was prompted
    LANGUAGE = auto()  # a choice policy refuses it
    PATH = auto()  # may begin with `~`, and is public
    PUBLIC = auto()  # messages show it even if it came from the environment
    VSTAR = auto()  # is in the V* cache's key: with one more or less, no stored cache is found


def option(
    default: Any,
    meaning: str,
    *,
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    choices: tuple[str, ...] = (),
    tags: Tag = Tag.NONE,
    read_by: tuple[str, ...] = (),
) -> Any:
    """Declare a dataclass field together with its help text and its allowed values.

    Args:
        default: The value that the option has when nothing sets it.
        meaning: Whole sentences that make sense without the neighbouring options.
        least: The value must be at least this.
        above: The value must be greater than this.
        below: The value must be less than this.
        choices: The value must be one of these, if any are given.
        tags: These add to its section's.
        read_by: The kinds of run that read it, if not the same as its section.
    """
    metadata = {
        "meaning": meaning,
        "least": least,
        "above": above,
        "below": below,
        "choices": choices,
        "tags": tags,
        "read_by": read_by,
    }
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def options(kind: type, *, tags: Tag = Tag.NONE, read_by: tuple[str, ...] = ()) -> Any:
    """Declare a section, with what holds for each of its options, and so for any new one."""
    return field(default_factory=kind, metadata={"tags": tags, "read_by": read_by})


def check_value(key: str, declared: Field[Any], value: Any) -> None:
    """Refuse a value that is outside its option's range or choices."""
    if value is None or not declared.metadata.get("meaning"):
        return
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{key} must be a finite number, not {value}.")
    choices = declared.metadata["choices"]
    takes_number_or_word = declared.type in (int | str, float | str)
    if takes_number_or_word and isinstance(value, str):
        if value in choices:
            return
        number = "a whole number" if declared.type == int | str else "a number"
        raise UserError(f"{key}={value} must be {number} or {' or '.join(choices)}.")
    if choices and value not in choices and not takes_number_or_word:
        raise UserError(f"{key}={value} is not one of: {', '.join(choices)}.")
    for bound, words, holds in _BOUNDS:
        limit = declared.metadata[bound]
        if limit is not None and not (isinstance(value, int | float) and holds(value, limit)):
            raise UserError(f"{key} must be {words} {limit}, not {value}.")


def section(
    kind: type[T],
    given: T | Mapping[str, Any] | None = None,
    /,
    *,
    only: Collection[str] | None = None,
    **overrides: Any,
) -> T:
    """Return a section of options from the arguments of a part, checked as a config's keys are.

    Args:
        kind: The section's class.
        given: Such a section, or some of its keys.
        only: The keys that `given` may have, if not all.
        **overrides: Further keys. One that is None is left as it is.
    """
    declared = {entry.name: entry for entry in fields(kind)}  # type: ignore[arg-type]
    values = dict(given) if isinstance(given, Mapping) else {}
    allowed = declared if only is None else only
    for name in [*values, *overrides.keys() - declared]:
        if name not in allowed:
            raise UserError(
                f"Unknown option {name}.{suggest(name, allowed)} "
                f"The options are: {', '.join(allowed)}."
            )
    values |= {name: value for name, value in overrides.items() if value is not None}
    for name, value in values.items():
        if declared[name].type == list[str]:
            values[name] = [value] if isinstance(value, str) else list(value)
        check_value(name, declared[name], value)
    start: Any = given if isinstance(given, kind) else kind()
    return replace(start, **values)
