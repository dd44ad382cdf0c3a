"""The declaration of one option, and the check of its value."""

import copy
import math
import operator
from collections.abc import Collection, Mapping
from dataclasses import Field, field, fields, replace
from typing import Any, TypeVar

from rlhf.errors import UserError, suggest

T = TypeVar("T")

_BOUNDS = (
    ("least", "at least", operator.ge),
    ("above", "above", operator.gt),
    ("below", "below", operator.lt),
)


def option(
    default: Any,
    meaning: str,
    *,
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    choices: tuple[str, ...] = (),
) -> Any:
    """Declare a dataclass field together with its help text and its allowed values.

    Args:
        default: The value that the option has when nothing sets it.
        meaning: Whole sentences that make sense without the neighbouring options.
        least: The value must be at least this.
        above: The value must be greater than this.
        below: The value must be less than this.
        choices: The value must be one of these, if any are given.
    """
    metadata = {
        "meaning": meaning,
        "least": least,
        "above": above,
        "below": below,
        "choices": choices,
    }
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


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
