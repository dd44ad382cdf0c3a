"""The config as flat, dotted keys."""

import copy
import functools
import re
from collections.abc import Mapping
from dataclasses import Field, fields, is_dataclass, replace
from operator import attrgetter
from types import MappingProxyType
from typing import Any

from rlhf.config.migration import answer_foreign_key
from rlhf.config.schema import Config
from rlhf.config.schema.option import EVERY_RUN, Tag
from rlhf.errors import UserError, suggest

_SAMPLING_FILTERS = ("min_p", "min_new_tokens", "repetition_penalty")
# Stored configs hold these, and are read without them. They changed only the speed.
RETIRED = ("model.attention", "rollout.compile")


def _collect_options(
    section: Any, prefix: str, tags: Tag, read_by: tuple[str, ...]
) -> dict[str, Field[Any]]:
    options: dict[str, Field[Any]] = {}
    for entry in fields(section):
        if entry.metadata.get("omegaconf_ignore"):
            continue
        key, own = prefix + entry.name, entry.metadata
        inherited = {"tags": tags | own["tags"], "read_by": own["read_by"] or read_by}
        if is_dataclass(entry.type):
            options |= _collect_options(entry.type, key + ".", **inherited)
        else:
            options[key] = copy.copy(entry)
            options[key].metadata = MappingProxyType({**own, **inherited})
    return options


# The one table of keys. Each option's metadata includes what it has from its sections.
OPTIONS = _collect_options(Config, "", Tag.NONE, EVERY_RUN)
SECTIONS = {key.rpartition(".")[0] for key in OPTIONS} - {""}
# The user names the keys inside these, as in `reward.kwargs.format_credit`.
OPEN_SECTIONS = tuple(key + "." for key, entry in OPTIONS.items() if entry.type == dict[str, Any])


def flatten(
    nested: Mapping[str, Any], prefix: str = "", *, keep_empty: bool = False
) -> dict[str, Any]:
    """Turn nested mappings into dotted keys. An empty mapping vanishes unless `keep_empty`."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        key = f"{prefix}{name}"
        if not isinstance(value, Mapping):
            flat[key] = value
        elif value:
            flat |= flatten(value, key + ".", keep_empty=keep_empty)
        elif keep_empty:
            flat[key] = {}
    return flat


def is_within(key: str, section: str) -> bool:
    """Whether the dotted key is `section` itself or lies inside it."""
    return key == section or key.startswith(section + ".")


@functools.cache
def tagged(tags: Tag) -> tuple[str, ...]:
    """Return the options that have any of the tags."""
    return tuple(key for key, option in OPTIONS.items() if option.metadata["tags"] & tags)


def has_tag(key: str, tags: Tag) -> bool:
    """Whether the key is such an option, or one of the user's keys inside it."""
    return any(is_within(key, option) for option in tagged(tags))


def schema_key(key: str) -> str:
    """Map a named entry's key to the option it mirrors: `reward.terms.a.url` to `reward.url`."""
    key = re.sub(r"^eval\.rewards\.[^.]+\.", "reward.", key)
    return re.sub(r"\.(terms|mixture|eval_sets)\.[^.]+\.", ".", key)


def takes_text(key: str) -> bool:
    """Whether the key's value is one string."""
    option = OPTIONS.get(schema_key(key))
    return option is not None and option.type in (str, str | None)


def takes_text_list(key: str) -> bool:
    """Whether the key's value is a list of strings."""
    option = OPTIONS.get(schema_key(key))
    return option is not None and option.type == list[str]


def with_changes(config: Config, changes: Mapping[str, Any]) -> Config:
    """Return a copy of the config in which each dotted key has its new value."""
    unresolved = dict(config.unresolved)
    for key, value in changes.items():
        if key in unresolved and attrgetter(key)(config) != value:
            unresolved.pop(key, None)
        config = _replaced(config, key.split("."), value)
    return replace(config, unresolved=unresolved)


def _replaced(section: Any, path: list[str], value: Any) -> Any:
    if isinstance(section, dict):  # an open section
        inner = _replaced(section[path[0]], path[1:], value) if path[1:] else value
        return section | {path[0]: inner}
    name, *rest = path
    if rest:
        value = _replaced(getattr(section, name), rest, value)
    return replace(section, **{name: value})


def check_key(key: str, origin: str) -> None:
    """Refuse a key that is no option. `origin` says where it was written."""
    if key in OPTIONS or key.startswith(OPEN_SECTIONS):
        return
    if key in RETIRED:
        raise UserError(f"{key} ({origin}) is gone: the default path does its job. Leave it out.")
    section, _, name = key.rpartition(".")
    if name in _SAMPLING_FILTERS:
        raise UserError(
            f"{key} is not supported: it would make the sampled distribution differ from the one "
            "that is trained. Use rollout.top_p, rollout.top_k or reward.min_length."
        )
    if answer := answer_foreign_key(key):
        raise UserError(f"Unknown key {key} ({origin}). {answer}")
    if key in SECTIONS:
        inside = [option for option in OPTIONS if is_within(option, key)]
        raise UserError(f"{key} ({origin}) is a section. Set one of its keys: {', '.join(inside)}.")
    message = f"Unknown key {key} ({origin}).{suggest(key, [*OPTIONS, *SECTIONS, 'recipe'])}"
    if section in SECTIONS:
        siblings = [option for option in OPTIONS if is_within(option, section)]
        names = [option.removeprefix(section + ".") for option in siblings]
        message += f" The keys of {section} are: {', '.join(names)}."
    raise UserError(message)
