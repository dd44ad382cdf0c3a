"""The sides of a comparison: the models that paths stand for, and their stored evaluations."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlhf.checkpoint.formats import (
    Checkpoint,
    checkpoint_path,
    is_checkpoint,
    read_checkpoint,
    saved_steps,
)
from rlhf.checkpoint.logs import METRICS, Row, read_log
from rlhf.checkpoint.run_folder import export_config, export_step, read_run_id, read_settings
from rlhf.comparison.evaluations import evaluated_steps, rows_of_leaders, stored_rows
from rlhf.comparison.yardsticks import DEFAULTS
from rlhf.config.keys import flatten
from rlhf.config.schema.run import is_lower_better
from rlhf.config.secrets import mask_credentials
from rlhf.errors import UserError

# Runs that differ in nothing else are the seeds of one experiment.
_SEED_KEYS = ("run.seed", "run.dir", "run.resume", "run.tensorboard", "vllm.urls", "wandb.")
_MOST_KEYS_IN_A_NAME = 3


@dataclass(frozen=True)
class Model:
    """Some weights, with their evaluation if there is one.

    Attributes:
        name: The path that the user gave for it.
        config: The settings that it was trained with, or those of them that an export records.
        step: How many steps it was trained for, if that is known.
        weights: A checkpoint, a model's folder or a hub id. None if the weights were not kept.
        run: The folder of its run, if that is in reach.
        is_chosen: Whether it was picked as the best of its run's steps, by their evaluations.
        rows: Its evaluation, as `prepared` returns it.
        reward_code: A digest of its run's reward functions, for rows that logged no yardstick.
    """

    name: str
    config: dict[str, Any]
    step: int | None
    weights: str | None
    run: Path | None = None
    is_chosen: bool = False
    rows: list[Row] = field(default_factory=list, repr=False)
    reward_code: str | None = None

    @property
    def yardsticks(self) -> dict[str, str]:
        """What its reward and each judge scored by. A yardstick that its rows differ in is none."""
        if not self.rows:
            return {}
        first = self.rows[0]["scored_by"]
        return {
            name: yardstick
            for name, yardstick in first.items()
            if all(row["scored_by"].get(name) == yardstick for row in self.rows)
        }

    @property
    def knows_its_task(self) -> bool:
        """Whether its config is whole. An export records neither its data nor its reward."""
        return "run.seed" in self.config


@dataclass(frozen=True)
class Side:
    """One model, or those of runs that differ only in their seed."""

    name: str
    models: list[Model]
    is_start: bool = False


def find_sides(paths: Sequence[Path], best: bool = False) -> list[Side]:
    """Return what the paths stand for, in their order, with the seeds of an experiment together."""
    folders = [folder for path in paths for folder in runs_in(path.expanduser())]
    runs = [folder for folder in folders if _is_run(folder)]
    models = [find_model(folder, best, runs) for folder in folders]
    if len(paths) == len(models) == 2:  # The question is then about these two.
        return [Side(model.name, [model]) for model in models]
    return grouped(models)


def grouped(models: Sequence[Model]) -> list[Side]:
    """Return a side for each experiment, in the order of their first seeds."""
    keys = [_experiment(model) for model in models]
    groups = [[models[index] for index in group] for group in group_seeds(keys)]
    names = group_names([(group[0].name, group[0].config, len(group)) for group in groups])
    return [Side(name, group) for name, group in zip(names, groups, strict=True)]


def _experiment(model: Model) -> dict[str, Any]:
    """Return a model's settings, and its step unless that is where its run ended."""
    is_result = model.run is not None and (model.is_chosen or model.step == export_step(model.run))
    return model.config | {"step": "best" if model.is_chosen else is_result or str(model.step)}


def group_seeds(configs: Sequence[dict[str, Any]]) -> list[list[int]]:
    """Group the indices of configs that differ in their seed, and in nothing else that matters."""
    groups: list[list[int]] = []
    for index, config in enumerate(configs):
        for group in groups:
            seeds = [configs[member].get("run.seed") for member in group]
            is_new_seed = None not in seeds and config.get("run.seed") not in (None, *seeds)
            if is_new_seed and not differing_keys([configs[group[0]], config]):
                group.append(index)
                break
        else:
            groups.append([index])
    return groups


def differing_keys(configs: Sequence[dict[str, Any]]) -> list[str]:
    """Return the keys that set experiments apart. One that a release lacked had its default."""
    keys = dict.fromkeys(key for config in configs for key in config)
    values = {key: [config.get(key, DEFAULTS.get(key)) for config in configs] for key in keys}
    return [
        key
        for key, (first, *others) in values.items()
        if not key.startswith(_SEED_KEYS) and any(other != first for other in others)
    ]


def group_names(groups: Sequence[tuple[str, dict[str, Any], int]]) -> list[str]:
    """Name groups of seeds, given each one's first run, its config, and how many runs it has."""
    keys = differing_keys([config for _, config, _ in groups])
    names = []
    for name, config, count in groups:
        if count > 1 and 0 < len(keys) <= _MOST_KEYS_IN_A_NAME:
            shown = mask_credentials({key: config.get(key) for key in keys})
            settings = ", ".join(f"{key}={value}" for key, value in shown.items())
            name = f"{settings} ({count} seeds)"
        elif count > 1:
            name += f" and {count - 1} more seed{'s' * (count > 2)}"
        names.append(name)
    return names


def runs_in(path: Path) -> list[Path]:
    """Return the runs of a sweep's folder in the order of their jobs, or else the path itself."""
    if _is_run(path) or not os.path.isdir(path):
        return [path]
    runs = [folder for folder in path.glob("[!.]*") if _is_run(folder)]
    return sorted(runs, key=_job_order) or [path]


