"""The rules by which one layer of a config goes over another.

A layer is what one file or the command line sets, as flat dotted keys. A plain merge would leave
the options of a replaced reward, data set or algorithm behind, so these rules drop them.
"""

import re
from collections.abc import Iterable
from typing import Any, Protocol

from rlhf.config.keys import SECTIONS, is_within

Layer = dict[str, Any]


class Algorithms(Protocol):
    """The `algorithm` config group."""

    def names(self) -> list[str]:
        """Return the names that the group offers."""

    def layer(self, name: str) -> Layer:
        """Return what the algorithm with this name or path sets."""


_REWARD_SOURCES = ("reward.function", "reward.model", "reward.url")
_REWARD_KEYS = (
    *_REWARD_SOURCES,
    "reward.kwargs.",
    "reward.label",
    "reward.format",
    "reward.truncate",
    "reward.judge",
    "reward.rubric",
    "reward.key_variable",
)
# Choosing another value for one of these drops the options that lower layers gave the old choice.
_OPTIONS_OF_CHOICE = {
    "algorithm.loss.name": ("algorithm.loss.",),
    "algorithm.advantage.name": ("algorithm.advantage.",),
    "data.path": ("data.subset", "data.split", "data.mixture."),
    "env.name": ("env.kwargs.", "env.tools", "env.factory"),
    "env.factory": ("env.kwargs.", "env.name"),
    "optim.warmup_ratio": ("optim.warmup_steps",),
    "optim.warmup_steps": ("optim.warmup_ratio",),
    "run.steps": ("run.epochs", "supervised.epochs"),
    "run.epochs": ("supervised.epochs",),
    "supervised.epochs": ("run.epochs",),
    **dict.fromkeys(_REWARD_SOURCES, (*_REWARD_KEYS, "reward.terms.")),
}
# An entry in one of these sections replaces the single choice that the section stands in for.
_REPLACED_BY_ENTRIES = {
    "reward.terms.": _REWARD_KEYS,
    "data.mixture.": ("data.path", "data.subset", "data.split"),
}


def merge(*layers: Layer) -> Layer:
    """Lay each layer over those before it."""
    merged: Layer = {}
    for layer in layers:
        merged = _without_replaced(merged, layer) | layer
    return merged


def inherit(layers: Iterable[Layer], algorithms: Algorithms) -> Layer:
    """Merge the entries of one defaults list, whose layers may hold presets and algorithms."""
    kept: list[Layer] = []
    for layer in layers:
        kept = [_below(earlier, layer, algorithms) for earlier in kept]
        kept.append(layer)
    merged: Layer = {}
    for layer in kept:
        merged |= layer
    return _grouped_by_section(merged)


def _below(lower: Layer, upper: Layer, algorithms: Algorithms) -> Layer:
    """Return what remains of a parent recipe under a later one."""
    algorithm = upper.get("algorithm.name")
    if algorithm is not None and lower.get("algorithm.name", algorithm) != algorithm:
        lower = without_algorithm(lower, algorithm, algorithms)
    lower = _without_replaced(lower, upper)
    # A key that a recipe sets for all hardware beats its parents' presets too.
    return {key: value for key, value in lower.items() if without_preset(key) not in upper}


def for_hardware(recipe: Layer, hardware: str) -> Layer:
    """Lay the recipe's preset for this hardware over its other keys."""
    prefix = f"presets.{hardware}."
    common: Layer = {}
    preset: Layer = {}
    for key, value in recipe.items():
        if key.startswith(prefix):
            preset[key.removeprefix(prefix)] = value
        elif without_preset(key) == key:
            common[key] = value
    return merge(common, preset)


def without_preset(key: str) -> str:
    """Return the option that a key sets, whether or not it stands in a hardware preset."""
    return re.sub(r"^presets\.(cpu|gpu)\.", "", key)


def algorithm_of(recipe: Layer, algorithms: Algorithms) -> Layer:
    """Return the layer of the recipe's own algorithm, which goes below the recipe."""
    name = str(recipe.get("algorithm.name", "ppo"))
    # A saved config spells its algorithm out, and needs no file.
    if "algorithm.loss.name" in recipe and name not in algorithms.names():
        return {}
    return algorithms.layer(name)


def without_algorithm(recipe: Layer, successor: str, algorithms: Algorithms) -> Layer:
    """Drop each key that the recipe's algorithm or its successor sets.

    A recipe's values for those keys tune its own algorithm, and would not suit another.
    """
    algorithm_keys = algorithm_of(recipe, algorithms) | algorithms.layer(successor)
    kept: Layer = {}
    for key, value in recipe.items():
        option = without_preset(key)
        if option not in algorithm_keys and not option.startswith("algorithm."):
            kept[key] = value
    return kept


def without_section(layer: Layer, section: str) -> Layer:
    """Drop a key, or every key of a section."""
    return {key: value for key, value in layer.items() if not is_within(key, section)}


def without_empty_sections(layer: Layer) -> Layer:
    """Drop headings with nothing under them, such as `optim:` or `presets: {gpu: {}}`."""
    headings = {*SECTIONS, "presets", "presets.cpu", "presets.gpu"}
    # An algorithm cannot do without these two, so an empty one does not clear them.
    headings |= {"algorithm.loss", "algorithm.advantage"}
    kept: Layer = {}
    for key, value in layer.items():
        is_empty = value is None or value == {}
        if not (is_empty and without_preset(key) in headings):
            kept[key] = value
    return kept


def _without_replaced(lower: Layer, upper: Layer) -> Layer:
    """Drop the options of each choice that `upper` makes anew, and of each section it replaces."""
    prefixes = [key + "." for key in upper]
    for choice, options in _OPTIONS_OF_CHOICE.items():
        if upper.get(choice) not in (None, lower.get(choice)):
            prefixes += options
    for section, options in _REPLACED_BY_ENTRIES.items():
        if any(key.startswith(section) for key in upper):
            prefixes += options
    replaced = tuple(prefixes)
    return {
        key: value
        for key, value in lower.items()
        if not key.startswith(replaced) and not without_preset(key).startswith(replaced)
    }


def _grouped_by_section(layer: Layer) -> Layer:
    """Put each section's keys together, where its first key stood.

    The order of a mixture's sources and of a reward's terms then survives further inheritance.
    """
    first_position: dict[tuple[str, ...], int] = {}

    def positions(key: str) -> list[int]:
        parts = tuple(key.split("."))
        paths = [parts[:length] for length in range(1, len(parts) + 1)]
        return [first_position.setdefault(path, len(first_position)) for path in paths]

    return {key: layer[key] for key in sorted(layer, key=positions)}
