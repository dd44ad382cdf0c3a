"""Find a secret number from hints. Ignoring them wins at most `guesses` games in as many as there are secrets."""

import re
from dataclasses import dataclass
from typing import Any

from rlhf.envs.protocol import Feedback


@dataclass
class GuessNumber:
    guesses: int = 3

    def reset(self, row: dict[str, Any], seed: int) -> None:
        self._secret, self._left = int(row["secret"]), self.guesses

    def step(self, reply: str) -> Feedback:
        self._left -= 1
        found = re.search(r"\d{1,9}", reply)
        guess = int(found[0]) if found else None
        if guess == self._secret:
            return Feedback(reward=1.0, done=True, metrics={"win_rate": 1.0})
        hint = "Wrong" if guess is None else "Higher" if guess < self._secret else "Lower"
        return Feedback(f" {hint}", done=not self._left, metrics={"win_rate": 0.0})
