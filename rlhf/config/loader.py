"""Load the checked config of one run, from command-line arguments or from Python values."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from rlhf.config.checks import check_combinations
from rlhf.config.composition import Composition, RecipeLoader, calling_hydra
from rlhf.config.keys import is_within, with_changes
from rlhf.config.layers import Layer, without_section
from rlhf.config.overrides import Override, parse_override
from rlhf.config.resolution import resolve
from rlhf.config.schema import Config
from rlhf.errors import UserError

# Hydra applies these only to the jobs that it starts, and it does not start a single run.
_SWEEP_ONLY_SETTINGS = ("hydra.callbacks", "hydra.job.env_set", "hydra.job.env_copy")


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
    return with_changes(config, {"hardware": hardware})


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
