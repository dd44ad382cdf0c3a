"""The part of a run's metrics that diagnoses need: how it began, and how it is going."""

from collections import deque
from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

Row = Mapping[str, Any]

WINDOW = 5  # steps


class Change(NamedTuple):
    """A metric's mean over the first steps of a run, and over the latest ones."""

    before: float
    after: float


class MetricHistory:
    """Keeps the first and the latest few steps of RL, so its size does not grow with the run."""

    def __init__(self) -> None:
        self.first_steps: list[Row] = []
        self.recent_steps: deque[Row] = deque(maxlen=WINDOW)
        self.first_evaluation: Row | None = None
        self.best_explained_variance = -1.0

    def add(self, row: Row) -> None:
        """Take the next row of metrics.jsonl."""
        if self.first_evaluation is None and row.get("eval/reward") is not None:
            self.first_evaluation = row
        if not is_rl_step(row):
            return
        if len(self.first_steps) < WINDOW:
            self.first_steps.append(row)
        if self.recent_steps and row["step"] != self.latest["step"] + 1:
            self.recent_steps.clear()
        self.recent_steps.append(row)
        if explained := self.last("critic/explained_variance"):
            self.best_explained_variance = max(self.best_explained_variance, fmean(explained))

    @property
    def latest(self) -> Row:
        """The metrics of the latest step."""
        return self.recent_steps[-1]

    def first(self, name: str) -> list[float]:
        """Return a metric's values in those of the first steps that have it."""
        return [row[name] for row in self.first_steps if row.get(name) is not None]

    def last(self, name: str, steps: int = WINDOW) -> list[float]:
        """Return a metric's values in the latest steps, or nothing unless each of them has it."""
        rows = list(self.recent_steps)[-steps:]
        values = [row[name] for row in rows if row.get(name) is not None]
        return values if len(values) == steps else []

    def change(self, name: str) -> Change | None:
        """Return how a metric has changed, once the first and latest steps no longer overlap."""
        before = self.first(name)
        after = self.last(name)
        overlaps = self.recent_steps[0]["step"] <= self.first_steps[-1]["step"]
        if overlaps or not before or not after:
            return None
        return Change(fmean(before), fmean(after))


def is_rl_step(row: Row) -> bool:
    """Return whether a row is from a step of RL, not a supervised step or a lone evaluation."""
    return "kl/coef" in row
