"""The public home of the environment behind `builtin:guess_number`."""

from rlhf.tasks.guess_number import GuessNumber

__all__ = ["GuessNumber"]
