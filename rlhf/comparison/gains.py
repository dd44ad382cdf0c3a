"""Where a gain came from: finishing, format, length or content, and how pass@k has moved."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from statistics import fmean

import numpy as np
from scipy import stats

from rlhf.checkpoint.logs import Row
from rlhf.comparison.evaluations import Pairing
from rlhf.comparison.statistics import Difference, Scores, paired_difference
from rlhf.comparison.yardsticks import TASK

# A reward logs under this name whether an answer is right, in whatever format.
LENIENT = "lenient_accuracy"
_SHOWN_GAINS = 3
_SHOWN_LOSSES = 2
_FEWEST_FINISHED = 0.1  # of the responses
_FEWEST_FOR_A_SLOPE = 10  # prompts


@dataclass(frozen=True)
class Pair:
    """How the two sides answered one prompt."""

    prompt: str
    before: str
    after: str
    before_score: float
    after_score: float


@dataclass(frozen=True)
class Breakdown:
    """A difference in detail.

    Attributes:
        sources: The parts that add up to it, by their cause.
        well_formed: The difference among well-formed responses, if some are so and some not.
        pairs: The prompts whose score changed most.
    """

    sources: dict[str, float] = field(default_factory=dict)
    well_formed: Difference | None = None
    pairs: list[Pair] = field(default_factory=list)


def explain(pairing: Pairing, measure: str, direction: int, logged: Collection[str]) -> Breakdown:
    """Break the difference in a measure down. `logged` names what the reward said of both sides."""
    scored = [
        [[row for row in side if measure in row["values"]] for side in both]
        for both in pairing.pooled
    ]
    scored = [both for both in scored if all(both)]
    rows = [row for both in scored for side in both for row in side]

    # A term named after the format is met at its highest score, and a rate at 1.
    highest = {
        name: 1 if name.endswith("format_rate") else max(_values(rows, name), default=0)
        for name in logged
        if re.search(r"(?<![a-z])format", name)
    }
    # Plain continuations run to the length limit by design.
    can_finish = fmean(_values(rows, "finished")) > _FEWEST_FINISHED

    def form(row: Row) -> tuple[bool, bool]:
        """Return whether a response finished, and whether it has the format."""
        values = row["values"]
        has_format = all(values.get(name, top) >= top for name, top in highest.items())
        return bool(values["finished"]), has_format

    def is_well_formed(row: Row) -> bool:
        has_finished, has_format = form(row)
        return has_format and (has_finished or not can_finish)

    def well_formed_mean(rows: list[Row]) -> float:
        values = _values(list(filter(is_well_formed, rows)), measure)
        return fmean(values) if values else math.nan

    worth = 0.0
    if LENIENT in logged and measure in (TASK, "accuracy"):
        worth = _worth_of_an_answer(list(filter(is_well_formed, rows)), measure)
    sources = _split_gain(scored, measure, form, worth)
    if not highest:
        del sources["format"]
    well_formed = None
    if not all(map(is_well_formed, rows)) and any(map(is_well_formed, rows)):
        well_formed = paired_difference(*pairing.table(well_formed_mean), direction=direction)
    return Breakdown(sources, well_formed, _most_changed(scored, measure, direction))


def _values(rows: list[Row], name: str) -> list[float]:
    return [row["values"][name] for row in rows if name in row["values"]]


def _worth_of_an_answer(well_formed: list[Row], measure: str) -> float:
    """Return what a right answer earns over a wrong one, both being well-formed."""
    right, wrong = (
        _values([row for row in well_formed if row["values"].get(LENIENT) == value], measure)
        for value in (1, 0)
    )
    return fmean(right) - fmean(wrong) if right and wrong else 1.0


def _split_gain(
    scored: list[list[list[Row]]],
    measure: str,
    form: Callable[[Row], tuple[bool, bool]],
    worth: float,
) -> dict[str, float]:
    """Split the mean gap by what sets each response before apart from each one after.

    A gap counts as finishing if only one of the two finished, and else as format if only one has
    the format. Of the other gaps, length takes what a line through them explains. If the reward
    says which answers are right in any format, their `worth` is content in those pairs too.
    """
    parts = {"finishing": 0.0, "format": 0.0, "length": 0.0, "content": 0.0}
    alike = []  # For each prompt: the share of its pairs that have one form, and their two gaps.
    for both in scored:
        # For each side and form: its share of the responses, and their mean score, answer, length.
        forms = []
        for side in both:
            by_form = defaultdict(list)
            for row in side:
                values = row["values"]
                answer = worth * values.get(LENIENT, 0)
                by_form[form(row)].append(
                    [values[measure] - answer, answer, values.get("length", 0)]
                )
            forms.append([(key, len(v) / len(side), np.mean(v, 0)) for key, v in by_form.items()])
        same = np.zeros(3)
        for (form_a, share_a, means_a), (form_b, share_b, means_b) in product(*forms):
            share = share_a * share_b
            gap, answer_gap, length_gap = share * (means_b - means_a)
            if form_a[0] != form_b[0]:  # A reply that was cut off has given no wrong answer.
                parts["finishing"] += gap + answer_gap
            else:
                parts["content" if form_a == form_b else "format"] += gap
                parts["content"] += answer_gap
            if form_a == form_b:
                same += (share, gap, length_gap)
        if same[0]:
            alike.append(same)

    if len(alike) >= _FEWEST_FOR_A_SLOPE:
        shares, gaps, length_gaps = np.array(alike).T
        if np.ptp(length_gaps / shares) > 1e-9 and np.ptp(gaps / shares) > 1e-9:
            line = stats.linregress(length_gaps / shares, gaps / shares)
            if line.pvalue < 0.05:  # Noise in the slope, times a large change, would look real.
                parts["length"] = line.slope * length_gaps.sum()
                parts["content"] -= parts["length"]
    return {cause: float(part) / len(scored) for cause, part in parts.items()}


def _most_changed(scored: list[list[list[Row]]], measure: str, direction: int) -> list[Pair]:
    """Return the prompts that gained most and lost most, each with its most typical responses."""
    changes = []
    for both in scored:
        means = [fmean(_values(side, measure)) for side in both]
        before, after = (
            min(side, key=lambda row: abs(row["values"][measure] - mean))
            for side, mean in zip(both, means, strict=True)
        )
        scores = (before["values"][measure], after["values"][measure])
        if scores[0] != scores[1]:
            pair = Pair(after["prompt"], _text(before), _text(after), *scores)
            changes.append((direction * (means[1] - means[0]), pair))
    changes.sort(key=lambda change: -change[0])
    gains = [pair for gain, pair in changes if gain > 0]
    losses = [pair for gain, pair in reversed(changes) if gain < 0]
    return gains[:_SHOWN_GAINS] + losses[:_SHOWN_LOSSES]


def _text(row: Row) -> str:
    turns = [str(message.get("content") or "") for message in row.get("transcript", ())]
    return " | ".join(turns) or row["response"]


def pass_rates(pairing: Pairing) -> dict[str, tuple[Scores, Scores]]:
    """Return each side's pass@k, if there are several samples and the scores tell what is right."""
    measure = "accuracy" if "accuracy" in pairing.names else TASK
    rows = [row for both in pairing.pooled for side in both for row in side]
    values = _values(rows, measure)
    if "response" not in rows[0] or not values or min(values) < 0 or max(values) != 1:
        return {}

    def draws(rows: list[Row]) -> list[list[float]]:
        """Split a prompt's scores by the row of the data that they answer."""
        scores = defaultdict(list)
        for row in rows:
            if measure in row["values"]:
                scores[row.get("group")].append(row["values"][measure])
        return list(scores.values())

    def pass_rate(rows: list[Row], k: int) -> float:
        rates = [pass_at(k, len(draw), draw.count(1)) for draw in draws(rows) if len(draw) >= k]
        return fmean(rates) if rates else math.nan

    sizes = pairing.table(lambda rows: max(map(len, draws(rows)), default=0))
    samples = int(min(side.max(1).min() for side in sizes))
    return {f"pass@{k}": pairing.table(partial(pass_rate, k=k)) for k in pass_sizes(samples)}


def pass_at(k: int, samples: int, correct: int) -> float:
    """Return the chance that k samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def pass_sizes(samples: int) -> list[int]:
    """Return each k for which pass@k is reported: the powers of two, and all the samples."""
    if samples <= 1:
        return []
    return sorted({2**power for power in range(samples.bit_length())} | {samples})
