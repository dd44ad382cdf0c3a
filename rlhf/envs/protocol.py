"""The methods of a conversation's environment, and the checks on what they return."""

import math
import numbers
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlhf.errors import UserError
from rlhf.usercode.failures import CallFailed, OutOfTime, describe_failure
from rlhf.utils.threads import awaited


@dataclass
class Feedback:
    """What an environment answers to one reply of the policy.

    Args:
        observation: The user's next message as text, or a list of whole messages.
        reward: What this turn earned. A NumPy or torch scalar will do, and None is nothing yet.
        done: Whether the episode is over. The observation is then not read.
        metrics: Numbers to log by name. An episode logs the last value of each.

    Examples:
        >>> Feedback("Higher.", metrics={"guesses": 1}).done
        False
    """

    observation: str | list[dict[str, Any]] = ""
    reward: float | None = 0.0
    done: bool = False
    metrics: dict[str, float] = field(default_factory=dict)


class Markup(str):
    """An opening or an observation that has the chat template's markup already."""


@dataclass(frozen=True)
class ToolOpening:
    """How the episode of an `env.factory` begins.

    Attributes:
        text: What is appended to the prompt's last message.
        tools: The descriptions of the episode's tools.
        instance: The user's object, which rewards are given.
    """

    text: str
    tools: list[dict[str, Any]]
    instance: Any


class Environment(Protocol):
    """What answers the policy between its turns.

    One object is made for each episode, and is called outside the main thread. If it has a
    `close()` method, that is called once, however the episode ends. Each method may be `async`.

    Examples:
        >>> class SayYes:
        ...     def reset(self, row, seed):
        ...         return "Say yes."
        ...
        ...     def step(self, reply):
        ...         return Feedback(reward=float("yes" in reply), done=True)
    """

    def reset(self, row: dict[str, Any], seed: int) -> str | None:
        """Begin an episode.

        Args:
            row: A copy of the data's row.
            seed: The same for all episodes of a group.

        Returns:
            A text to take the place of the row's prompt, or None to keep that.
        """

    def step(self, reply: str) -> Feedback:
        """Answer one turn.

        Args:
            reply: What the policy wrote.

        Returns:
            The observation, the turn's reward, and whether the episode is over.
        """


@dataclass
class EnvRunner:
    """Calls an environment's methods, checks what they return, and puts their faults into words.

    Every fault is raised as a `UserError`. The time limit is kept by whoever makes the calls.

    Args:
        name: What messages call the environment.
        make: Makes the environment of one episode.
        seconds: The time limit of one call.
        reads_markup: Whether replies keep their special tokens, which a tool call may be made of.
        hears_cut_off: Whether it is also given a reply that was cut at the episode's limit.
        begin_rollout: Is called before each rollout, when all earlier episodes have been scored.

    Examples:
        >>> from rlhf.envs.tasks.guess_number import GuessNumber
        >>> runner = EnvRunner("the game", GuessNumber, seconds=60)
        >>> environment, opening = runner.reset({}, seed=0)
        >>> runner.step(environment, "0", "0", turn=1).reward
        0.0
    """

    name: str
    make: Callable[[], Any]
    seconds: float
    reads_markup: bool = False
    hears_cut_off: bool = field(default=False, kw_only=True)
    begin_rollout: Callable[[], None] = field(default=lambda: None, kw_only=True)

    def reset(self, row: dict[str, Any], seed: int) -> tuple[Environment, str | ToolOpening | None]:
        """Make an environment and begin its episode. If that fails, it is closed.

        Args:
            row: The data's row, of which the environment gets a copy.
            seed: Any integer. The environment gets its lowest 32 bits.

        Returns:
            The environment, and the text that it opens with, if any.
        """
        environment = self.create()
        try:
            return environment, self.begin(environment, row, seed)
        except UserError:
            self.close(environment)
            raise

    def create(self) -> Environment:
        """Make the environment of one episode, which the caller must `close`."""
        return self._call("reset", self.make)

    def begin(
        self, environment: Environment, row: dict[str, Any], seed: int
    ) -> str | ToolOpening | None:
        """Do as `reset` does, with an environment that `create` made, and return its opening."""
        opening = self._call("reset", environment.reset, deepcopy(row), seed % 2**32)
        if not isinstance(opening, str | ToolOpening | None):
            raise UserError(
                f"{self.name}: reset must return text or None, not a {type(opening).__name__}."
            )
        return opening

    def step(self, environment: Environment, reply: str, marked_reply: str, turn: int) -> Feedback:
        """Give the environment one reply.

        Args:
            environment: What `reset` returned.
            reply: The policy's text.
            marked_reply: The same text with its special tokens.
            turn: The turn's number, for messages.

        Returns:
            Its feedback, with plain floats, and with a list of messages as the observation.
        """
        text = marked_reply if self.reads_markup else reply
        feedback = self._call(f"turn {turn}", environment.step, text)
        if not isinstance(feedback, Feedback):
            raise UserError(
                f"{self.name}: step must return an rlhf.envs.Feedback, "
                f"not a {type(feedback).__name__}."
            )
        where = f"{self.name}: in turn {turn}"
        reward = 0.0 if feedback.reward is None else _as_number(feedback.reward)
        if reward is None or not math.isfinite(reward):
            raise UserError(f"{where}, reward is {feedback.reward!r}. It must be a finite number.")
        done = bool(feedback.done)
        messages: Any = feedback.observation
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if not done:
            if not _are_messages(messages):
                raise UserError(f"{where}, the observation is neither text nor a list of messages.")
            messages = deepcopy(messages)  # the environment may go on to change its own list
        return Feedback(messages, reward, done, _read_metrics(feedback.metrics, where))

    def close(self, environment: Environment) -> None:
        """Call the environment's `close` method, if it has one."""
        close = getattr(environment, "close", None)
        if callable(close):
            self._call("close", close)

    def _call(self, when: str, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return awaited(method(*arguments))
        except OutOfTime:
            raise
        except BaseException as error:
            raise CallFailed(f"{self.name}, in {when}, {describe_failure(error)}.") from error


def _as_number(value: Any) -> float | None:
    """Return a number, or an array or tensor that holds just one, as a float."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else None


def _read_metrics(metrics: Any, where: str) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise UserError(f"{where}, metrics is a {type(metrics).__name__}, not a dictionary.")
    numbers_by_name = {}
    for name, value in (metrics or {}).items():
        if value is None:
            continue
        number = _as_number(value)
        if number is None:
            raise UserError(f"{where}, {name} is {value!r}. It must be a number.")
        numbers_by_name[str(name)] = number
    return numbers_by_name


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("role"), str) and isinstance(value.get("content"), str)
