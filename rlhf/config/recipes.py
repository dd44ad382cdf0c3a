"""Offer recipe and algorithm files to Hydra as the config groups `recipe` and `algorithm`."""

import copy
import functools
import io
import json
import os
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_repository import ConfigRepository
from hydra.core.default_element import ConfigDefault, GroupDefault, InputDefault
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlhf.config.keys import OPTIONS, takes_text, takes_text_list
from rlhf.config.layers import without_preset
from rlhf.errors import UserError

_PACKAGE = Path(__file__).parents[1]
# A wheel carries both folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent
CONFIGS_FOLDER = _ROOT / "configs"
_RECIPES_FOLDER = _ROOT / "recipes"

GROUPS = ("recipe", "algorithm")


def recipe_files() -> dict[str, Path]:
    """Return our recipes and those in the folders of RLHF_RECIPES, which hide ours, by name."""
    listed = os.environ.get("RLHF_RECIPES", "").split(os.pathsep)
    folders = [Path(folder).expanduser() for folder in listed if folder]
    return _yaml_files(_RECIPES_FOLDER, *folders)


def algorithm_files() -> dict[str, Path]:
    """Return our algorithms' files by name."""
    return _yaml_files(CONFIGS_FOLDER / "algorithm")


def _yaml_files(*folders: Path) -> dict[str, Path]:
    files = {}
    for folder in folders:
        # Of two files with one stem, that which ends in .yaml comes last, and wins.
        for path in sorted(folder.glob("*"), key=lambda path: (path.suffix == ".yaml", path)):
            if is_yaml_path(path.name):
                files[path.stem] = path
    return files


def is_yaml_path(name: str) -> bool:
    """Whether a recipe or an algorithm is named by its file."""
    return name.lower().endswith((".yaml", ".yml"))


