"""What a choice policy reads and decides, and the labels that it learns from."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from rlhf.config.schema import DataConfig
from rlhf.data.columns import plain_name
from rlhf.data.schemas import Fields


class Situation(NamedTuple):
    """An observation, in the form that every choice policy reads."""

    state: str | tuple[float, ...]
    question: str
    choices: tuple[str, ...]  # empty beside a numeric state, whose actions are numbered
    valid: tuple[bool, ...]  # which choices may be taken; empty if actions are continuous

    @classmethod
    def of(cls, state: Any, question: Any, choices: Any, mask: Any = None) -> "Situation":
        """Check the parts, or raise a `ValueError`. Beside numbers, `choices` may be a count."""
        if isinstance(state, str):
            choices = _checked_texts(question, choices)
            return cls(state, question, choices, _checked_mask(mask, len(choices)))
        try:
            numbers = tuple(map(float, state))
            num_actions = choices if isinstance(choices, int) else len(choices)
        except (TypeError, ValueError):
            raise ValueError(
                "the state must be text or a flat list of numbers, and have choices"
            ) from None
        return cls(_checked_finite(numbers), "", (), _checked_mask(mask, num_actions))

    @classmethod
    def continuous(cls, state: Iterable[float]) -> "Situation":
        """Return a situation whose action is numbers, or raise a `ValueError`."""
        return cls(_checked_finite(tuple(map(float, state))), "", (), ())

    @classmethod
    def from_json(cls, fields: Iterable[Any]) -> "Situation":
        """Restore one that has travelled between ranks, where its tuples became lists."""
        return cls._make(tuple(value) if isinstance(value, list) else value for value in fields)

    @property
    def text(self) -> str:
        """The state with its question, or the first numbers of a numeric state."""
        if isinstance(self.state, str):
            return f"{self.state} {self.question}".strip()
        return " ".join(f"{number:.3g}" for number in self.state[:16])


def _checked_finite(numbers: tuple[float, ...]) -> tuple[float, ...]:
    if not all(map(math.isfinite, numbers)):
        raise ValueError("the observation is not finite")
    return numbers


def _checked_texts(question: Any, choices: Any) -> tuple[str, ...]:
    if isinstance(choices, str | Mapping) or not isinstance(choices, Iterable):
        raise ValueError("the choices must be a list of texts")
    texts = tuple(choices)
    if not all(isinstance(text, str) for text in (question, *texts)):
        raise ValueError("the question and every choice must be text")
    return texts


def _checked_mask(mask: Any, num_choices: int) -> tuple[bool, ...]:
    valid = (True,) * num_choices if mask is None else tuple(map(bool, mask))
    if len(valid) != num_choices:
        raise ValueError(f"the mask has {len(valid)} entries for {num_choices} choices")
    if not any(valid):
        raise ValueError("there is no valid choice")
    return valid


@dataclass
class Decision:
    """One action in one situation, which is one row of a choice policy's batch.

    Attributes:
        action: The index of a choice, or the numbers of a continuous action.
        logprob: The action's log-probability when it was taken.
        distribution: The log-probability of every choice at that time, or a Gaussian's parameters.
        value: The critic's value of the situation.
        next_value: The value of the true successor, also where a time limit ended the episode.
        episode_length: The length of its episode, or an estimate if that outlasts the rollout.
    """

    situation: Situation
    action: Any
    logprob: float = 0.0
    distribution: list[float] = field(default_factory=list)
    value: float = 0.0
    reward: float = 0.0
    next_value: float = 0.0
    terminated: bool = False
    truncated: bool = False
    episode_length: int = 1

    length: ClassVar[int] = 1  # the number of its actions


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
