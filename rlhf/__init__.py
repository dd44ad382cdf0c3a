"""Reinforcement learning for language models.

Start with `rlhf train --help`, with `rlhf.fit`, or with a loop of your own over the parts.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rlhf.errors import RunError, StopTraining, UserError

if TYPE_CHECKING:
    from rlhf.api import Result, fit, load_choice_policy
    from rlhf.core.experience import make_experience
    from rlhf.core.generator import Generator
    from rlhf.core.kl import KL
    from rlhf.core.policy import Policy
    from rlhf.core.prompts import Prompts
    from rlhf.core.reward import Reward
    from rlhf.core.rollout import collect
    from rlhf.core.trainer import Trainer
    from rlhf.core.updater import Updater
    from rlhf.distributed.world import World

# A name is imported when it is first used: the parts need torch, and only `fit` needs Hydra.
_MODULES = {
    "Result": "api",
    "fit": "api",
    "load_choice_policy": "api",
    "World": "distributed.world",
    "Policy": "core.policy",
    "Prompts": "core.prompts",
    "Generator": "core.generator",
    "Reward": "core.reward",
    "KL": "core.kl",
    "collect": "core.rollout",
    "make_experience": "core.experience",
    "Updater": "core.updater",
    "Trainer": "core.trainer",
}
__all__ = [
    "KL",
    "Generator",
    "Policy",
    "Prompts",
    "Result",
    "Reward",
    "RunError",
    "StopTraining",
    "Trainer",
    "Updater",
    "UserError",
    "World",
    "collect",
    "fit",
    "load_choice_policy",
    "make_experience",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rlhf.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
