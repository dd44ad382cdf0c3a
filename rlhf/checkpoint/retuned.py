"""Let a run go on with the values that it began with, after our defaults or recipes change."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf.checkpoint.formats import read_checkpoint
from rlhf.checkpoint.resume import likeliest_checkpoint
from rlhf.config.keys import flatten, is_within
from rlhf.config.schema import Config
from rlhf.config.secrets import stored_form
from rlhf.errors import UserError

logger = logging.getLogger(__name__)

# A checkpoint records this number as it was when its run began. Raise it in a release that changes
# a default, an algorithm's file or a recipe, and see that `_RETUNED` covers the keys.
TUNING = 2
_RETUNED = (
    "algorithm.",
    "checkpoint.best",
    "critic.",
    "data.eval_split",
    "data.max_prompt_tokens",
    "data.system_prompt",
    "data.template",
    "eval.",
    "kl.",
    "model.lora.",
    "model.name",
    "optim.",
    "reward.kwargs.",
    "reward.overlong_buffer",
    "reward.unfinished_score",
    "rollout.",
    "run.steps",
    "update.",
)
# If one of these differs, the command is for another run, and resuming says so.
_IDENTITY = (
    "stage",
    "algorithm.name",
    "algorithm.advantage.name",
    "algorithm.loss.name",
    "data.path",
)


def earlier_values(config: Config) -> dict[str, Any]:
    """Return the stored values of an earlier release's run, for keys that the user has not set."""
    state = {}
    with suppress(UserError):  # Resuming says what is wrong with it.
        # A run without a folder gets a new one, which is as empty as this path.
        if path := likeliest_checkpoint(Path(config.run.dir or os.devnull), config):
            state = read_checkpoint(path).state
    if not state or state.get("tuning") == TUNING:
        return {}
    earlier = differences(state["config"], config)
    if earlier:
        logger.info(
            "The run keeps the values that it began with, where today's differ: %s. To change "
            "one, set it.",
            ", ".join(f"{key}={value!r}" for key, value in earlier.items()),
        )
    return earlier


def differences(stored_config: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Return the stored values that our defaults and recipes, and not the user, would change."""
    stored, current = flatten(stored_config), flatten(stored_form(config))
    if any(stored.get(key) != current.get(key) for key in _IDENTITY):
        return {}
    given = [*config.given, "run.steps"] if config.epochs else config.given
    return {
        key: value
        for key, value in stored.items()
        if key.startswith(_RETUNED)
        and current.get(key, value) != value
        and not any(is_within(key, section) for section in given)
        and "${" not in str(value)  # only a user writes that
    }
