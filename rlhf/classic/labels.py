"""Rows as labelled choices."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rlhf.classic.situation import Decision, Situation
from rlhf.config.schema import DataConfig
from rlhf.data.examples import Example
from rlhf.data.schemas import Fields
from rlhf.data.text_formats import plain_name


@dataclass(frozen=True)
class Labelled(Example):
    decision: Decision = field(kw_only=True)

    @property
    def identity(self) -> list[Any]:
        situation = self.decision.situation
        return [[*situation], self.decision.action]


def encode_labels(rows: list[Fields], data: DataConfig) -> list[Labelled]:
    decisions = map(_decision, rows)
    return [Labelled([decision], decision=decision) for decision in decisions]


def _decision(row: Fields) -> Decision:
    values = {
        plain_name(name): value for name, value in row.values.items() if value not in (None, "")
    }
    if missing := [name for name in ("state", "choices", "label") if name not in values]:
        raise row.fault(
            f"a labelled choice needs a {missing[0]}. The row has: {', '.join(values)}."
        )
    choices, label = _from_cell(values["choices"]), values["label"]
    state = _from_cell(values["state"]) if isinstance(choices, int) else values["state"]
    try:
        situation = Situation.of(
            state, values.get("question", ""), choices, _from_cell(values.get("mask"))
        )
    except ValueError as error:
        raise row.fault(f"{error}.") from None
    action = situation.choices.index(label) if label in situation.choices else _from_cell(label)
    if type(action) is not int or action < 0 or not any(situation.valid[action : action + 1]):
        raise row.fault(
            f"the label {label!r} is neither a valid choice nor the index of one, counted from 0."
        )
    return Decision.at(situation, action)


def _from_cell(value: Any) -> Any:
    """A CSV cell holds a list or a number as JSON."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value