def _job_order(run: Path) -> tuple[int, str]:
    number = re.match(r"\d+", run.name)
    return int(number[0]) if number else 0, run.name


def _is_run(path: Path) -> bool:
    return os.path.isfile(path / "config.yaml") and os.path.isfile(path / METRICS)


def find_model(path: Path, best: bool = False, runs: Sequence[Path] = ()) -> Model:
    """Return the model of a run, a checkpoint, a `final/`, an export or a model's folder.

    Args:
        path: The folder. A run stands for its last step.
        best: Whether a run stands for its best step instead.
        runs: The other runs at hand, which an export may have come from.
    """
    name = str(path)
    if _is_run(path):
        if not best:
            return model_of_run(path, _last_step(path))
        step = best_step(path)
        if step is None:
            raise UserError(f"The run in {path} has no best step. Leave out --best for its last.")
        return model_of_run(path, step, is_chosen=step > 0)
    if not os.path.isdir(path):
        raise UserError(f"{path} is no folder (looked from {Path.cwd()}).")

    place = path.resolve()
    if is_checkpoint(path):
        checkpoint = read_checkpoint(path)
        run, step = place.parent.parent, checkpoint.step
        is_in_its_run = place == checkpoint_path(run, step) and _is_run(run)
        if is_in_its_run and read_run_id(run) == checkpoint.run_id:
            return replace(model_of_run(run, step, was_chosen(run, step)), name=name)
        config = flatten(checkpoint.config)
        # Away from its run, nothing tells that a checkpoint which led was not kept for that.
        has_led = checkpoint.state["run"]["best_step"] == step < config["run.steps"]
        return Model(name, config, step, name, is_chosen=has_led and _is_chosen_by_eval(config))
    if place.name == "final" and _is_run(place.parent):
        return replace(model_of_run(place.parent, export_step(place.parent) or 0), name=name)
    if (path / "rlhf.json").is_file():
        return _exported_model(path, runs)
    if any((path / file).is_file() for file in ("config.json", "adapter_config.json")):
        return Model(name, {}, None, name)
    raise UserError(f"{path} is not a run, a sweep, a checkpoint, an export or a model's folder.")


def _exported_model(path: Path, runs: Sequence[Path]) -> Model:
    try:
        record = json.loads((path / "rlhf.json").read_bytes())
        model = Model(str(path), dict(record["config"]), int(record["step"]), str(path))
        logged = dict(record["evaluation"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}/rlhf.json is damaged: {error}. Export the run again.") from error
    for run in runs:
        metrics = next(read_log(run / METRICS, from_step=record["step"]), {})
        is_its_run = bool(logged) and logged.items() <= metrics.items()
        if is_its_run and was_chosen(run, record["step"]):
            stored = model_of_run(run, record["step"], is_chosen=True)
            return replace(stored, name=model.name, weights=model.weights)
    return replace(model, is_chosen=bool(record.get("is_chosen")))


def model_of_run(run: Path, step: int, is_chosen: bool = False) -> Model:
    """Return a run's model at a step, with the evaluation that the run has stored of it."""
    config = read_settings(run)
    weights = None
    if step == 0:
        # A choice policy starts from weights that it has drawn or fitted itself.
        weights = None if config.get("model.kind") == "choice" else config.get("model.name")
    elif step in saved_steps(run):
        weights = str(checkpoint_path(run, step))
    elif step == export_step(run):
        weights = str(run / "final")
        config = flatten(export_config(run))
    is_chosen = is_chosen and _is_chosen_by_eval(config)
    rows = rows_of_leaders(run, config) if is_chosen else stored_rows(run, step, config)
    newest = _newest_checkpoint(run)
    code = newest.origin.get("reward_code") if newest else None
    return Model(str(run), config, step, weights, run, is_chosen, rows, code)


def start_of(side: Side) -> Side:
    """Return the models that a side's runs began from."""
    starts = []
    for model in side.models:
        if model.run is not None:
            start = model_of_run(model.run, 0)
        elif "model.name" in model.config:
            start = Model("", model.config, 0, model.config["model.name"])
        else:
            raise UserError(f"{model.name} records no run. Name a model to compare it with.")
        starts.append(replace(start, name=f"the start of {model.name}"))
    return Side("the start", starts, is_start=True)


def _last_step(run: Path) -> int:
    """Return the step of a finished run's model, or the last that a run in progress has scored."""
    evaluated = max(evaluated_steps(run), default=0)
    return max(evaluated, export_step(run) or 0) or max(saved_steps(run), default=0)


def _newest_checkpoint(run: Path) -> Checkpoint | None:
    for step in reversed(saved_steps(run)):
        with suppress(UserError):  # A damaged one takes nothing from what the logs say.
            return read_checkpoint(checkpoint_path(run, step))
    return None


def best_step(run: Path) -> int | None:
    """Return the run's best step. A run that saves no checkpoints has it only in its metrics."""
    if (newest := _newest_checkpoint(run)) is not None:
        step: int | None = newest.state["run"]["best_step"]
        return step
    metric = read_settings(run).get("checkpoint.best")
    rows = [row for row in read_log(run / METRICS) if row.get(metric or "") is not None]
    sign = -1 if is_lower_better(metric or "") else 1
    return max(rows, key=lambda row: sign * row[str(metric)])["step"] if rows else None


def was_chosen(run: Path, step: int) -> bool:
    """Whether a step stands out only as the run's best. The last would be used in any case."""
    return step == best_step(run) and 0 < step < _last_step(run)


def _is_chosen_by_eval(config: dict[str, Any]) -> bool:
    return str(config.get("checkpoint.best")).startswith("eval/")
