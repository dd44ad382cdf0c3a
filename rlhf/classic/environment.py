"""A Gymnasium environment that is checked, and whose episodes can be replayed from their seeds."""

import logging
import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from rlhf.classic.gaussian import Bounds
from rlhf.classic.situation import Situation
from rlhf.config.schema import EnvConfig
from rlhf.data.episode import Ending, Episode, Transcript
from rlhf.errors import RunError, UserError, first_line
from rlhf.usercode.failures import CallFailed, call_inline, describe_failure
from rlhf.usercode.runner import Runner
from rlhf.utils.plugins import NO_OBJECTS, Objects, load_named
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DEFAULT_STEP_LIMIT = 1000
_MOST_FAILURES_IN_A_ROW = 10


class DiscreteActions:
    """An action is the index of a choice, counted from 0."""

    bounds = None

    def __init__(self, space: spaces.Discrete[Any]) -> None:
        self._first = int(space.start)
        self.count = int(space.n)

    def situation(self, features: Any, mask: Any) -> Situation:
        """Return the situation of a numeric observation."""
        return Situation.of(features, "", self.count, mask)

    def is_valid(self, action: Any, situation: Situation) -> bool:
        """Whether a saved action can be taken in this situation."""
        is_index = isinstance(action, int) and action < len(situation.valid)
        return is_index and situation.valid[action]

    def for_environment(self, action: int) -> int:
        """Return what the environment's `step` takes."""
        return action + self._first

    def describe(self, action: int, situation: Situation) -> str:
        """Return the action as the logs show it."""
        return situation.choices[action] if situation.choices else str(action)


class ContinuousActions:
    """An action is a flat list of numbers, which may lie outside the bounds."""

    def __init__(self, space: spaces.Box) -> None:
        self._space = space
        self.bounds = Bounds(torch.tensor(space.low).float(), torch.tensor(space.high).float())

    def situation(self, features: Any, mask: Any) -> Situation:
        if mask is not None:
            raise ValueError("an action mask cannot apply to continuous actions")
        return Situation.continuous(features)

    def is_valid(self, action: Any, situation: Situation) -> bool:
        return isinstance(action, list) and len(action) == self._space.low.size

    def for_environment(self, action: list[float]) -> np.ndarray:
        space = self._space
        return np.array(action, space.dtype).reshape(space.shape).clip(space.low, space.high)

    def describe(self, action: list[float], situation: Situation) -> str:
        return ",".join(f"{number:.3g}" for number in self.for_environment(action).flat)


def actions_of(space: Any) -> DiscreteActions | ContinuousActions | None:
    """Return the actions of a Gymnasium space, or None if no policy can act in it."""
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(space)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return ContinuousActions(space)
    return None


def environment_maker(
    options: EnvConfig, built_in: dict[str, Any], objects: Objects = NO_OBJECTS
) -> Callable[[], gymnasium.Env[Any, Any]]:
    """Return a function that makes the environment, from a class or from a Gymnasium id."""
    name = str(options.name)
    if ":" in name and name.rpartition(":")[2].isidentifier():
        construct = load_named(name, "env.name", built_in, objects)
    else:
        construct = partial(gymnasium.make, name, options.max_turns, disable_env_checker=True)

    def make() -> gymnasium.Env[Any, Any]:
        try:
            job = partial(construct, **deepcopy(options.kwargs))
            return call_inline(f"Making env.name={name}", job)
        except RunError:
            raise
        except gymnasium.error.Error as error:
            raise UserError(f"Cannot make env.name={name}: {first_line(error)}") from error
        except Exception as error:
            raise UserError(f"Making env.name={name} {describe_failure(error)}.") from error

    return make


