"""What decides whether the scores of two evaluations can be compared.

An evaluation logs a yardstick for its reward and for each held-out judge: a digest of the settings
that decide a score, and then one of the code and weights that gave it. An evaluation that logged
none gets the first digest from its run's config.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rlhf.config.keys import Tag, flatten, tagged
from rlhf.config.schema import Config

Settings = Mapping[str, Any]  # a stored config, with dotted keys

# This stands for the reward with all that it logs, or for what a supervised stage measures.
TASK = "reward"

DEFAULTS = flatten(asdict(Config()))
_DECODING_KEYS = ("eval.temperature", "eval.top_p", "eval.top_k", "rollout.stop")
_EPISODE_KEYS = (
    "agent.function",
    "data.answer_column",
    "env.factory",
    "env.kwargs.",
    "env.max_turn",
    "env.name",
    "env.tools",
)
_EXAMPLE_KEYS = (
    "stage",
    "data.path",
    "data.eval_path",
    "data.completion_column",
    "data.chosen_column",
    "data.rejected_column",
)


def judges(config: Settings) -> dict[str, dict[str, Any]]:
    """Return the keys of each entry of `eval.rewards`, by its name."""
    return _entries(config, "eval.rewards.")


def has_reward(config: Settings) -> bool:
    """Whether something scores the responses that an evaluation samples."""
    sources = ("reward.function", "reward.model", "reward.url", "reward.terms.", "eval.rewards.")
    return hides_tasks(config) or any(config[key] for key in config if key.startswith(sources))


def hides_tasks(config: Settings) -> bool:
    """Whether an environment or an agent sets the tasks, so that one prompt may stand for many."""
    return any(config.get(key) for key in ("env.name", "env.factory", "agent.function"))


def trains_on_a_model(config: Settings) -> bool:
    """Whether the policy learns from a reward model or a judge, which it may learn to fool."""
    lone = {name: config.get(f"reward.{name}") for name in ("model", "judge")}
    terms = [lone, *_entries(config, "reward.terms.").values()]
    learns_from_reward = config.get("stage", "rl") == "rl"
    return learns_from_reward and any(
        (term.get("model") or term.get("judge")) and term.get("weight", 1) != 0 for term in terms
    )


def _entries(config: Settings, section: str) -> dict[str, dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = {}
    for key, value in config.items():
        if key.startswith(section):
            name, _, option = key.removeprefix(section).partition(".")
            entries.setdefault(name, {})[option] = value
    return entries


def deciding_settings(config: Settings, name: str, of_examples: bool = False) -> dict[str, Any]:
    """Return the settings on which the scores of `TASK` or of a judge depend."""
    settings = {}
    if of_examples:
        prefixes = _EXAMPLE_KEYS + (("model.name",) if config.get("stage") == "dpo" else ())
    else:
        settings = {key: config.get(key, DEFAULTS[key]) for key in _DECODING_KEYS}
        longest = config.get("rollout.max_new_tokens", DEFAULTS["rollout.max_new_tokens"])
        settings["eval.max_new_tokens"] = config.get("eval.max_new_tokens") or longest
        prefixes = (*_EPISODE_KEYS, f"eval.rewards.{name}.")
        if name == TASK:
            prefixes += (*tagged(Tag.REWARD), "reward.failure_score")
            prefixes += () if has_reward(config) else ("teacher.name",)
        elif config.get(f"eval.rewards.{name}.pairwise"):  # It judges against the run's start.
            prefixes += ("model.name",)
    # Leaving out the defaults keeps a digest the same when a release adds a key.
    return settings | {
        key: value
        for key, value in config.items()
        if key.startswith(prefixes) and value != DEFAULTS.get(key)
    }


def yardsticks(
    config: Settings, code: Mapping[str, str] | None = None, of_examples: bool = False
) -> dict[str, str]:
    """Return the yardstick of `TASK` and of each judge, given the fingerprints of their `code`."""
    found = {}
    for name in [TASK] if of_examples else [TASK, *judges(config)]:
        found[name] = _digest(deciding_settings(config, name, of_examples))
        if code is not None:
            found[name] += _digest(code.get(name))
    return found


def is_same(first: str | None, second: str | None) -> bool:
    """Whether two yardsticks agree in all that is known of both."""
    if first is None or second is None:
        return False
    return first.startswith(second) or second.startswith(first)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:8]
