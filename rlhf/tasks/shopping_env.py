"""Buy two or three things from a list. Only at the end does the reward say whether all were right and unspoilt."""

import random
from typing import Any, SupportsFloat

import gymnasium

from rlhf.tasks.shopping import stall


class Shopping(gymnasium.Env[dict[str, Any], Any]):
    action_space = gymnasium.spaces.Discrete(5)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        self._rng = random.Random(seed)
        self._left, self._all_right = self._rng.randint(2, 3), True
        self._stall = stall(self._rng, self._left)
        return self._stall.observation, {}

    def step(self, action: int) -> tuple[dict[str, Any], SupportsFloat, bool, bool, dict[str, Any]]:
        self._all_right &= action == self._stall.right
        self._left -= 1
        self._stall = stall(self._rng, self._left)
        success = self._all_right and not self._left
        return (
            self._stall.observation,
            float(success),
            not self._left,
            False,
            {"is_success": success},
        )
