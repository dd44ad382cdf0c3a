"""Render one self-contained page for a run, or for several side by side."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, Template
from plotly.offline import get_plotlyjs

from rlhf.comparison import telling
from rlhf.comparison.sides import find_model, group_names, group_seeds, grouped, start_of
from rlhf.comparison.verdict import compare, rank
from rlhf.comparison.yardsticks import judges
from rlhf.errors import UserError
from rlhf.tracking.rows import json_safe, safe_mean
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
_KL = "kl/ref"
_TEMPLATE = "report.html.jinja"
_HEADLINE_COUNT = 4
_POINTS_PER_CURVE = 500


def render_report(runs: Sequence[RunSummary]) -> str:
    """Return the HTML of the report. Runs that differ only in their seed share a line."""
    groups = [[runs[i] for i in group] for group in group_seeds([run.config for run in runs])]
    labels = group_names([(group[0].name, group[0].config, len(group)) for group in groups])
    names = sorted({name for run in runs for name in run.curves if not name.endswith("_stderr")})
    constants = _constants(
        {name: [run.curves.get(name, Curve()) for run in runs] for name in names}
    )
    held_out = [f"eval/{judge}" for run in runs for judge in judges(run.config)]
    sections = _sections(names, constants, held_out)
    curves = {name: [_line(group, name) for group in groups] for name in names}
    if _KL in names and _KL not in constants:
        rewards = dict.fromkeys(name for name in ("reward/mean", *held_out) if name in names)
        against_kl = {f"{name} against {_KL}": name for name in rewards}
        sections["overview"] = [*sections.get("overview", ()), *against_kl]
        for title, name in against_kl.items():
            curves[title] = [_against_kl(group, name) for group in groups]
    page = _template().render(
        runs=runs,
        groups=list(zip(labels, groups, strict=True)),
        verdict=_verdict(runs),
        sections=sections,
        curves=curves,
        constants=constants,
        marks=[finding["step"] for run in runs for finding in run.diagnoses],
        settings=_settings([group[0] for group in groups]),
        plotly=get_plotlyjs(),
    )
    # A model's text may hold a lone surrogate, which UTF-8 cannot encode.
    return page.encode(errors="replace").decode()


def _verdict(runs: Sequence[RunSummary]) -> dict[str, Any]:
    """Return the top of the page: a run against its start, one against another, or a ranking."""
    shown: dict[str, Any] = {}
    try:
        sides = grouped([replace(find_model(run.folder), name=run.name) for run in runs])
        if len(sides) > 1:
            ranking = rank(sides)
            shown["ranking"] = telling.ranking_table(ranking)
            shown["winner"] = telling.ranking_line(ranking)
        if len(sides) > 2:
            return dict(json_safe(shown))
        if sides[-1].models[0].step == 0:
            raise UserError("The run has no trained step to judge.")
        comparison = compare(sides[0] if len(sides) > 1 else start_of(sides[0]), sides[-1])
        shown |= {
            "word": comparison.main.verdict,
            "heading": telling.heading(comparison),
            "lines": telling.verdict_lines(comparison),
            "measures": telling.measure_table(comparison),
            "pairs": list(map(asdict, comparison.breakdown.pairs)),
        }
    except UserError as error:
        shown["lines"] = [f"No verdict: {error}"]
    return dict(json_safe(shown))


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


def _sections(
    names: list[str], constants: dict[str, float], held_out: list[str]
) -> dict[str, list[str]]:
    """Group the metrics that get a chart by the first part of their names."""
    headlines = [name for name in _HEADLINES if name in names][:_HEADLINE_COUNT]
    headlines += [name for name in names if name in held_out]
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


def _by_step(seeds: Sequence[RunSummary], name: str) -> dict[int, list[float]]:
    """Return a metric's value in each seed, at the steps at which all that log it have one."""
    curves = [run.curves[name] for run in seeds if name in run.curves]
    values = defaultdict(list)
    for curve in curves:
        for step, value in zip(curve.steps, curve.values, strict=True):
            values[step].append(value)
    return {step: values[step] for step in sorted(values) if len(values[step]) >= len(curves)}


def _line(seeds: Sequence[RunSummary], name: str) -> dict[str, list[float]]:
    """Return the mean of the seeds for Plotly, with the band from the lowest to the highest."""
    by_step = _by_step(seeds, name)
    line = {"x": _thinned(list(by_step), max)}
    for key, choose in (("y", safe_mean), ("low", min), ("high", max))[: 3 if seeds[1:] else 1]:
        line[key] = _thinned([choose(values) for values in by_step.values()], safe_mean)
    return line


def _against_kl(seeds: Sequence[RunSummary], name: str) -> dict[str, list[float]]:
    """Return a metric against the KL that the policy had spent by then, as the seeds' mean."""
    kl = {0: [0.0]} | _by_step(seeds, _KL)
    points = {step: values for step, values in _by_step(seeds, name).items() if step in kl}
    return {
        "x": _thinned([safe_mean(kl[step]) for step in points], safe_mean),
        "y": _thinned([safe_mean(values) for values in points.values()], safe_mean),
    }


def _thinned(values: Sequence[float], merge: Callable[[Sequence[float]], float]) -> list[float]:
    """Return the values of a curve. A long one has each of its equal stretches merged."""
    stretch = max(math.ceil(len(values) / _POINTS_PER_CURVE), 1)
    merged = (merge(values[start : start + stretch]) for start in range(0, len(values), stretch))
    return [value if isinstance(value, int) else float(f"{value:.5g}") for value in merged]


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
