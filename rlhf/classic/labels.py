"""Rows of data as labelled choices."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rlhf.classic.situation import Decision, Situation
from rlhf.config.schema import DataConfig
from rlhf.data.columns import plain_name
from rlhf.data.schemas import Fields


@dataclass(frozen=True)
class LabelledChoice:
    """A decision to imitate. To the supervised step it is a demonstration of one action."""

    decision: Decision
    margin: float = 0.0
    size: int = 1
    columns: dict[str, Any] = field(default_factory=dict)

    @property
    def responses(self) -> list[Decision]:
        return [self.decision]

    @property
    def identity(self) -> list[Any]:
        """All that training sees of it, for the data's fingerprint."""
        return [list(self.decision.situation), self.decision.action]


def encode_labels(rows: list[Fields], data: DataConfig) -> list[LabelledChoice]:
    """Read each row's `state`, `choices` and `label`, and its optional `question` and `mask`."""
    return [LabelledChoice(_read_decision(row)) for row in rows]


def _read_decision(row: Fields) -> Decision:
    values = {
        plain_name(name): value for name, value in row.values.items() if value not in (None, "")
    }
    for name in ("state", "choices", "label"):
        if name not in values:
            raise row.fault(f"a labelled choice needs a {name}. The row has: {', '.join(values)}.")
    choices = _parse_cell(values["choices"])
    state = values["state"]
    if isinstance(choices, int):
        state = _parse_cell(state)
    mask = _parse_cell(values.get("mask"))
    try:
        situation = Situation.of(state, values.get("question", ""), choices, mask)
    except ValueError as error:
        raise row.fault(f"{error}.") from None

    label = values["label"]
    action = situation.choices.index(label) if label in situation.choices else _parse_cell(label)
    is_index = type(action) is int and 0 <= action < len(situation.valid)
    if not (is_index and situation.valid[action]):
        raise row.fault(
            f"the label {label!r} is neither a valid choice nor the index of one, counted from 0."
        )
    return Decision(situation, action)


def _parse_cell(value: Any) -> Any:
    """A CSV cell holds a list or a number as JSON."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value
