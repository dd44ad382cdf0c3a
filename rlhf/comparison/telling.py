"""A comparison in words, in a table and as JSON. Whoever shows the text escapes it."""

import math
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rlhf.comparison.gains import LENIENT, Pair
from rlhf.comparison.sides import Side, find_model, grouped, start_of
from rlhf.comparison.statistics import Difference
from rlhf.comparison.verdict import Comparison, Ranking, against_start, compare, rank
from rlhf.errors import UserError

_COLUMN_WIDTH = 47
_LINES_OF_A_RESPONSE = 8


def verdict_lines(comparison: Comparison) -> list[str]:
    """Return the verdict, those of the other judges, where a change came from, and any notes."""
    lines: list[str] = []
    for name in comparison.judged:
        found = comparison.measures[name]
        role = " (held out)" if name in comparison.held_out else ""
        lines.append(
            f"{'Also' if lines else 'Verdict'}: {found.verdict} on eval/{name}{role}, "
            f"{change(found)}.{_what_would_settle(found)}"
        )
    if comparison.main.verdict != "unclear":
        lines += _source_lines(comparison)
    if (lenient := comparison.measures.get(LENIENT)) is not None:
        lines.append(f"Right in any format (eval/{LENIENT}): {lenient.verdict}, {change(lenient)}.")
    return lines + comparison.notes


def closing_verdict(run: Path, with_best: bool) -> list[str]:
    """Return the verdict on a run's last step, and on its best one if asked, or why it has none."""
    try:
        lines = verdict_lines(against_start(run))
    except UserError as error:
        return [f"No verdict: {error}"]
    if with_best:
        with suppress(UserError):
            best = against_start(run, best=True)
            lines.append(
                f"The best step, on prompts that did not choose it: {best.main.verdict} on "
                f"eval/{best.measure}, {change(best.main)}."
            )
    return lines


def change(found: Difference) -> str:
    before, after, difference, interval = _figures(found)
    prompts = _count(found.prompts, "prompt")
    return f"from {before} to {after}: {difference} (95% interval {interval}, {prompts})"


def _figures(found: Difference) -> tuple[str, str, str, str]:
    """Return both means, their difference and its interval, as exactly as that interval allows."""
    margin = (found.high - found.low) / 2
    decimals = min(max(1 - math.floor(math.log10(margin)), 0), 8) if 0 < margin < math.inf else 3
    plain, signed = f"z.{decimals}f", f"+z.{decimals}f"
    interval = f"{found.low:{signed}} to {found.high:{signed}}" if margin < math.inf else "unknown"
    means = (format(found.before, plain), format(found.after, plain))
    return *means, format(found.difference, signed), interval


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _what_would_settle(found: Difference) -> str:
    if found.verdict != "unclear" or found.prompts_needed is None:
        is_level = found.verdict == "unclear" and math.isclose(found.before, found.after)
        return " The means are equal, so there is no gap to settle." if is_level else ""
    prompts = int(float(f"{found.prompts_needed:.2g}"))
    seeds = f" and {_count(found.seeds_needed, 'seed')}" if found.seeds_needed else ""
    return f" About {_count(prompts, 'prompt')}{seeds} would settle a gap of this size."


def _source_lines(comparison: Comparison) -> list[str]:
    sources = comparison.breakdown.sources
    total = sum(sources.values())
    if not total:
        return []
    is_gain = comparison.main.verdict == "better"
    shares = {cause: part / total for cause, part in sources.items()}
    listing = ", ".join(f"{share:z.0%} {cause}" for cause, share in shares.items())
    lines = [f"The {'gain' if is_gain else 'loss'} on eval/{comparison.measure} is {listing}."]
    if (found := comparison.breakdown.well_formed) is not None:
        lines.append(f"Well-formed on both sides: {found.verdict}, {change(found)}.")
    return lines


def heading(comparison: Comparison) -> str:
    return f"{_described(comparison.after)}, against {_described(comparison.before)}"


def _described(side: Side) -> str:
    steps = {model.step for model in side.models}
    if side.is_start or None in steps:
        return side.name
    listing = ", ".join(map(str, sorted(step or 0 for step in steps)))
    is_best = all(model.is_chosen for model in side.models)
    return f"{side.name} at {'best ' * is_best}step{'s' * (len(steps) > 1)} {listing}"


def measure_table(comparison: Comparison) -> list[list[str]]:
    """Return a heading and a row for each measure. A length is higher or lower, never better."""
    table = [["Measure", "Before", "After", "Difference", "95% interval", "Verdict"]]
    for name in dict.fromkeys([*comparison.judged, *comparison.measures]):
        found = comparison.measures[name]
        way = "higher" if found.difference > 0 else "lower"
        verdict = found.verdict or (way if found.is_clear else "unclear")
        table.append([f"eval/{name}", *_figures(found), verdict])
    return table


