"""The config as flat, dotted keys."""

from collections.abc import Mapping
from dataclasses import Field, fields, is_dataclass, replace
from typing import Any

from rlhf.config.schema import Config
from rlhf.errors import UserError, suggest

_FILTERS = ("top_k", "top_p", "min_p", "min_new_tokens", "repetition_penalty")


def _options(section: Any, prefix: str = "") -> dict[str, Field[Any]]:
    found: dict[str, Field[Any]] = {}
    for entry in fields(section):
        if entry.metadata.get("omegaconf_ignore"):
            continue
        key = prefix + entry.name
        found |= _options(entry.type, key + ".") if is_dataclass(entry.type) else {key: entry}
    return found


OPTIONS = _options(Config)
OPEN_SECTIONS = tuple(key + "." for key, entry in OPTIONS.items() if entry.type == dict[str, Any])


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        flat |= (
            flatten(value, f"{prefix}{name}.")
            if isinstance(value, Mapping)
            else {f"{prefix}{name}": value}
        )
    return flat


def with_changes(config: Config, changes: Mapping[str, Any]) -> Config:
    """Return a copy of the config in which each dotted key has its new value."""
    for key, value in changes.items():
        config = _replaced(config, key.split("."), value)
    return config


def _replaced(section: Any, path: list[str], value: Any) -> Any:
    name, *rest = path
    if rest:
        value = _replaced(getattr(section, name), rest, value)
    return replace(section, **{name: value})


def check_key(key: str, origin: str) -> None:
    if key in OPTIONS or key.startswith(OPEN_SECTIONS):
        return
    section, _, name = key.rpartition(".")
    if name in _FILTERS:
        raise UserError(
            f"{key} is not supported: it would make the sampled distribution differ from the one that is trained. "
            "Use rollout.temperature, or reward.min_length."
        )
    if inside := [known for known in OPTIONS if known.startswith(key + ".")]:
        raise UserError(f"{key} ({origin}) is a section. Set one of its keys: {', '.join(inside)}.")
    siblings = [known for known in OPTIONS if section and known.startswith(section + ".")]
    listing = (
        f" The keys of {section} are: {', '.join(k.removeprefix(section + '.') for k in siblings)}."
    )
    raise UserError(
        f"Unknown key {key} ({origin}).{suggest(key, OPTIONS)}{listing if siblings else ''}"
    )
