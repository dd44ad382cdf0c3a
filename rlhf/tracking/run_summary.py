"""Read what a report shows from a run folder, at a cost that does not grow with its samples."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from rlhf.checkpoint.logs import read_log
from rlhf.checkpoint.run_folder import read_settings
from rlhf.config.secrets import register_secret, typed_credentials
from rlhf.tracking.console import printable
from rlhf.tracking.rows import is_showcased, json_safe

Row = dict[str, Any]

_SHOWN_STEPS = 10
_SAMPLES_PER_STEP = 6


@dataclass
class Curve:
    """A metric's values, and the steps at which it had them."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)


@dataclass
class RunSummary:
    """A run as its report shows it. `config` has dotted keys, and the samples are keyed by step."""

    folder: Path
    name: str
    step: int
    config: dict[str, Any]
    curves: dict[str, Curve]
    diagnoses: list[Row]
    evaluated_steps: list[int]
    training_samples: dict[int, list[Row]]
    evaluation_samples: dict[int, list[Row]]


def read_run(folder: Path) -> RunSummary:
    """Read a run that has ended or is still going."""
    config = _read_config(folder)
    curves: dict[str, Curve] = defaultdict(Curve)
    step = 0
    for row in read_log(folder / "metrics.jsonl"):
        step = row.pop("step")
        for name, value in row.items():
            if value is not None:
                curves[name].steps.append(step)
                curves[name].values.append(value)

    trained_steps = curves.get("response/length", Curve()).steps
    traced_steps = [number for number in trained_steps if is_showcased(number)]
    evaluated_steps = curves.get("eval/length", Curve()).steps
    traces = _pick(traced_steps, lambda step: _rows_of_step(folder / "traces.jsonl", step))
    # A choice policy has no traces.
    training = traces or _pick(trained_steps, lambda step: read_samples(folder, step, "train"))
    return RunSummary(
        folder=folder,
        name=printable(folder.resolve().name),
        step=step,
        config=config,
        curves=dict(curves),
        diagnoses=list(read_log(folder / "diagnoses.jsonl")),
        evaluated_steps=evaluated_steps,
        training_samples=training,
        evaluation_samples=_pick(evaluated_steps, lambda step: read_samples(folder, step, "eval")),
    )


def read_samples(folder: Path, step: int, split: str) -> Iterator[Row]:
    """Yield the samples of one step that belong to `split`, which is "train" or "eval"."""
    return (row for row in _rows_of_step(folder / "samples.jsonl", step) if row["split"] == split)


def _rows_of_step(log: Path, step: int) -> Iterator[Row]:
    return takewhile(lambda row: row["step"] == step, read_log(log, from_step=step))


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_settings(folder)
    # Release 0.1.0 stored credentials as they were.
    for credential in typed_credentials(config):
        register_secret(credential, "???")
    return json_safe(config)


def _pick(steps: list[int], read: Callable[[int], Iterator[Row]]) -> dict[int, list[Row]]:
    """Return the first few rows of evenly spread steps, with the first and the last among them."""
    if not steps:
        return {}
    places = {part * (len(steps) - 1) // (_SHOWN_STEPS - 1) for part in range(_SHOWN_STEPS)}
    picked = {}
    for place in sorted(places):
        if rows := list(islice(read(steps[place]), _SAMPLES_PER_STEP)):
            picked[steps[place]] = json_safe(rows)
    return picked