def ranking_table(ranking: Ranking) -> list[list[str]]:
    """Return a heading and a row for each side."""

    def cell(found: Difference | None) -> str:
        return "{} {} ({})".format(found.verdict, *_figures(found)[2:]) if found else "-"

    table = [["Rank", "Run", f"eval/{ranking.measure}", "Against its start", "Against the leader"]]
    for place, each in enumerate(ranking.ranks, 1):
        mean = "-" if each.mean is None else f"{each.mean:.4g}"
        cells = [cell(each.against_start), cell(each.against_leader)]
        table.append([str(place), each.side.name, mean, *cells])
    return table if ranking.obstacle is None else [row[1:-1] for row in table]


def ranking_line(ranking: Ranking) -> str:
    """Say whether the first side has won."""
    if ranking.obstacle is not None:
        return f"These are not ranked. {ranking.obstacle}"
    leader, *others = ranking.ranks
    level = [e for e in others if not e.against_leader or e.against_leader.verdict != "worse"]
    if not level:
        return f"{leader.side.name} is better than every other."
    return (
        f"No clear winner: {leader.side.name} leads, but among {len(ranking.ranks)} luck alone "
        f"could put it ahead of {' or '.join(each.side.name for each in level)}."
    )


def ranking_text(ranking: Ranking) -> str:
    return f"{_aligned(ranking_table(ranking))}\n{ranking_line(ranking)}"


def sweep_text(runs: Sequence[Path]) -> str:
    """Rank the runs of a sweep, with the seeds of each experiment together."""
    sides = grouped([replace(find_model(run), name=run.name) for run in runs])
    if len(sides) > 1:
        return ranking_text(rank(sides))
    try:
        comparison = compare(start_of(sides[0]), sides[0])
    except UserError as error:
        return f"No verdict: {error}"
    # With one experiment, the table shows how its seeds differ.
    seeds = [Side(model.name, [model]) for model in sides[0].models]
    table = [_aligned(ranking_table(rank(seeds)))] if len(seeds) > 1 else []
    return "\n".join([*table, f"{heading(comparison)}:", *verdict_lines(comparison)])


def comparison_text(comparison: Comparison) -> str:
    """Return all of a comparison for the terminal. The verdict is last, where the eye rests."""
    parts = [heading(comparison), _aligned(measure_table(comparison))]
    if pairs := comparison.breakdown.pairs:
        parts += ["The responses that changed most:", *map(_side_by_side, pairs)]
    return "\n\n".join([*parts, "\n".join(verdict_lines(comparison))])


def _aligned(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _side_by_side(pair: Pair) -> str:
    columns = []
    for label, score, text in (
        ("Before", pair.before_score, pair.before),
        ("After", pair.after_score, pair.after),
    ):
        lines = textwrap.wrap(" ".join(text.split()), _COLUMN_WIDTH)
        if len(lines) > _LINES_OF_A_RESPONSE:  # The answer is at the end.
            half = _LINES_OF_A_RESPONSE // 2
            lines = [*lines[: half - 1], "...", *lines[-half:]]
        columns.append([f"{label}: {score:.3g}", *lines])
    rows = zip_longest(*columns, fillvalue="")
    prompt = textwrap.wrap(" ".join(pair.prompt.split()), 2 * _COLUMN_WIDTH, max_lines=3)
    lines = [f"  {left:<{_COLUMN_WIDTH}} | {right}".rstrip() for left, right in rows]
    return "\n".join([*prompt, *lines])


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    """Return a comparison as plain values. The fields of its own measure are at the top."""
    breakdown = comparison.breakdown
    return {
        "verdict": comparison.main.verdict,
        "measure": f"eval/{comparison.measure}",
        **difference_json(comparison.main),
        "sides": [_side_json(comparison.before), _side_json(comparison.after)],
        "measures": {
            f"eval/{name}": difference_json(found) for name, found in comparison.measures.items()
        },
        "held_out": [f"eval/{name}" for name in comparison.held_out],
        "sources": breakdown.sources,
        "well_formed": breakdown.well_formed and difference_json(breakdown.well_formed),
        "pairs": list(map(asdict, breakdown.pairs)),
        "notes": comparison.notes,
    }


def ranking_json(ranking: Ranking) -> list[dict[str, Any]]:
    return [
        {
            **_side_json(each.side),
            "mean": each.mean,
            "against_start": each.against_start and difference_json(each.against_start),
            "against_leader": each.against_leader and difference_json(each.against_leader),
        }
        for each in ranking.ranks
    ]


def difference_json(found: Difference) -> dict[str, Any]:
    fields = asdict(found) | {"difference": found.difference}
    ends = [fields.pop("low"), fields.pop("high")]
    return fields | {"interval": ends if math.isfinite(found.low) else None}


def _side_json(side: Side) -> dict[str, Any]:
    models = [{"path": model.name, "step": model.step} for model in side.models]
    return {"name": side.name, "models": models}