class Checked(gymnasium.Env[Situation, Any]):
    """Wraps a user's environment so that it observes `Situation`s and follows `env.on_failure`.

    Its n-th episode always has the same seed. So a checkpoint holds no environment, but only the
    `bookmark()` from which one can be played back.

    Args:
        inner: The user's environment.
        options: The config's `env` section.
        seed: Names the seeds of all its episodes.
        saved: A bookmark, to which the first `reset` returns.
    """

    observation_space: spaces.Space[Situation] = spaces.Space()  # passed on as they are

    def __init__(
        self, inner: gymnasium.Env[Any, Any], options: EnvConfig, seed: int, saved: Any = None
    ) -> None:
        self._name = f"env.name={options.name}"
        if not isinstance(inner, gymnasium.Env):
            raise UserError(
                f"{self._name} must be a single gymnasium.Env. "
                "env.count says how many run side by side."
            )
        self._inner = inner
        self._step_runner = Runner("env", options.timeout_seconds)
        # A reset may have to start a whole simulator, so it has no time limit.
        self._untimed_runner = Runner("env", math.inf)
        action_space = getattr(inner, "action_space", None)
        action_kind = actions_of(action_space)
        if action_kind is None:
            self.close()
            raise UserError(
                f"{self._name} has the action space {action_space}, at step 0. "
                "A choice policy needs Discrete, or a Box of floats."
            )
        self._seed = seed
        self._saved = saved
        self._skips_failures = options.on_failure == "skip"
        self._failures_in_a_row = 0
        self._action_kind = action_kind
        self.bounds = action_kind.bounds  # None unless the actions are continuous
        registered_limit = getattr(inner.spec, "max_episode_steps", None)
        self.limit = options.max_turns or registered_limit or _DEFAULT_STEP_LIMIT
        self._episode_number = -1
        self.actions: list[Any] = []
        self.ended: Episode | None = None  # the summary of the last episode that has ended

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Situation, dict[str, Any]]:
        """Begin the next episode. Gymnasium's two arguments are ignored."""
        saved = self._saved
        self._saved = None
        self._episode_number = self._episode_number + 1 if saved is None else saved["episode"]
        self.actions = []
        self._action_names: list[str] = []
        self._return = 0.0
        try:
            self._opening = self.situation = self._call(self._untimed_runner, self._reset_inner)
        except CallFailed as failure:
            self._apply_failure_policy(failure)
            return self.reset()
        if saved is not None and not self._replay(saved):
            logger.warning(
                "%s does not repeat itself from its seed, so its open episode starts anew.",
                self._name,
            )
            return self.reset()
        return self.situation, {}

    def step(self, action: Any) -> tuple[Situation, float, bool, bool, dict[str, Any]]:
        """Take an action. A failure that is skipped cuts the episode off where it stood."""
        self.actions.append(action)
        self._action_names.append(self._action_kind.describe(action, self.situation))
        try:
            outcome = self._call(self._step_runner, partial(self._step_inner, action))
        except CallFailed as failure:
            cause = self._apply_failure_policy(failure)
            self.ended = self._episode("length")
            self.ended.score.failures = 1
            self.ended.score.failure_cause = cause
            return self.situation, 0.0, False, True, {}
        self._failures_in_a_row = 0
        self.situation, reward, terminated, truncated, info = outcome
        self._return += reward
        if terminated or truncated:
            self.ended = self._episode("stop" if terminated else "length")
            self.ended.score.reward = self._return
            if "is_success" in info:
                self.ended.score.extras["success"] = float(info["is_success"])
        return self.situation, reward, terminated, truncated, {}

    def summary(self) -> dict[str, Any]:
        """Return the episode that has ended as plain data, which can go to other ranks."""
        assert self.ended is not None
        return asdict(self.ended)

    def bookmark(self) -> dict[str, Any]:
        """Return all that is needed to come back to this point, as plain data."""
        return {
            "episode": self._episode_number,
            "actions": list(self.actions),
            "digest": derive_seed(repr(self.situation)),
        }

    def close(self) -> None:
        """A failure here is only warned of, so that the other environments are closed too."""
        try:
            self._untimed_runner.call(self._inner.close)
        except RunError as error:
            logger.warning("Closing %s %s.", self._name, error)

    def _reset_inner(self) -> Situation:
        returned = self._inner.reset(seed=derive_seed(self._seed, self._episode_number) % 2**31)
        if not (isinstance(returned, tuple) and len(returned) == 2):
            raise _BrokenContract("reset must return (observation, info)")
        return self._read(*returned)

    def _step_inner(self, action: Any) -> tuple[Situation, float, bool, bool, dict[str, Any]]:
        returned = self._inner.step(self._action_kind.for_environment(action))
        if not (isinstance(returned, tuple) and len(returned) == 5):
            raise _BrokenContract(
                "step must return (observation, reward, terminated, truncated, info)"
            )
        observation, reward, terminated, truncated, info = returned
        if not math.isfinite(reward):
            raise _BrokenContract(f"the reward is {reward}")
        truncated = bool(truncated) or len(self.actions) >= self.limit
        situation = self.situation
        if not terminated:  # nothing reads a terminal observation
            situation = self._read(observation, info, is_last=truncated)
        return situation, float(reward), bool(terminated), truncated, info

    def _call(self, runner: Runner, job: Callable[[], T]) -> T:
        try:
            return runner.call(job)
        except _BrokenContract as error:
            raise UserError(f"{self._position()}: {error}.") from None

    def _apply_failure_policy(self, failure: CallFailed) -> str:
        """Stop the run, or return the cause of a failure that is to be skipped."""
        cause = f"{self._position()}: it {failure}"
        if not self._skips_failures:
            raise UserError(
                f"{cause}.\nMend it and repeat the command, or go on past failures with "
                "env.on_failure=skip."
            ) from failure
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MOST_FAILURES_IN_A_ROW:
            raise UserError(
                f"{cause}.\nIt has failed {self._failures_in_a_row} times with no step between. "
                "Mend it and repeat the command."
            ) from failure
        logger.warning("%s. env.on_failure=skip begins a new episode.", cause)
        return cause

    def _position(self) -> str:
        return f"{self._name}, episode {self._episode_number}, step {len(self.actions)}"

    def _episode(self, ending: Ending) -> Episode:
        separator = "; " if self._opening.choices else " "
        return Episode(
            tokens=[],
            actions=[],
            logprobs=[0.0] * len(self.actions),
            ending=ending,
            transcript=Transcript(self._opening.text, separator.join(self._action_names)),
        )

    def _replay(self, saved: dict[str, Any]) -> bool:
        """Take the saved actions again, and return whether they lead to the same point."""
        for action in saved["actions"]:
            if not self._action_kind.is_valid(action, self.situation):
                return False
            _, _, terminated, truncated, _ = self.step(action)
            if terminated or truncated:
                return False
        return bool(self.bookmark() == saved)

    def _read(self, observation: Any, info: dict[str, Any], is_last: bool = False) -> Situation:
        """An episode's last observation is only valued, so it needs no valid choice."""
        try:
            if isinstance(observation, dict) and "choices" in observation:
                return self._read_text(observation, info, is_last)
            features = spaces.flatten(self._inner.observation_space, observation)
            mask = None if is_last else info.get("action_mask")
            return self._action_kind.situation(features, mask)
        except ValueError as error:
            raise _BrokenContract(str(error)) from None

    def _read_text(
        self, observation: dict[str, Any], info: dict[str, Any], is_last: bool
    ) -> Situation:
        if not isinstance(self._action_kind, DiscreteActions):
            raise ValueError("an observation with choices needs a Discrete action space")
        state = observation.get("state")
        if not isinstance(state, str):
            raise ValueError("an observation with choices needs text as its state")
        question = observation.get("question", "")
        if is_last:
            return Situation.of(state, question, [""], None)
        mask = observation.get("mask")
        if mask is None:
            mask = info.get("action_mask")
        situation = Situation.of(state, question, observation["choices"], mask)
        if len(situation.choices) > self._action_kind.count:
            raise ValueError(
                f"it offers {len(situation.choices)} choices, and its action space has "
                f"{self._action_kind.count}"
            )
        return situation


class _BrokenContract(UserError):
    """The environment returned something malformed, which no failure policy passes over."""
