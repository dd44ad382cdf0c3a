"""Run a sweep through Hydra's sweeper and launcher.

Each job trains in a process, folder and W&B run of its own.
"""

import math
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rlhf.comparison.sides import runs_in
from rlhf.comparison.telling import sweep_text
from rlhf.config.application import ApplicationLoader
from rlhf.config.composition import PRIMARY_CONFIG, calling_hydra
from rlhf.config.keys import flatten
from rlhf.config.loader import load_config
from rlhf.config.overrides import Override, from_hydra_grammar, is_sweep, key_of, to_hydra_grammar
from rlhf.config.schema import Config
from rlhf.config.schema.run import is_lower_better
from rlhf.config.secrets import redact
from rlhf.errors import Interrupted, RunError, UserError
from rlhf.tracking.console import printable


class _SweepStopped(BaseException):
    """A signal stopped a job. Hydra would catch an `Exception` and start the next job."""


@dataclass(frozen=True)
class EndedJob:
    """What a job of a grid sweep returns. It does not raise, so that all failures are listed."""

    folder: Path
    has_failed: bool


@dataclass(frozen=True)
class SweepJob:
    """The task function that Hydra's launcher calls for each job, perhaps on another machine."""

    fixed_keys: frozenset[str]  # The command line gives these one value for all jobs.
    shared_arguments: list[str]  # These say where the config files are.
    config_dir: str | None
    default_folder: str | None  # Job folders go here without a run.dir; None leaves it to Hydra.
    num_jobs: int | None  # Only a grid knows this in advance.
    returns_objective: bool

    def __call__(self, options: DictConfig) -> float | EndedJob:
        settings = HydraConfig.get()
        overrides = cast(
            list[str], OmegaConf.to_container(cast(DictConfig, settings.overrides.task))
        )
        varied = ",".join(item for item in overrides if key_of(item) not in self.fixed_keys)
        arguments = [*self.shared_arguments, *map(from_hydra_grammar, overrides)]
        arguments += [*_values_from_hydra(options), "~hydra"]
        config = load_config(arguments, self.config_dir)

        name = f"{settings.job.num}-" + re.sub(r"[^\w.,=-]+", "_", redact(varied))[:100]
        parent = config.run.dir or self.default_folder
        folder = Path(settings.runtime.output_dir) if parent is None else Path(parent, name)
        # The job resolves any variable in run.dir itself, and so does not store its value.
        written_parent = config.unresolved.get("run.dir")
        run_dir = str(folder) if written_parent is None else f"{written_parent}/{name}"
        arguments.append(str(Override("run.dir", run_dir)))
        if self.config_dir is not None:
            arguments.append(f"--config-dir={self.config_dir}")

        total = "" if self.num_jobs is None else f" of {self.num_jobs}"
        print(printable(redact(f"Job {settings.job.num + 1}{total}: {varied}")), flush=True)
        status = _train_in_process(arguments)
        if not self.returns_objective:
            return EndedJob(folder, has_failed=status != 0)
        if status != 0:
            raise RunError(f"The job in {folder} failed.")
        return _last_value(folder, config)


