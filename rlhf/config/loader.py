"""Load the checked config of one run, from command-line arguments or from Python values."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

from rlhf.config import layers
from rlhf.config.checks import check_combinations
from rlhf.config.composition import GROUPS, ConfigFiles, RecipeLoader, calling_hydra
from rlhf.config.keys import (
    OPEN_SECTIONS,
    OPTIONS,
    RETIRED,
    SECTIONS,
    check_key,
    flatten,
    is_within,
    with_changes,
)
from rlhf.config.layers import Layer, without_section
from rlhf.config.overrides import Override, parse_override
from rlhf.config.resolution import hiding_environment_on_error, resolve
from rlhf.config.schema import Config
from rlhf.config.schema.data import NO_ROWS
from rlhf.errors import UserError, suggest

# Hydra applies these only to the jobs that it starts, and it does not start a single run.
_SWEEP_ONLY_SETTINGS = ("hydra.callbacks", "hydra.job.env_set", "hydra.job.env_copy")
_EVALUATED_EPISODES = 100  # of an environment without data


def load_config(overrides: Sequence[str], config_dir: str | None = None) -> Config:
    """Return the checked config for arguments such as `["+recipe=quickstart", "optim.lr=1e-5"]`."""
    return _load([parse_override(argument) for argument in overrides], config_dir)


def compose_config(command_line: Mapping[str, Any]) -> Config:
    """Return the checked config for dotted keys and their values, such as `{"recipe": "x"}`."""
    return _load([Override(key, value) for key, value in command_line.items()], None)


def _load(overrides: list[Override], config_dir: str | None) -> Config:
    with calling_hydra():
        loader = RecipeLoader(config_dir)
        composition = Composition(loader, overrides)
        _check_hydra_settings(composition.values("cpu"))
        config = resolve_for_hardware(loader, composition)
    check_combinations(config)
    return config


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
            recipe = self._files.recipe_layer(selections)
        self._recipe = {key: value for key, value in recipe.items() if key not in RETIRED}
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
            files = without_section(files, deletion.key)
        return layers.merge(files, self._command_line)

    def given(self) -> list[str]:
        """Return the keys that the user has set or deleted, on the command line or in a file."""
        deleted = [deletion.key for deletion in self._deletions]
        return sorted({*self._command_line, *deleted, *self._files.users_keys})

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
            remaining = without_section(self._command_line, override.key)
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
                self._command_line = without_section(self._command_line, key)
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


def resolve_for_hardware(loader: RecipeLoader, composition: Composition) -> Config:
    """Return the config with the preset for the hardware that is asked for, or is present."""
    with _providing_hydra_settings(loader, composition):
        # Looking for a GPU imports torch, which is slow, so check for typos on the CPU first.
        config = resolve(without_section(composition.values("cpu"), "hydra"))
        plans_for_gpus = config.plan.is_set and config.hardware == "auto"
        hardware = "gpu" if plans_for_gpus else choose_hardware(config.hardware)
        values = composition.values(hardware, check_deletions=True)
        if hardware != "cpu":
            config = resolve(without_section(values, "hydra"))
    if hardware == "cpu":
        config = replace(config, update=config.update.on_cpu())
    is_conversation = config.env.name and config.stage == "rl" and config.model.kind != "choice"
    if is_conversation and not (config.data.path or config.data.mixture):
        episodes = config.eval.limit or _EVALUATED_EPISODES
        config = with_changes(config, {"data.path": NO_ROWS, "eval.limit": episodes})
    return with_changes(config, {"hardware": hardware, "given": composition.given()})


def choose_hardware(requested: str) -> str:
    """Return the requested hardware. For "auto", that is "gpu" if one is usable, or else "cpu"."""
    if requested != "auto":
        return requested
    from rlhf.utils.devices import has_usable_card  # it imports torch

    return "gpu" if has_usable_card() else "cpu"


def _check_hydra_settings(values: Layer) -> None:
    """Refuse the settings of Hydra's that a single run would ignore."""
    if values.get("hydra.mode") == "MULTIRUN":
        raise UserError("This config has hydra.mode=MULTIRUN. Add --multirun to the command.")
    if "hydra.run.dir" in values or values.get("hydra.job.chdir"):
        raise UserError("A run does not use Hydra's output folder. Set run.dir instead.")
    for setting in _SWEEP_ONLY_SETTINGS:
        if any(is_within(key, setting) for key in values):
            raise UserError(f"{setting} applies to sweeps only. Add --multirun, or leave it out.")


@contextmanager
def _providing_hydra_settings(loader: RecipeLoader, composition: Composition) -> Iterator[None]:
    """Check any `hydra.*` keys, and let `${hydra:...}` resolve.

    Composing Hydra's settings is slow, so it is done only for a config that mentions them.
    """
    written = [*composition.values("cpu").items(), *composition.values("gpu").items()]
    if not any(is_within(key, "hydra") or "${hydra:" in str(value) for key, value in written):
        yield
        return
    settings = loader.load_hydra_settings(composition.hydra_overrides, RunMode.RUN)
    if HydraConfig.initialized():  # The caller is a Hydra application, or a job of a sweep.
        yield
        return
    settings.hydra.job.num = 0
    settings.hydra.job.id = "0"
    HydraConfig.instance().set_config(settings)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = None
