"""Find recipe and algorithm files, and compose a recipe with those it inherits from."""

import copy
import functools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlhf.config.keys import flatten
from rlhf.errors import UserError, first_line, suggest

_PACKAGE = Path(__file__).parents[1]
# A wheel carries both folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent

_REWARD_SOURCES = ("reward.function", "reward.model", "reward.url")
_OF_A_REWARD = (
    *_REWARD_SOURCES,
    "reward.kwargs.",
    "reward.label",
    "reward.judge",
    "reward.rubric",
    "reward.key_variable",
)
# Choosing another value for one of these drops the options that lower layers gave the old choice.
_OPTIONS_OF = {
    "algorithm.loss.name": ("algorithm.loss.",),
    "algorithm.advantage.name": ("algorithm.advantage.",),
    "data.path": ("data.subset", "data.split", "data.mixture."),
    "env.name": ("env.kwargs.", "env.tools"),
    "run.steps": ("supervised.epochs",),
    **dict.fromkeys(_REWARD_SOURCES, (*_OF_A_REWARD, "reward.terms.")),
}
# An entry in one of these sections replaces the single choice that the section stands in for.
_IN_PLACE_OF = {
    "reward.terms.": _OF_A_REWARD,
    "data.mixture.": ("data.path", "data.subset", "data.split"),
}


def recipe_files() -> dict[str, Path]:
    """By name: ours, then those in the folders that RLHF_RECIPES lists, which hide ours of the same name."""
    listed = filter(None, os.environ.get("RLHF_RECIPES", "").split(os.pathsep))
    return _yaml_files(_ROOT / "recipes", *(Path(folder).expanduser() for folder in listed))


def _yaml_files(*folders: Path) -> dict[str, Path]:
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}


def algorithm_files() -> dict[str, Path]:
    return _yaml_files(_ROOT / "configs" / "algorithm")


def read_algorithm(name: str) -> dict[str, Any]:
    """The flat keys that an algorithm's file sets; `name` is one of ours or a path."""
    return {"algorithm.name": Path(name).stem} | _flat(
        _read(_find(name, algorithm_files(), "algorithm"))
    )


def read_recipe(name: str) -> dict[str, Any]:
    """The flat keys that a recipe and its parents set; `name` is one of ours or a path."""
    path = _find(name, recipe_files(), "recipe")
    # Beside the user's file, ours keep their names, so that `quickstart.yaml` may inherit from `quickstart`.
    return _compose(path, recipe_files() | _yaml_files(path.parent, _ROOT / "recipes"), ())


def algorithm_keys(recipe: dict[str, Any]) -> dict[str, Any]:
    """What the file of the recipe's algorithm sets. A saved config spells its algorithm out, and needs no file."""
    name = recipe.get("algorithm.name", "ppo")
    return (
        {}
        if "algorithm.loss.name" in recipe and name not in algorithm_files()
        else read_algorithm(name)
    )


def without_algorithm(recipe: dict[str, Any], successor: str) -> dict[str, Any]:
    """A recipe tunes its own algorithm, so another one takes the place of all that either of the two sets."""
    taken = algorithm_keys(recipe) | read_algorithm(successor)
    bare = {key: split_preset(key)[1] for key in recipe}
    return {
        key: recipe[key]
        for key, name in bare.items()
        if name not in taken and not name.startswith("algorithm.")
    }


def without_replaced(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    """`lower` without the options of each choice that `upper` makes anew."""
    replaced = [
        keys
        for choice, keys in _OPTIONS_OF.items()
        if upper.get(choice) not in (None, lower.get(choice))
    ]
    replaced += [
        keys
        for section, keys in _IN_PLACE_OF.items()
        if any(key.startswith(section) for key in upper)
    ]
    return {
        key: value
        for key, value in lower.items()
        if not any(map(split_preset(key)[1].startswith, replaced))
    }


def split_preset(key: str) -> tuple[str | None, str]:
    """The hardware whose preset holds `key`, if any, and the key within it."""
    found = re.fullmatch(r"presets\.(cpu|gpu)\.(.+)", key)
    return (found[1], found[2]) if found else (None, key)


def _compose(path: Path, known: dict[str, Path], children: tuple[Path, ...]) -> dict[str, Any]:
    """Hydra is handed this recipe and its parents alone, so that a malformed neighbour breaks nothing."""
    if path in children:
        raise UserError(f"The recipe {path} inherits from itself.")
    own = _flat(_read(path))
    if "algorithm" in own:
        own["algorithm.name"] = str(own.pop("algorithm"))
    parents = own.pop("defaults", [])
    order = [str(parent) for parent in (parents if isinstance(parents, list) else [parents])]
    layers: list[dict[str, Any]] = []
    for name in order if "_self_" in order else [*order, "_self_"]:
        layer = (
            own
            if name == "_self_"
            else _compose(_find(name, known, "recipe"), known, (*children, path))
        )
        if (chosen := layer.get("algorithm.name")) is not None:
            layers = [
                e if e.get("algorithm.name", chosen) == chosen else without_algorithm(e, chosen)
                for e in layers
            ]
        layers = [without_replaced(earlier, layer) for earlier in layers]
        # A key that a recipe sets for all hardware beats its parents' presets too.
        layers = [
            {key: value for key, value in e.items() if split_preset(key)[1] not in layer}
            for e in layers
        ]
        layers.append(layer)
    try:
        return copy.deepcopy(_merged(json.dumps(layers, default=str)))
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(f"The recipe {path} does not compose: {first_line(error)}") from error


@functools.cache
def _merged(layers_as_json: str) -> dict[str, Any]:
    """Remembered, since Hydra is slow to start and a sweep composes the same recipe for each job."""
    layers = json.loads(layers_as_json)
    for index, layer in enumerate(layers):
        node = OmegaConf.create()
        for key, value in layer.items():
            OmegaConf.update(node, key, value)
        ConfigStore.instance().store(
            group="recipe", name=f"layer{index}", node=node, package="_global_"
        )
    with _own_hydra():
        return _flat(
            compose(overrides=[f"+recipe=[{','.join(f'layer{i}' for i in range(len(layers)))}]"])
        )


@contextmanager
def _own_hydra() -> Iterator[None]:
    """The caller may be a Hydra application itself."""
    callers, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        with initialize(version_base=None):
            yield
    finally:
        GlobalHydra.instance().hydra = callers


def _find(name: str, known: dict[str, Path], kind: str) -> Path:
    if name.endswith((".yaml", ".yml")):
        if not Path(name).expanduser().is_file():
            raise UserError(f"There is no {kind} file {name}.")
        return Path(name).expanduser()
    if name not in known:
        raise UserError(
            f"Unknown {kind} {name}.{suggest(name, known)} Choose from: {', '.join(known)}."
        )
    return known[name]


def _read(path: Path) -> DictConfig:
    try:
        node = OmegaConf.load(path)
    except (yaml.YAMLError, OmegaConfBaseException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(node, DictConfig):
        raise UserError(f"{path} must hold keys and values, not a list.")
    return node


def _flat(node: DictConfig) -> dict[str, Any]:
    return flatten(cast(dict[str, Any], OmegaConf.to_container(node)))
