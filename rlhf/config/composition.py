"""Have Hydra choose the files of a config and their order, and lay the command line over them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import DefaultsTreeNode, GroupDefault, InputDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlhf.config import layers
from rlhf.config.keys import OPEN_SECTIONS, OPTIONS, SECTIONS, check_key, flatten, is_within
from rlhf.config.layers import Layer
from rlhf.config.overrides import Override
from rlhf.config.recipes import CONFIGS_FOLDER, GROUPS, RecipeRepository, is_yaml_path
from rlhf.config.resolution import hiding_environment_on_error
from rlhf.errors import UserError, suggest

PRIMARY_CONFIG = "rlhf"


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
    """Reads the files of Hydra's defaults tree as layers."""

    def __init__(self, repository: IConfigRepository) -> None:
        self._repository = repository
        self._algorithm_layers: dict[str, Layer] = {}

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


class Composition:
    """The files and overrides of one command, which give a config once the hardware is known.

    Attributes:
        hydra_overrides: The overrides that Hydra applies itself: choices from config groups, and
            its own settings.
    """

    def __init__(self, loader: RecipeLoader, overrides: Sequence[Override]) -> None:
        repository = loader.open_repository(overrides)
        self._files = ConfigFiles(repository)
        self._command_line: Layer = {}
        self._deletions: list[Override] = []
        self._selections: dict[str, Override] = {}
        self._hydra_settings: list[Override] = []
        for override in overrides:
            group = override.key.partition("@")[0]
            is_value = override.key in ("hydra", *OPTIONS) or isinstance(override.value, dict)
            if not is_value and repository.group_exists(group):
                self._select(override)
            else:
                self._change(override)
        if "algorithm" not in self._selections and self._command_line.get("algorithm.name"):
            self._select(Override("algorithm", self._command_line.pop("algorithm.name")))

        selections = [str(selection) for selection in self._selections.values()]
        self.hydra_overrides = selections + [str(setting) for setting in self._hydra_settings]
        with hiding_environment_on_error():
            self._recipe = self._files.recipe_layer(selections)
        self._check_keys()

    def values(self, hardware: str, *, check_deletions: bool = False) -> Layer:
        """Return every key that is set, with interpolations unresolved.

        Later layers win: the recipe's algorithm, the recipe, its preset for the hardware, an
        algorithm that the command line swaps in, and the command line.
        """
        recipe = layers.for_hardware(self._recipe, hardware)
        swapped_in = self._swapped_in_algorithm()
        if swapped_in is None or swapped_in == recipe.get("algorithm.name", "ppo"):
            files = layers.merge(layers.algorithm_of(recipe, self._files), recipe)
        else:
            recipe = layers.without_algorithm(recipe, swapped_in, self._files)
            files = layers.merge(recipe, self._files.layer(swapped_in))
        for deletion in self._deletions:
            if check_deletions:
                _check_deletion(deletion, files)
            files = layers.without_section(files, deletion.key)
        return layers.merge(files, self._command_line)

    def _select(self, override: Override) -> None:
        if override.key not in GROUPS:
            self._selections[override.key] = override
        elif override.prefix == "~" and override.key == "algorithm":
            raise UserError("A run cannot do without an algorithm. Choose one with algorithm=NAME.")
        elif override.prefix == "~" or not override.value:
            self._selections.pop(override.key, None)
        else:
            # Both groups are in the defaults list already, so a `+` has nothing to add.
            value = override.value if isinstance(override.value, list) else str(override.value)
            self._selections[override.key] = Override(override.key, value)

    def _change(self, override: Override) -> None:
        if override.key.startswith("hydra."):
            self._hydra_settings.append(override)
        if override.prefix == "~":
            remaining = layers.without_section(self._command_line, override.key)
            if len(remaining) < len(self._command_line):
                # It deletes an earlier override, so the files need not have the key.
                override = Override(override.key, None)
            self._command_line = remaining
            self._deletions.append(override)
            return
        for key, value in flatten({override.key: override.value}, keep_empty=True).items():
            if value == {} and key in SECTIONS:
                continue
            if value == {}:
                self._command_line = layers.without_section(self._command_line, key)
            self._command_line[key] = value

    def _swapped_in_algorithm(self) -> str | None:
        if "algorithm" not in self._selections:
            return None
        # Hydra resolves an interpolation in a group's choice, and so must this.
        return str(OmegaConf.create([self._selections["algorithm"].value])[0])

    def _check_keys(self) -> None:
        swapped_in = self._swapped_in_algorithm()
        stage = self._command_line.get("stage", self._recipe.get("stage", "rl"))
        if swapped_in is not None and stage != "rl":
            raise UserError(
                f"algorithm={swapped_in} applies to RL recipes only, and this one has a "
                "supervised stage."
            )
        deleted = [deletion.key for deletion in self._deletions if deletion.key not in SECTIONS]
        for key in [*self._command_line, *deleted]:
            if not is_within(key, "hydra"):
                check_key(key, "on the command line")
        groups = [key for key in self._selections if key != "algorithm"]
        origin = "in " + " or ".join(f"the {key} {self._selections[key].value}" for key in groups)
        for key in self._recipe:
            if not is_within(key, "hydra"):
                check_key(layers.without_preset(key), origin)


def _check_deletion(deletion: Override, files: Layer) -> None:
    """Refuse `~key` for a key that does not exist, and `~key=value` for another value."""
    if deletion.prefix != "~":
        return
    key = deletion.key
    if key.startswith(OPEN_SECTIONS) and not any(is_within(other, key) for other in files):
        raise UserError(f"Cannot delete {key}, since nothing sets it.{suggest(key, files)}")
    if deletion.value is not None and files.get(key) != deletion.value:
        raise UserError(f"Cannot delete {key}, since the recipe gives it another value.")
