"""The declaration of one option."""

import copy
from dataclasses import field
from typing import Any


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
