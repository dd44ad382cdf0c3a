"""Have Hydra choose the files of a config and their order, and read them as layers.

Hydra's public API composes a whole config by its own rules, and takes no file by its path. So this
file, and no other, uses `hydra._internal`.
"""

import copy
import functools
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.config_repository import ConfigRepository, IConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import ConfigDefault, DefaultsTreeNode, GroupDefault, InputDefault
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlhf.config import layers
from rlhf.config.keys import OPTIONS, check_key, flatten, takes_text, takes_text_list
from rlhf.config.layers import Layer, without_preset
from rlhf.config.overrides import Override
from rlhf.config.recipes import (
    CONFIGS_FOLDER,
    RECIPES_FOLDER,
    algorithm_files,
    is_ours,
    is_yaml_path,
    recipe_files,
    yaml_files,
)
from rlhf.errors import UserError, suggest

PRIMARY_CONFIG = "rlhf"
GROUPS = ("recipe", "algorithm")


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
        files = yaml_files(child.parent)
        if group == "recipe":
            # Ours keep their names, so that a user's quickstart.yaml may inherit from `quickstart`.
            files |= recipe_files()
            files |= yaml_files(self._recipe_folder or child.parent, RECIPES_FOLDER)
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


class RecipeLoader(ConfigLoaderImpl):
    """Hydra's config loader, over our search path and config groups."""

    def __init__(self, config_dir: str | None = None) -> None:
        search_path = create_config_search_path(str(CONFIGS_FOLDER))
        if config_dir is not None:
            if not Path(config_dir).is_dir():
                raise UserError(f"--config-dir {config_dir} is not a folder.")
            folder = f"file://{Path(config_dir).resolve()}"
            search_path.prepend("command-line", folder, SearchPathQuery(provider="schema"))
        super().__init__(search_path)
        self.repository = RecipeRepository(search_path)

    def open_repository(self, overrides: Sequence[Override]) -> IConfigRepository:
        """Return a fresh view of the config files, which includes any `hydra.searchpath`."""
        searchpath = [str(item) for item in overrides if item.key == "hydra.searchpath"]
        return self._parse_overrides_and_create_caching_repo(PRIMARY_CONFIG, searchpath[-1:])[1]

    def load_hydra_settings(self, overrides: list[str], run_mode: RunMode) -> DictConfig:
        """Return a config that holds only the `hydra` section, as Hydra composes it."""
        composed = ConfigLoaderImpl.load_configuration(self, PRIMARY_CONFIG, overrides, run_mode)
        return OmegaConf.masked_copy(composed, "hydra")

    def note_overrides(self, settings: DictConfig, overrides: list[HydraOverride]) -> None:
        """Write a job's overrides into Hydra's settings, as Hydra itself would."""
        own = [override for override in overrides if not override.is_hydra_override()]
        settings.overrides.task = [override.input_line for override in own]
        naming = settings.job.config.override_dirname
        settings.job.override_dirname = get_overrides_dirname(
            own, naming.exclude_keys, naming.item_sep, naming.kv_sep
        )

    def application(self) -> Hydra:
        """Return what runs a sweep, or prints `--info`, with this loader."""
        return Hydra("rlhf", self)


@contextmanager
def calling_hydra() -> Iterator[None]:
    """Turn Hydra's errors into ours, and leave a calling Hydra application's version as it is."""
    callers_version = version.VersionBase.instance().getbase()
    version.setbase(None)
    setup_globals()
    try:
        yield
    except RecursionError:
        raise UserError("A recipe or algorithm inherits from itself.") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        message = str(error) or str(error.__cause__)
        raise UserError(
            message.partition("Config search path:")[0].strip().expandtabs(2)
        ) from error
    finally:
        version.VersionBase.instance().version_base = callers_version


class ConfigFiles:
    """Reads the files of Hydra's defaults tree as layers.

    Attributes:
        users_keys: What is set by those of the files so far that are not ours.
    """

    def __init__(self, repository: IConfigRepository) -> None:
        self._repository = repository
        self._algorithm_layers: dict[str, Layer] = {}
        self.users_keys: set[str] = set()

    def names(self) -> list[str]:
        """Return the names of the algorithms on the search path."""
        return self._repository.get_group_options("algorithm")

    def layer(self, name: str) -> Layer:
        """Return what the algorithm with this name or path sets."""
        if name not in self._algorithm_layers:
            tree = self._defaults_tree(f"algorithm/{name}", [], with_hydra=False)
            layer = {"algorithm.name": Path(name).stem} | self._merge_tree(tree)
            for key in layer:
                check_key(key, f"in the algorithm {name}")
            self._algorithm_layers[name] = layer
        return self._algorithm_layers[name]

    def recipe_layer(self, selections: list[str]) -> Layer:
        """Return what the recipe, and any further config groups that are selected, set together."""
        root = self._defaults_tree(PRIMARY_CONFIG, selections, with_hydra=True)
        primary = cast(Any, root.children)[-1]
        selected = []
        for child in primary.children:
            default = _default_of(child)
            # The algorithm goes below or above the recipe, which `Composition` decides.
            if not default.is_self() and not _chooses_algorithm(default):
                selected.append(self._merge_tree(child))
        return layers.inherit(selected, self)

    def _defaults_tree(
        self, config_name: str, selections: list[str], with_hydra: bool
    ) -> DefaultsTreeNode:
        overrides = OverridesParser.create().parse_overrides(selections)
        try:
            defaults = create_defaults_list(
                self._repository, config_name, overrides, with_hydra, skip_missing=False
            )
        except MissingConfigException as error:
            group, _, name = (error.missing_cfg_file or "").partition("/")
            if group not in GROUPS:
                raise
            if is_yaml_path(name):
                raise UserError(f"There is no {group} file {name}.") from None
            names = self._repository.get_group_options(group)
            raise UserError(
                f"Unknown {group} {name}.{suggest(name.lower(), names)} "
                f"Choose from: {', '.join(names)}."
            ) from None
        return defaults.defaults_tree

    def _merge_tree(self, tree: DefaultsTreeNode | InputDefault) -> Layer:
        """Return what a file sets together with the files of its defaults list."""
        default = _default_of(tree)
        if default.get_name() is None or default.is_deleted():
            return {}
        loaded = self._repository.load_config(default.get_config_path())
        assert loaded is not None
        content = cast(dict[str, Any], OmegaConf.to_container(loaded.config))
        package = default.get_final_package()
        own_layer = flatten(content, f"{package}." if package else "", keep_empty=True)
        own_layer = layers.without_empty_sections(own_layer)
        if not is_ours(Path(loaded.path)):
            self.users_keys.update(map(layers.without_preset, own_layer))

        entries = []
        if isinstance(tree, DefaultsTreeNode) and tree.children:
            for child in tree.children:
                if _default_of(child).is_self():
                    entries.append(own_layer)
                else:
                    entries.append(self._merge_tree(child))
        else:
            entries.append(own_layer)
        # `override /algorithm: NAME` means the same as `algorithm: NAME` among the keys.
        chosen = [
            item.get_name() for item in loaded.defaults_list or [] if _chooses_algorithm(item)
        ]
        if chosen and chosen[0] != own_layer.get("algorithm.name"):
            entries.append({"algorithm.name": chosen[0]})
        return layers.inherit(entries, self)


def _default_of(tree: DefaultsTreeNode | InputDefault) -> InputDefault:
    return tree.node if isinstance(tree, DefaultsTreeNode) else tree


def _chooses_algorithm(default: InputDefault) -> bool:
    return isinstance(default, GroupDefault) and default.group in ("algorithm", "/algorithm")
