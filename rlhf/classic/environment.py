"""A Gymnasium environment, checked, with seeded episodes that can be replayed in place of being saved."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
from gymnasium import spaces

from rlhf.classic.situation import Situation
from rlhf.config.schema import EnvConfig
from rlhf.data.episode import Episode
from rlhf.errors import UserError, describe, first_line
from rlhf.utils.plugins import load_named
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

_DEFAULT_LIMIT = 1000
_SITUATIONS: spaces.Space[Situation] = (
    spaces.Space()
)  # a vector environment passes these on as they are


def environment_maker(
    options: EnvConfig, built_in: dict[str, Any]
) -> Callable[[], gymnasium.Env[Any, Any]]:
    name = str(options.name)
    is_class = ":" in name and name.rpartition(":")[2].isidentifier()
    kind = load_named(name, "env.name", built_in) if is_class else None

    def make() -> gymnasium.Env[Any, Any]:
        try:
            if kind is None:
                return gymnasium.make(
                    name, options.max_turns, disable_env_checker=True, **options.kwargs
                )
            return kind(**options.kwargs)
        except gymnasium.error.Error as error:
            raise UserError(f"Cannot make env.name={name}: {first_line(error)}") from error
        except Exception as error:
            raise UserError(f"Making env.name={name} {describe(error)}.") from error

    return make


class Checked(gymnasium.Env[Situation, Any]):
    """Observes `Situation`s. Its n-th episode always has the same seed."""

    observation_space = _SITUATIONS

    def __init__(
        self, inner: gymnasium.Env[Any, Any], options: EnvConfig, seed: int, saved: Any = None
    ) -> None:
        """`saved` is what `bookmark` gave: the first reset then returns to that point."""
        self._inner, self._name, self._seed, self._saved = (
            inner,
            f"env.name={options.name}",
            seed,
            saved,
        )
        if not isinstance(inner, gymnasium.Env):
            raise UserError(
                f"{self._name} must be a single gymnasium.Env. env.count says how many run side by side."
            )
        actions = getattr(inner, "action_space", None)
        if not isinstance(actions, spaces.Discrete):
            raise UserError(
                f"{self._name} has the action space {actions}, at step 0. A choice policy needs Discrete."
            )
        self.action_space, self._first_action = spaces.Discrete(actions.n), int(actions.start)
        self._count = int(actions.n)
        self.limit = (
            options.max_turns or getattr(inner.spec, "max_episode_steps", None) or _DEFAULT_LIMIT
        )
        self._number, self.actions = -1, list[int]()
        self.ended: Episode | None = None  # the summary of the last episode that has

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Situation, dict[str, Any]]:
        saved, self._saved = self._saved, None
        self._number = self._number + 1 if saved is None else saved["episode"]
        self.actions, self._picks, self._return = [], list[str](), 0.0
        with self._blamed():
            returned = self._inner.reset(seed=derive_seed(self._seed, self._number) % 2**31)
            if not (isinstance(returned, tuple) and len(returned) == 2):
                raise _Fault("reset must return (observation, info)")
            self._opening = self.situation = self._read(*returned)
        if saved is not None and not self._replays(saved):
            logger.warning(
                "%s does not repeat itself from its seed, so its open episode starts anew.",
                self._name,
            )
            return self.reset()
        return self.situation, {}

    def step(self, action: int) -> tuple[Situation, float, bool, bool, dict[str, Any]]:
        action = int(action)
        self.actions.append(action)
        self._picks.append(
            self.situation.choices[action] if self.situation.choices else str(action)
        )
        with self._blamed():
            returned = self._inner.step(action + self._first_action)
            if not (isinstance(returned, tuple) and len(returned) == 5):
                raise _Fault("step must return (observation, reward, terminated, truncated, info)")
            observation, reward, terminated, truncated, info = returned
            if not math.isfinite(reward):
                raise _Fault(f"the reward is {reward}")
            truncated = truncated or len(self.actions) >= self.limit
            if not terminated:  # nothing reads a terminal observation
                self.situation = self._read(observation, info, is_last=truncated)
        self._return += float(reward)
        if terminated or truncated:
            self.ended = Episode(
                [], [], [0.0] * len(self.actions), "stop" if terminated else "length"
            )
            self.ended.reward, self.ended.prompt = self._return, self._opening.text
            self.ended.response = ("; " if self._opening.choices else " ").join(self._picks)
            self.ended.extras = (
                {"success": float(info["is_success"])} if "is_success" in info else {}
            )
        return self.situation, float(reward), bool(terminated), bool(truncated), {}

    def bookmark(self) -> dict[str, Any]:
        return {
            "episode": self._number,
            "actions": list(self.actions),
            "digest": derive_seed(repr(self.situation)),
        }

    def close(self) -> None:
        self._inner.close()

    def _replays(self, saved: dict[str, Any]) -> bool:
        for action in saved["actions"]:
            if not any(self.situation.valid[action : action + 1]) or any(self.step(action)[2:4]):
                return False
        return bool(self.bookmark() == saved)

    def _read(self, observation: Any, info: dict[str, Any], is_last: bool = False) -> Situation:
        """Only the value of an episode's last observation is wanted, so it needs no valid choice."""
        try:
            if isinstance(observation, dict) and "choices" in observation:
                if not isinstance(state := observation.get("state"), str):
                    raise ValueError("an observation with choices needs text as its state")
                choices, mask = (
                    ([""], None) if is_last else (observation["choices"], observation.get("mask"))
                )
                mask = info.get("action_mask") if mask is None and not is_last else mask
                found = Situation.of(state, observation.get("question", ""), choices, mask)
                if len(found.choices) > self._count:
                    raise ValueError(
                        f"it offers {len(found.choices)} choices, and its action space has {self._count}"
                    )
                return found
            features = spaces.flatten(self._inner.observation_space, observation)
            return Situation.of(
                features, "", self._count, None if is_last else info.get("action_mask")
            )
        except ValueError as error:
            raise _Fault(str(error)) from None

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, _Fault) else f"it {describe(error)}"
            raise UserError(
                f"{self._name}, episode {self._number}, step {len(self.actions)}: {cause}."
            ) from error


class _Fault(Exception):
    pass
