"""Reinforcement learning for language models.

Start with `rlhf train --help`, or with `rlhf.fit`.
"""

from rlhf.api import Result, fit, load_choice_policy
from rlhf.errors import RunError, StopTraining, UserError

__all__ = ["Result", "RunError", "StopTraining", "UserError", "fit", "load_choice_policy"]