class RecipeRepository(ConfigRepository):
    """Hydra's search path, with what recipes and algorithms may do beyond an ordinary group.

    They may be named by a path, need no `# @package _global_` line, and may write
    `algorithm: NAME` for `override /algorithm: NAME`. A file is read only when Hydra asks for it,
    so a malformed neighbour breaks nothing.
    """

    # The folder of the recipe that was asked for. Hydra copies the repository for each config.
    _recipe_folder: Path | None = None

    def group_exists(self, config_path: str) -> bool:
        return config_path == "recipe" or super().group_exists(config_path)

    def config_exists(self, config_path: str) -> bool:
        return self._find_file(config_path) is not None or super().config_exists(config_path)

    def get_group_options(
        self, group_name: str, results_filter: ObjectType | None = ObjectType.CONFIG
    ) -> list[str]:
        options = super().get_group_options(group_name, results_filter)
        if group_name == "recipe" and results_filter != ObjectType.GROUP:
            return sorted({*options, *recipe_files()})
        return options

    def load_config(self, config_path: str) -> ConfigResult | None:
        group = config_path.partition("/")[0]
        path = self._find_file(config_path)
        loaded = self._load_file(group, path) if path else super().load_config(config_path)
        if loaded is None or group == "hydra":
            return loaded
        if not isinstance(loaded.config, DictConfig):
            raise UserError(f"{path or config_path} must hold keys and values, not a list.")
        if loaded.header["package"] is None and _sets_top_level_keys(group, loaded.config):
            loaded.header["package"] = "_global_"
        if group == "recipe":
            self._declare_algorithm(loaded.config, loaded.defaults_list)
        return loaded

    def _find_file(self, config_path: str) -> Path | None:
        group, _, name = config_path.partition("/")
        if group in GROUPS and is_yaml_path(name) and Path(name).expanduser().is_file():
            return Path(name).expanduser()
        if group == "recipe" and name in recipe_files():
            return recipe_files()[name]
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if source is not None and source.scheme() == "file" and group != "hydra":
            return Path(source.path, config_path.removesuffix(".yaml") + ".yaml")
        return None

    def _load_file(self, group: str, path: Path) -> ConfigResult:
        text, content = _read_yaml(path)
        entries = content.pop("defaults", None) or []
        if not isinstance(entries, list):
            entries = [entries]
        if entries and "_self_" not in entries:
            entries.append("_self_")  # Hydra's default too, but it may warn that this is missing.
        if group == "recipe" and self._recipe_folder is None:
            self._recipe_folder = path.parent
        defaults: list[InputDefault] = []
        for entry in entries:
            if group in GROUPS and not isinstance(entry, dict):
                defaults.append(self._parent(group, str(entry), path))
            else:
                defaults += self._create_defaults_list(str(path), OmegaConf.create([entry]))
        return ConfigResult(
            provider="rlhf",
            path=str(path),
            config=OmegaConf.create(content),
            header=ConfigSource._get_header_dict(text),
            defaults_list=defaults,
        )

    def _parent(self, group: str, name: str, child: Path) -> InputDefault:
        """Return the defaults entry for a file that `child` inherits from."""
        if is_yaml_path(name):
            return ConfigDefault(path=f"/{group}/{name}")
        if name == "_self_" or "/" in name or "@" in name:
            return self._create_defaults_list(str(child), OmegaConf.create([name]))[0]
        files = _yaml_files(child.parent)
        if group == "recipe":
            # Ours keep their names, so that a user's quickstart.yaml may inherit from `quickstart`.
            files |= recipe_files()
            files |= _yaml_files(self._recipe_folder or child.parent, _RECIPES_FOLDER)
        else:
            files |= algorithm_files()
        if name in files and files[name] != self._find_file(f"{group}/{name}"):
            name = str(files[name])
        return ConfigDefault(path=f"/{group}/{name}")

    def _declare_algorithm(self, recipe: DictConfig, defaults: list[InputDefault] | None) -> None:
        """Tell Hydra of an algorithm that the recipe names among its keys."""
        content: Any = OmegaConf.to_container(recipe)
        name = content.get("algorithm")
        if isinstance(name, dict):
            name = name.get("name")
        elif name is not None:
            recipe.algorithm = {"name": str(name)}
        if name is not None and defaults is not None and self.config_exists(f"algorithm/{name}"):
            defaults.append(GroupDefault(group="/algorithm", value=str(name), override=True))


def _sets_top_level_keys(group: str, content: DictConfig) -> bool:
    """Whether a file without a `# @package` line is laid out like the whole config."""
    if group == "algorithm":
        return not all(f"algorithm.{name!s}" in OPTIONS for name in content)
    return group == "recipe"


def _read_yaml(path: Path) -> tuple[str, dict[str, Any]]:
    """Return a file's text and its keys."""
    try:
        text = path.read_text(json.detect_encoding(path.read_bytes()))  # YAML allows any Unicode
        content = copy.deepcopy(_parse_yaml(text))
    except yaml.MarkedYAMLError as error:
        # YAML's own message quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path} is not valid YAML: {error.problem}, in line {line}.") from None
    except UnicodeError:
        raise UserError(f"{path} is not in Unicode. Save it as UTF-8.") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold keys and values, not a list.")
    return text, content


@functools.lru_cache(maxsize=64)
def _parse_yaml(text: str) -> Any:
    content = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
    as_typed = yaml.load(text, yaml.BaseLoader)  # This loader reads every scalar as a string.
    return _with_text_as_typed(content, as_typed, "")


def _with_text_as_typed(value: Any, as_typed: Any, key: str) -> Any:
    """Undo YAML's guesses, such as False for `No` and 8 for `010`, where an option takes text."""
    if isinstance(value, dict) and isinstance(as_typed, dict):
        prefix = key + "." if key else ""
        return {
            name: _with_text_as_typed(inner, as_typed.get(name, inner), f"{prefix}{name}")
            for name, inner in value.items()
        }
    option = without_preset(key)
    if value is not None and (takes_text(option) or takes_text_list(option)):
        return as_typed
    return value
