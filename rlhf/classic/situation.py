"""What a choice policy is shown, and what it did there."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlhf.data.episode import Episode


class Situation(NamedTuple):
    state: str | tuple[float, ...]
    question: str
    choices: tuple[str, ...]  # empty beside a numeric state, whose actions are numbered
    valid: tuple[bool, ...]

    @classmethod
    def of(cls, state: Any, question: Any, choices: Any, mask: Any = None) -> "Situation":
        """Checked, or a `ValueError`. Beside numbers, `choices` may be how many actions there are."""
        if isinstance(state, str):
            if isinstance(choices, str | Mapping) or not isinstance(choices, Iterable):
                raise ValueError("the choices must be a list of texts")
            choices = tuple(choices)
            if not all(isinstance(text, str) for text in (question, *choices)):
                raise ValueError("the question and every choice must be text")
            count = len(choices)
        else:
            try:
                state, count = (
                    tuple(map(float, state)),
                    choices if isinstance(choices, int) else len(choices),
                )
            except (TypeError, ValueError):
                raise ValueError(
                    "the state must be text or a flat list of numbers, and have choices"
                ) from None
            if not all(map(math.isfinite, state)):
                raise ValueError("the observation is not finite")
            question, choices = "", ()
        valid = (True,) * count if mask is None else tuple(map(bool, mask))
        if len(valid) != count:
            raise ValueError(f"the mask has {len(valid)} entries for {count} choices")
        if not any(valid):
            raise ValueError("there is no valid choice")
        return cls(state, question, choices, valid)

    @classmethod
    def restored(cls, fields: Iterable[Any]) -> "Situation":
        """From its JSON."""
        return cls._make(tuple(value) if isinstance(value, list) else value for value in fields)

    @property
    def text(self) -> str:
        if isinstance(self.state, str):
            return f"{self.state} {self.question}".strip()
        return " ".join(f"{number:.3g}" for number in self.state[:16])


@dataclass(kw_only=True)
class Decision(Episode):
    """To the updater, an episode of one action."""

    situation: Situation
    distribution: list[float] = field(default_factory=list)  # the log-probability of each choice
    value: float = 0.0
    next_value: float = 0.0  # of the true successor, also where a time limit ended the episode
    terminated: bool = False
    truncated: bool = False
    episode_length: int = 1  # an estimate, if the episode outlasts the rollout

    @classmethod
    def at(cls, situation: Situation, action: int, logprob: float = 0.0, **more: Any) -> "Decision":
        return cls([0, action], [False, True], [logprob], situation=situation, **more)

    @property
    def action(self) -> int:
        return self.tokens[1]
