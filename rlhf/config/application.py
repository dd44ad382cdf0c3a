"""The Hydra application behind `--cfg`, `--info` and `--multirun`."""

import contextlib
import io
import logging
from collections.abc import Sequence
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from rlhf.config.checks import check_combinations
from rlhf.config.composition import PRIMARY_CONFIG, RecipeLoader, calling_hydra
from rlhf.config.layers import without_section
from rlhf.config.loader import Composition, choose_hardware, resolve_for_hardware
from rlhf.config.overrides import from_hydra_grammar, is_sweep, parse_override, to_hydra_grammar
from rlhf.config.resolution import register_variables, to_node, watching_environment
from rlhf.config.secrets import mask_credentials, redact, stored_form
from rlhf.errors import UserError


class ApplicationLoader(RecipeLoader):
    """Gives Hydra and its plugins the config that a run would use, without its secrets.

    The overrides that its methods take are in Hydra's grammar.
    """

    def compose(self, overrides: Sequence[str]) -> Composition:
        """Compose the overrides, leaving out those that give several values."""
        single = [from_hydra_grammar(override) for override in overrides if not is_sweep(override)]
        return Composition(self, [parse_override(override) for override in single])

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        parsed = OverridesParser.create().parse_overrides(overrides)
        if validate_sweep_overrides:
            self.validate_sweep_overrides_legal(parsed, run_mode, from_shell)
        composition = self.compose(overrides)
        config = self.load_hydra_settings(composition.hydra_overrides, run_mode)
        self.note_overrides(config.hydra, parsed)
        with open_dict(config):
            config.merge_with(_written_options(composition, run_mode))
        return config

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        # A sweeper calls this for each job of a batch before it starts the first.
        hydra_overrides = OmegaConf.to_container(master_config.hydra.overrides.hydra)
        composition = self.compose([*cast(list[str], hydra_overrides), *sweep_overrides])
        check_combinations(resolve_for_hardware(self, composition))
        return super().load_sweep_config(master_config, sweep_overrides)

    def compute_defaults_list(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode
    ) -> Any:
        hydra_overrides = self.compose(overrides).hydra_overrides
        return super().compute_defaults_list(config_name, hydra_overrides, run_mode)


def _written_options(composition: Composition, run_mode: RunMode) -> dict[str, Any]:
    """Return every option with its interpolations unresolved."""
    hardware = to_node(without_section(composition.values("cpu"), "hydra")).hardware
    if run_mode == RunMode.RUN:  # A sweep leaves `auto` to its jobs, which may run elsewhere.
        hardware = choose_hardware(hardware)
    values = without_section(composition.values(hardware), "hydra") | {"hardware": hardware}
    return dict(mask_credentials(OmegaConf.to_container(to_node(values))))


def describe_config(
    arguments: Sequence[str],
    config_dir: str | None,
    part: str,
    package: str | None = None,
    resolve: bool = False,
) -> str:
    """Return the YAML that `--cfg` prints. What came from the environment is never resolved.

    Args:
        arguments: The overrides, as the user typed them.
        config_dir: A further folder of config groups.
        part: "job" for our options, "hydra" for Hydra's settings, or "all" for both.
        package: The dotted name of the only section or key to show.
        resolve: Whether to resolve interpolations.
    """
    with calling_hydra():
        loader = ApplicationLoader(config_dir)
        overrides = [to_hydra_grammar(argument, allow_sweep=False) for argument in arguments]
        config = loader.load_configuration(PRIMARY_CONFIG, overrides, RunMode.RUN)
        shown = cast(dict[str, Any], OmegaConf.to_container(config))
        del shown["hydra"]
        if resolve:
            shown = stored_form(resolve_for_hardware(loader, loader.compose(overrides)))
        if part == "hydra":
            shown = {}
        if part != "job":
            shown = {"hydra": _hydra_settings(config, resolve), **shown}
    if package in (None, "_global_"):
        return redact(OmegaConf.to_yaml(shown))
    return redact(_describe_package(shown, str(package)))


def _hydra_settings(config: DictConfig, resolve: bool) -> Any:
    settings = config.hydra
    with open_dict(settings):
        del settings["hydra_help"], settings["help"]
    written = cast(dict[str, Any], OmegaConf.to_container(settings))
    if not resolve:
        return written
    # These two repeat the command line, which is shown as it was typed.
    settings.overrides.task = []
    settings.job.override_dirname = ""
    settings.job.num = 0
    with watching_environment() as variables:
        resolved = cast(dict[str, Any], OmegaConf.to_container(settings, resolve=True))
    register_variables(variables)
    resolved["overrides"] = written["overrides"]
    resolved["job"]["override_dirname"] = written["job"]["override_dirname"]
    return resolved


def _describe_package(config: dict[str, Any], package: str) -> str:
    selected: Any = config
    for name in package.split("."):
        if not isinstance(selected, dict) or name not in selected:
            raise UserError(f"--package {package} is not in the config.")
        selected = selected[name]
    if isinstance(selected, dict | list):
        return f"# @package {package}\n{OmegaConf.to_yaml(selected)}"
    return f"{selected}\n"


def describe_hydra(arguments: Sequence[str], config_dir: str | None, topic: str) -> str:
    """Return what `--info` prints on a topic, such as "defaults" or "searchpath"."""
    root_logger = logging.getLogger()
    handlers = list(root_logger.handlers)
    level = root_logger.level
    callers_config = HydraConfig.instance().cfg
    output = io.StringIO()
    try:
        with calling_hydra(), contextlib.redirect_stdout(output):
            loader = ApplicationLoader(config_dir)
            overrides = [to_hydra_grammar(argument, allow_sweep=False) for argument in arguments]
            # Hydra would report a mistake with a traceback.
            loader.load_configuration(PRIMARY_CONFIG, overrides, RunMode.RUN)
            loader.application().show_info(topic, PRIMARY_CONFIG, overrides)
    finally:
        # Hydra prints through the root logger, which it sets up for that purpose.
        root_logger.handlers = handlers
        root_logger.setLevel(level)
        HydraConfig.instance().cfg = callers_config
    return redact(output.getvalue())
