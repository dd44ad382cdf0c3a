"""A game in which the model finds a secret number from hints."""

import re
from dataclasses import dataclass
from typing import Any

from rlhf.envs.protocol import Feedback


@dataclass
class GuessNumber:
    """Answer each guess with "Higher" or "Lower", and pay 1 for the secret.

    A player who ignores the hints finds at most `guesses` of the secrets.

    Args:
        guesses: The number of replies that a game may take.

    Examples:
        >>> game = GuessNumber()
        >>> game.reset({"secret": "5"}, seed=0)
        >>> game.step("Is it 3?").observation
        ' Higher'
    """

    guesses: int = 3

    def reset(self, row: dict[str, Any], seed: int) -> None:
        """Start a game whose secret is the row's column `secret`."""
        self._secret = int(row["secret"])
        self._guesses_left = self.guesses

    def step(self, reply: str) -> Feedback:
        """Take the first number in a reply as the guess, and return the hint or the reward."""
        self._guesses_left -= 1
        number = re.search(r"\d{1,9}", reply)
        if number is None:
            hint = " Wrong"
        elif int(number[0]) < self._secret:
            hint = " Higher"
        elif int(number[0]) > self._secret:
            hint = " Lower"
        else:
            return Feedback(reward=1.0, done=True, metrics={"win_rate": 1.0})
        return Feedback(hint, done=self._guesses_left == 0, metrics={"win_rate": 0.0})
