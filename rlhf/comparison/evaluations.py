"""Read an evaluation's rows from a run's logs, and pair those of several by their prompts."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from rlhf.checkpoint.logs import EXAMPLES, METRICS, Row, read_log
from rlhf.comparison.statistics import Scores, leaders_so_far
from rlhf.comparison.yardsticks import TASK, hides_tasks, yardsticks
from rlhf.config.schema.run import is_lower_better

_LARGEST_SCORE = 1e100  # The square of a larger one could overflow.
_KEY_LENGTH = 16  # of the digest of a prompt, in hexadecimal


def evaluated_steps(run: Path) -> list[int]:
    return [row["step"] for row in read_log(run / METRICS, containing=b'"eval/')]


def stored_rows(run: Path, step: int, config: dict[str, Any]) -> list[Row]:
    """Return the responses that a run evaluated at a step, or else the examples."""
    metrics = next(read_log(run / METRICS, from_step=step), {})
    if metrics.get("step") != step:  # A step's metrics are logged last.
        return []
    for log, split in (("samples.jsonl", "eval"), (EXAMPLES, "example")):
        rows = takewhile(lambda row: row["step"] == step, read_log(run / log, from_step=step))
        if found := [row for row in rows if row.get("split") == split]:
            break
    has_named_sets = any(key.startswith("data.eval_sets.") for key in config)
    if has_named_sets and not any("prompt_key" in row for row in found):
        # Such rows do not name their set. Those of the main one come first.
        found = [row for row in found if row["group"] < metrics.get("eval/prompts", math.inf)]
    return prepared(found, config)


def prepared(rows: list[Row], config: dict[str, Any]) -> list[Row]:
    """Return the rows that `eval/` covers, each with its `values` by measure and its yardsticks."""
    rows = [row for row in rows if not row.get("set")] or rows
    of_examples = not any("response" in row for row in rows)
    from_config = yardsticks(config, of_examples=of_examples)
    is_keyed_by_place = hides_tasks(config)
    mean_tokens = fmean(row.get("tokens", 1) for row in rows) if rows else 1
    result = []
    for row in rows:
        if of_examples:
            values = {name: row[name] for name in row if name.endswith(("loss", "accuracy"))}
            if values.get("loss") is not None:  # As in eval/loss, every token weighs the same.
                values["loss"] *= row.get("tokens", 1) / mean_tokens
        else:
            values = row.get("extras", {}) | {TASK: row["reward"], "length": row.get("length")}
            values["finished"] = row.get("ending") != "length"
        numbers = {
            name: float(value)
            for name, value in values.items()
            if isinstance(value, int | float) and abs(value) < _LARGEST_SCORE
        }
        text_key = (
            str(row.get("group"))
            if is_keyed_by_place and not of_examples
            else row.get("prompt", row.get("row"))
        )
        known = {"scored_by": from_config, "text_key": text_key}
        result.append(known | row | {"values": numbers})
    return result


def without_prompts(rows: list[Row], others: list[Row]) -> list[Row]:
    """Return the rows whose prompts are not among those of the `others`."""
    key_field = _prompt_field([*rows, *others])
    taken = {row[key_field] for row in others}
    return [row for row in rows if row[key_field] not in taken]


def rows_of_leaders(run: Path, config: dict[str, Any]) -> list[Row]:
    """Stand in for a best step's evaluation: each prompt's rows are of the step that led so far."""
    steps = [step for step in evaluated_steps(run) if step > 0]
    last = stored_rows(run, steps[-1], config) if steps else []
    if not last:
        return []
    names = {name for row in last for name in row["values"]}
    preferred = (config["checkpoint.best"].removeprefix("eval/"), TASK, "accuracy", "loss")
    measure = next((name for name in preferred if name in names), "length")
    key_field = _prompt_field([*last, *stored_rows(run, steps[0], config)])
    prompts = sorted(_by_prompt(last, key_field))
    prompts = [prompts[index] for index in np.random.default_rng(0).permutation(len(prompts))]

    def evaluation(step: int) -> dict[str, list[Row]]:
        """It is read twice, so that only one is in memory at a time."""
        rows = stored_rows(run, step, config)
        return _by_prompt(
            (row for row in rows if row["scored_by"] == last[0]["scored_by"]), key_field
        )

    scores = np.stack([_mean_scores(evaluation(step), prompts, measure) for step in steps])
    leaders = leaders_so_far(-scores if is_lower_better(measure) else scores)
    rows = []
    for leader in np.unique(leaders):
        grouped = evaluation(steps[leader])
        for index in np.flatnonzero(leaders == leader):
            rows += grouped.get(prompts[index], [])
    return rows


class Pairing:
    """The rows of two sides, for each prompt that all of their evaluations have."""

    def __init__(self, before: Sequence[list[Row]], after: Sequence[list[Row]]) -> None:
        key_field = _prompt_field(row for rows in (*before, *after) for row in rows)
        self.sides = [[_by_prompt(rows, key_field) for rows in side] for side in (before, after)]
        first, *others = (grouped for side in self.sides for grouped in side)
        self.prompts = [prompt for prompt in first if all(prompt in other for other in others)]
        self.fewest_prompts = min(map(len, (first, *others)))
        # For each prompt, the rows before and the rows after, of all the seeds.
        self.pooled = [
            [[row for grouped in side for row in grouped[prompt]] for side in self.sides]
            for prompt in self.prompts
        ]
        rows = (row for both in self.pooled for side in both for row in side)
        self.names = list(dict.fromkeys(name for row in rows for name in row["values"]))

    def scores(self, measure: str) -> tuple[Scores, Scores]:
        """Return each side's scores, (seeds, prompts)."""
        before, after = (
            np.stack([_mean_scores(grouped, self.prompts, measure) for grouped in side])
            for side in self.sides
        )
        return before, after

    def table(self, score: Callable[[list[Row]], float]) -> tuple[Scores, Scores]:
        """Return for each side what `score` makes of a prompt's rows, (seeds, prompts)."""
        before, after = (
            np.array([[score(grouped[prompt]) for prompt in self.prompts] for grouped in side])
            for side in self.sides
        )
        return before, after

    def unscored_share(self, measure: str) -> float:
        """Return the larger share of a side's responses that lack a score which others have."""
        lacking = np.array(
            [
                [fmean(measure not in row["values"] for row in side) for side in both]
                for both in self.pooled
            ]
        )
        applies = (lacking < 1).any(1)
        return float(lacking[applies].mean(0).max()) if applies.any() else 0.0


def _prompt_field(rows: Iterable[Row]) -> str:
    """Return the field by which these rows are paired.

    Older runs logged no key, and under `data.hold_out=rows` it is a row's place and no digest.
    """
    has_digests = all(len(row.get("prompt_key", "")) == _KEY_LENGTH for row in rows)
    return "prompt_key" if has_digests else "text_key"


def _by_prompt(rows: Iterable[Row], key_field: str) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row[key_field]].append(row)
    return dict(grouped)


def _mean_scores(grouped: dict[str, list[Row]], prompts: Sequence[str], measure: str) -> Scores:
    """Return each prompt's mean value of a measure, or NaN if it has none."""
    means = np.full(len(prompts), np.nan)
    for index, prompt in enumerate(prompts):
        values = [row["values"].get(measure) for row in grouped.get(prompt, ())]
        if scored := [value for value in values if value is not None]:
            means[index] = sum(value / len(scored) for value in scored)
    return means
