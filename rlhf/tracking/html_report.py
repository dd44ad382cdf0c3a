"""One self-contained page for a run, or for several side by side."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, Template
from plotly.offline import get_plotlyjs

from rlhf.checkpoint.run_folder import read_log
from rlhf.config.keys import flatten
from rlhf.errors import UserError

Row = dict[str, Any]

_SECTIONS = (
    "eval",
    "train",
    "reward",
    "kl",
    "policy",
    "critic",
    "response",
    "rollout",
    "update",
    "perf",
)
_HEADLINES = (
    "eval/accuracy",
    "eval/success",
    "eval/reward",
    "eval/loss",
    "reward/mean",
    "kl/ref",
    "policy/entropy",
)
_MOST_POINTS, _MOST_STEPS, _MOST_SAMPLES = 500, 10, 6


def render_report(folders: Sequence[Path]) -> str:
    runs = [_read_run(folder) for folder in folders]
    names = sorted({name for run in runs for name in run["curves"] if not name.endswith("_stderr")})
    # What never moves would be a flat line, so it is listed instead.
    constants = [
        name
        for name in names
        if len({y for run in runs for y in run["curves"].get(name, ((), ()))[1]}) == 1
    ]
    headlines = [name for name in _HEADLINES if name in names][:4]
    sections = {"overview": headlines} | {
        section: [
            name
            for name in names
            if name.startswith(section + "/") and name not in (*constants, *headlines)
        ]
        for section in _SECTIONS
    }
    keys = dict.fromkeys(key for run in runs for key in run["config"])
    settings = {key: [run["config"].get(key) for run in runs] for key in keys}
    if len(runs) > 1:
        settings = {
            key: values
            for key, values in settings.items()
            if any(value != values[0] for value in values)
        }
    page = _template().render(
        runs=runs,
        sections={section: charts for section, charts in sections.items() if charts},
        curves={
            name: [_thinned(*run["curves"].get(name, ([], []))) for run in runs] for name in names
        },
        constants={
            name: next(r["curves"][name][1][0] for r in runs if name in r["curves"])
            for name in constants
        },
        marks=[finding["step"] for run in runs for finding in run["diagnoses"]],
        settings=settings,
        plotly=get_plotlyjs(),
    )
    return page.encode(errors="replace").decode()


@functools.cache
def _template() -> Template:
    environment = Environment(loader=PackageLoader("rlhf.tracking", ""), autoescape=True)
    environment.filters["shade"] = _shade
    return environment.get_template("report.html.jinja")


def _read_run(folder: Path) -> dict[str, Any]:
    if not (folder / "config.yaml").is_file():
        raise UserError(f"{folder} is not a run folder: it has no config.yaml.")
    curves: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
    step = 0
    for row in read_log(folder / "metrics.jsonl"):
        step = row.pop("step")
        for name, value in row.items():
            if value is not None:
                curves[name][0].append(step)
                curves[name][1].append(value)
    return {
        "name": folder.resolve().name,
        "step": step,
        "config": flatten(yaml.safe_load((folder / "config.yaml").read_bytes())),
        "curves": dict(curves),
        "diagnoses": list(read_log(folder / "diagnoses.jsonl")),
        "samples": {
            "Training": _by_step(read_log(folder / "traces.jsonl"))
            or _by_step(read_log(folder / "samples.jsonl", b'"split": "train"')),
            "Evaluation": _by_step(read_log(folder / "samples.jsonl", b'"split": "eval"')),
        },
    }


def _by_step(rows: Iterable[Row]) -> dict[int, list[Row]]:
    """The first few rows of evenly spread steps, the first and last among them."""
    found: dict[int, list[Row]] = defaultdict(list)
    for row in rows:
        found[row["step"]] += [row] * (len(found[row["step"]]) < _MOST_SAMPLES)
    steps = list(found)
    chosen = {
        steps[index * (len(steps) - 1) // (_MOST_STEPS - 1)]
        for index in range(_MOST_STEPS)
        if steps
    }
    return {step: found[step] for step in sorted(chosen)}


def _thinned(steps: list[int], values: list[float]) -> dict[str, list[float]]:
    """A long curve as the means of equal stretches."""
    size = max(math.ceil(len(steps) / _MOST_POINTS), 1)
    parts = [slice(start, start + size) for start in range(0, len(steps), size)]
    return {
        "x": [steps[part][-1] for part in parts],
        "y": [float(f"{fmean(values[part]):.5g}") for part in parts],
    }


def _shade(value: float) -> str:
    """Blue above 0 and orange below, fuller with size."""
    return f"rgb({'37 99 235' if value > 0 else '234 88 12'} / {0.55 * math.tanh(abs(value) / 1.5):.2f})"