def run_sweep(arguments: Sequence[str], config_dir: str | None = None) -> None:
    """Train once for each job that the sweeper chooses, such as each seed of `run.seed=0,1`."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError(
            "--multirun starts one process for each job. For several ranks, launch each job on "
            "its own."
        )
    try:
        with calling_hydra(), ExitStack() as cleanup:
            _sweep(arguments, config_dir, cleanup)
    except _SweepStopped as stop:
        raise Interrupted(stop.args[0]) from None


def _sweep(arguments: Sequence[str], config_dir: str | None, cleanup: ExitStack) -> None:
    loader = ApplicationLoader(config_dir)
    overrides = [to_hydra_grammar(argument, allow_sweep=True) for argument in arguments]
    sweep = loader.load_configuration(PRIMARY_CONFIG, overrides, RunMode.MULTIRUN)
    choices = sweep.hydra.runtime.choices
    is_grid = choices["hydra/sweeper"] == "basic"
    uses_plugin = not is_grid or choices["hydra/launcher"] != "basic"
    has_own_folder = bool(sweep.hydra.sweep.dir)
    if (uses_plugin or has_own_folder) and any(redact(item) != item for item in overrides):
        raise UserError(
            "The command line holds a key, which Hydra would save with the sweep. Read it from "
            "the environment, as in env.kwargs.api_key='${oc.env:KEY}'."
        )

    settings = {"hydra.mode": "MULTIRUN"}
    default_folder = None
    if not has_own_folder:
        default_folder = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-sweep"
        if uses_plugin:
            # The folder is hidden, so that `rlhf.report SWEEP/*` finds only runs.
            settings["hydra.sweep.dir"] = str(Path(_sweep_folder(sweep, default_folder), ".hydra"))
        else:
            settings["hydra.sweep.dir"] = cleanup.enter_context(tempfile.TemporaryDirectory())
    if not uses_plugin:
        settings["hydra.hydra_logging.root.level"] = "WARNING"  # Each job announces itself.
    if not is_grid:
        settings |= _objective_settings(sweep, loader.compose(overrides).values("cpu"))

    job = SweepJob(
        fixed_keys=frozenset(key_of(item) for item in overrides if not is_sweep(item)),
        shared_arguments=[item for item in overrides if key_of(item) == "hydra.searchpath"],
        config_dir=config_dir,
        default_folder=default_folder,
        num_jobs=_count_jobs(loader, sweep, overrides) if is_grid else None,
        returns_objective=not is_grid,
    )
    overrides += [str(Override(key, value, "++")) for key, value in settings.items()]
    started = time.time()
    batches = loader.application().multirun(
        PRIMARY_CONFIG, job, overrides, with_log_configuration=uses_plugin
    )
    if is_grid:
        jobs = [result.return_value for batch in batches for result in batch]
        _print_ranking([each.folder for each in jobs if not each.has_failed])
        if failed := [str(each.folder) for each in jobs if each.has_failed]:
            raise RunError(f"{len(failed)} of {len(jobs)} jobs failed: {', '.join(failed)}")
    else:  # Such a sweeper returns nothing, so its jobs are the runs that have just ended.
        parent = Path(_sweep_folder(sweep, default_folder or sweep.hydra.sweep.dir))
        reports = (run / "report.html" for run in runs_in(parent))
        _print_ranking([f.parent for f in reports if f.exists() and f.stat().st_mtime >= started])


def _sweep_folder(sweep: DictConfig, default_folder: str) -> str:
    """Return run.dir, unless there is none or it depends on the job."""
    folder = OmegaConf.select(sweep, "run.dir", throw_on_resolution_failure=False)
    return os.path.expanduser(folder or default_folder)


def _objective_settings(sweep: DictConfig, written: dict[str, object]) -> dict[str, str]:
    """Say what an optimising sweeper is given, and point it the right way unless the user has."""
    from rlhf.checkpoint.best import best_metric

    metric = best_metric(cast(Config, sweep))
    if metric is None:
        raise UserError("This sweeper optimises the metric of checkpoint.best, which is null.")
    print(printable(f"The sweeper is given each job's last {metric}."), flush=True)
    if "direction" not in sweep.hydra.sweeper or "hydra.sweeper.direction" in written:
        return {}
    minimizes = "loss" in metric or is_lower_better(metric)
    return {"hydra.sweeper.direction": "minimize" if minimizes else "maximize"}


def _count_jobs(loader: ApplicationLoader, sweep: DictConfig, overrides: list[str]) -> int | None:
    if sweep.hydra.sweeper.params:
        return None
    parsed = OverridesParser.create(loader).parse_overrides(overrides)
    sweeps = [override for override in parsed if override.is_discrete_sweep()]
    return math.prod(len(list(override.sweep_string_iterator())) for override in sweeps)


def _values_from_hydra(options: DictConfig) -> list[str]:
    """Return overrides that fill in `${hydra:...}`, which the job's own process cannot know."""

    def look_up(match: re.Match[str]) -> str:
        return str(OmegaConf.select(cast(DictConfig, HydraConfig.get()), match[1]))

    overrides = []
    for key, value in flatten(cast(dict[str, object], OmegaConf.to_container(options))).items():
        if isinstance(value, str) and "${hydra:" in value:
            overrides.append(str(Override(key, re.sub(r"\$\{hydra:([\w./]+)\}", look_up, value))))
    return overrides


def _train_in_process(arguments: list[str]) -> int:
    """Return the job's exit status. A signal ends the sweep, once the job has saved."""
    variables = {name: value for name, value in os.environ.items() if name != "WANDB_RUN_ID"}
    command = [sys.executable, "-m", "rlhf.train", *arguments]
    with subprocess.Popen(command, env=variables) as process:
        previous_handler = signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        try:
            status = process.wait()
        except KeyboardInterrupt:
            process.wait()  # The terminal has sent the job the signal too.
            raise
        finally:
            signal.signal(signal.SIGTERM, previous_handler)
    for number in (signal.SIGINT, signal.SIGTERM):
        if status in (-number, 128 + number):
            raise _SweepStopped(int(number))
    return status


def _last_value(folder: Path, config: Config) -> float:
    from rlhf.checkpoint.best import BestRule
    from rlhf.checkpoint.logs import METRICS, read_log

    rule = BestRule(config)
    metric = str(rule.metric)
    rows = [row for row in read_log(folder / METRICS) if row.get(metric) is not None]
    if not rows:
        raise RunError(
            f"The job in {folder} logged no {metric}. Name the objective in checkpoint.best."
        )
    if rule.is_shrunken(rows[-1]):
        raise RunError(
            f"The job in {folder} left too many prompts unscored for its {metric} to be compared "
            "with other jobs'. Have the reward score every response."
        )
    return float(rows[-1][metric])


def _print_ranking(folders: list[Path]) -> None:
    """A launcher may have trained on another machine, whose folders are out of reach."""
    if runs := [folder for folder in folders if (folder / "config.yaml").is_file()]:
        is_whole_folder = sorted(runs_in(runs[0].parent)) == sorted(runs)
        paths = shlex.join(map(str, [runs[0].parent] if is_whole_folder else runs))
        following = f"Next:\n  rlhf compare {paths}\n  rlhf report {paths}"
        print(printable(f"\n{sweep_text(runs)}\n{following}"), flush=True)
