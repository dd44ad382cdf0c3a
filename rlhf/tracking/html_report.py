"""Render one self-contained page for a run, or for several side by side."""

import functools
import math
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, Template
from plotly.offline import get_plotlyjs

from rlhf.tracking.rows import safe_mean
from rlhf.tracking.run_summary import Curve, RunSummary

# The sections of these metrics come first, in this order.
_SECTIONS = (
    "eval",
    "train",
    "reward",
    "teacher",
    "kl",
    "policy",
    "critic",
    "response",
    "rollout",
    "update",
)
# The first few of these that a run has make up the overview.
_HEADLINES = (
    "eval/accuracy",
    "eval/success",
    "eval/reward",
    "eval/loss",
    "eval/teacher_kl",
    "reward/mean",
    "teacher/kl",
    "kl/ref",
    "policy/entropy",
)
_TEMPLATE = "report.html.jinja"
_HEADLINE_COUNT = 4
_POINTS_PER_CURVE = 500


def render_report(runs: Sequence[RunSummary]) -> str:
    """Return the HTML of the report."""
    names = sorted({name for run in runs for name in run.curves if not name.endswith("_stderr")})
    curves = {name: [run.curves.get(name, Curve()) for run in runs] for name in names}
    constants = _constants(curves)
    page = _template().render(
        runs=runs,
        sections=_sections(names, constants),
        curves={name: [_thinned(curve) for curve in curves[name]] for name in names},
        constants=constants,
        marks=[finding["step"] for run in runs for finding in run.diagnoses],
        settings=_settings(runs),
        plotly=get_plotlyjs(),
    )
    # A model's text may hold a lone surrogate, which UTF-8 cannot encode.
    return page.encode(errors="replace").decode()


def page_start() -> str:
    """Return the text before a report's title, by which a file is known to be one."""
    return files("rlhf.tracking").joinpath(_TEMPLATE).read_text("utf-8").partition("<title>")[0]


def _constants(curves: dict[str, list[Curve]]) -> dict[str, float]:
    """Return the metrics that never change. They are listed, since a flat line says little."""
    constants = {}
    for name, curve_of_each_run in curves.items():
        values = {value for curve in curve_of_each_run for value in curve.values}
        if len(values) == 1:
            constants[name] = values.pop()
    return constants


def _sections(names: list[str], constants: dict[str, float]) -> dict[str, list[str]]:
    """Group the metrics that get a chart by the first part of their names."""
    headlines = [name for name in _HEADLINES if name in names][:_HEADLINE_COUNT]
    sections = {"overview": headlines}
    for section in _SECTIONS:
        sections[section] = []
    for name in names:
        if name not in constants and name not in headlines:
            section = name.partition("/")[0]
            sections.setdefault(section, []).append(name)
    return {section: charts for section, charts in sections.items() if charts}


def _settings(runs: Sequence[RunSummary]) -> dict[str, list[Any]]:
    """Return each key's value in each run. A comparison shows only the keys that differ."""
    settings = {}
    for key in dict.fromkeys(key for run in runs for key in run.config):
        values = [run.config.get(key) for run in runs]
        if len(runs) == 1 or any(value != values[0] for value in values):
            settings[key] = values
    return settings


def _thinned(curve: Curve) -> dict[str, list[float]]:
    """Return a curve's points for Plotly. A long one becomes the means of equal stretches."""
    stretch = max(math.ceil(len(curve.steps) / _POINTS_PER_CURVE), 1)
    points: dict[str, list[float]] = {"x": [], "y": []}
    for start in range(0, len(curve.steps), stretch):
        part = slice(start, start + stretch)
        mean = safe_mean(curve.values[part])
        points["x"].append(curve.steps[part][-1])
        points["y"].append(float(f"{mean:.5g}"))
    return points


@functools.cache
def _template() -> Template:
    environment = Environment(loader=PackageLoader("rlhf.tracking", ""), autoescape=True)
    environment.filters["shade"] = _shade
    return environment.get_template(_TEMPLATE)


def _shade(value: float) -> str:
    """Return a CSS colour that is blue above 0 and orange below, and fuller for a larger value."""
    colour = "37 99 235" if value > 0 else "234 88 12"
    opacity = 0.55 * math.tanh(abs(value) / 1.5)
    return f"rgb({colour} / {opacity:.2f})"
