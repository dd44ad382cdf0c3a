"""The state of a user's advantage, loss or KL controller, as a checkpoint's JSON holds it.

Each rank has its own, since a loss sees only that rank's microbatches.
"""

import base64
from collections.abc import Mapping
from typing import Any

from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.utils import wire


def part_states(parts: Mapping[str, Any], world: World) -> dict[str, list[str]]:
    """Return each `state_dict` by the part's name, and then by rank. Every rank must call this."""
    states = {}
    for name, part in parts.items():
        if hasattr(part, "state_dict"):
            with world.propagate_errors():
                text = _encode(part)
            states[name] = world.gather(text)
    return states


def load_part_states(
    parts: Mapping[str, Any], states: Mapping[str, list[str]], world: World
) -> None:
    """Give each part its state back. On another number of ranks, all take that of rank 0."""
    for name, part in parts.items():
        if hasattr(part, "state_dict") != hasattr(part, "load_state_dict"):
            raise UserError(
                f"{type(part).__name__} needs both state_dict and load_state_dict, or a resume "
                "would lose its state."
            )
        if name in states and hasattr(part, "load_state_dict"):
            text = states[name][world.rank if len(states[name]) == world.size else 0]
            part.load_state_dict(wire.decode(base64.b64decode(text)))


def _encode(part: Any) -> str:
    try:
        return base64.b64encode(wire.encode(dict(part.state_dict()))).decode()
    except TypeError as error:
        raise UserError(
            f"{type(part).__name__}.state_dict() must be a dictionary of numbers, text, tensors, "
            f"lists and dictionaries: {error}"
        ) from error
