"""The shopping task as a Gymnasium environment."""

import random
from typing import Any, SupportsFloat

import gymnasium

from rlhf.envs.tasks.shopping import stall


class Shopping(gymnasium.Env[dict[str, Any], Any]):
    """Buy two or three things. Only the last reward says whether all were right and unspoilt."""

    action_space = gymnasium.spaces.Discrete(5)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        self._rng = random.Random(seed)
        self._left = self._rng.randint(2, 3)
        self._all_right = True
        self._stall = stall(self._rng, self._left)
        return self._stall.observation, {}

    def step(self, action: int) -> tuple[dict[str, Any], SupportsFloat, bool, bool, dict[str, Any]]:
        self._all_right &= action == self._stall.right
        self._left -= 1
        self._stall = stall(self._rng, self._left)
        terminated = self._left == 0
        success = terminated and self._all_right
        reward = 1.0 if success else 0.0
        return self._stall.observation, reward, terminated, False, {"is_success": success}
