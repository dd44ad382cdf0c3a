"""The two methods of a conversation's environment, and the checks on what they return."""

import copy
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlhf.errors import UserError, describe
from rlhf.utils.threads import awaited


@dataclass
class Feedback:
    observation: str | list[dict[str, Any]] = (
        ""  # text is the user's next message; a list holds whole messages
    )
    reward: float = 0.0
    done: bool = False
    metrics: dict[str, float] = field(
        default_factory=dict
    )  # an episode logs the last value of each


class Environment(Protocol):
    """One is made for each episode, and called in a thread of its own. Either method may be `async`."""

    def reset(self, row: dict[str, Any], seed: int) -> str | None:
        """Text takes the place of the row's prompt. The episodes of a group get the same `seed`."""

    def step(self, reply: str) -> Feedback: ...


@dataclass
class EnvRunner:
    """Calls an environment, and turns its faults into messages."""

    name: str
    make: Callable[[], Environment]
    seconds: float  # the time limit of one call
    reads_markup: bool = (
        False  # replies keep their special tokens, which a tool call may be made of
    )

    def reset(self, row: dict[str, Any], seed: int) -> tuple[Environment, str | None]:
        environment = self._call("reset", self.make)
        opening = self._call("reset", environment.reset, copy.deepcopy(row), seed % 2**32)
        if not isinstance(opening, str | None):
            raise UserError(
                f"{self.name}: reset must return text or None, not a {type(opening).__name__}."
            )
        return environment, opening

    def step(self, environment: Environment, reply: str, marked_reply: str, turn: int) -> Feedback:
        """The observation is always a list of messages."""
        found = self._call(
            f"turn {turn}", environment.step, marked_reply if self.reads_markup else reply
        )
        if not isinstance(found, Feedback):
            raise UserError(
                f"{self.name}: step must return an rlhf.envs.Feedback, not a {type(found).__name__}."
            )
        for name, value in (found.metrics | {"reward": found.reward}).items():
            if not (isinstance(value, numbers.Real) and math.isfinite(value)):
                raise UserError(
                    f"{self.name}: in turn {turn}, {name} is {value!r}. It must be a finite number."
                )
        messages: Any = found.observation
        messages = (
            [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        )
        if not found.done and not (
            isinstance(messages, list) and messages and all(map(_is_message, messages))
        ):
            raise UserError(
                f"{self.name}: in turn {turn}, the observation is neither text nor a list of messages."
            )
        metrics = {str(name): float(value) for name, value in found.metrics.items()}
        return Feedback(messages, float(found.reward), bool(found.done), metrics)

    def _call(self, when: str, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return awaited(method(*arguments))
        except Exception as error:
            raise UserError(f"{self.name}, in {when}, {describe(error)}.") from error


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )


Host = EnvRunner  # its released name
