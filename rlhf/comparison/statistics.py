"""The difference between two sides that were scored on the same prompts, and how sure it is."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Scores = NDArray[np.float64]

_ERROR_RATE = 0.05
_POWER = 0.8  # of the advice on how many prompts and seeds would settle a comparison
_MOST_SEEDS = 1000


@dataclass(frozen=True)
class Difference:
    """How a measure differs from one side to the other.

    Attributes:
        before: The first side's mean over prompts.
        after: The second side's.
        low: The lower end of the 95% interval of `after - before`. One prompt gives none.
        high: Its upper end.
        prompts: How many prompts have a score on both sides.
        verdict: "better", "worse" or "unclear", or None for a measure such as length.
        prompts_needed: If it is unclear, about how many prompts would show a gap of this size.
        seeds_needed: Likewise how many seeds, if a side has several.
    """

    before: float
    after: float
    low: float
    high: float
    prompts: int
    verdict: str | None = None
    prompts_needed: int | None = None
    seeds_needed: int | None = None

    @property
    def difference(self) -> float:
        return self.after - self.before

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0


def paired_difference(
    before: Scores, after: Scores, direction: int = 1, comparisons: int = 1
) -> Difference | None:
    """Compare two sides by a paired t-test over prompts, widened by the spread of their seeds.

    Args:
        before: (seeds, prompts), each run's mean score for each prompt, or NaN if it has none.
        after: The same for the other side, which may have another number of seeds.
        direction: 1 if higher is better, -1 if lower is, and 0 if neither.
        comparisons: How many comparisons this one was picked from. They share the error rate.

    Returns:
        None if no prompt has a score on both sides.
    """
    is_paired = np.isfinite(before).any(0) & np.isfinite(after).any(0)
    count = int(is_paired.sum())
    if count == 0:
        return None
    sides = [side[:, is_paired] for side in (before, after)]
    first, second = (np.nanmean(side, 0) for side in sides)
    gaps = second - first
    gap = float(gaps.mean())
    result = Difference(float(first.mean()), float(second.mean()), -math.inf, math.inf, count)
    if count == 1:
        return replace(result, verdict="unclear" if direction else None)

    # Each part is a variance of the mean gap, with its degrees of freedom.
    prompt_part = (float(gaps.var(ddof=1)) / count, count - 1)
    seed_parts = []
    for side in sides:
        side = side[np.isfinite(side).any(1)]
        if len(side) > 1:
            offsets = np.nanmean(side - np.nanmean(side, 0), 1)
            seed_parts.append((float(offsets.var(ddof=1)) / len(side), len(side) - 1))
    error_rate = _ERROR_RATE / comparisons
    margin = _margin([prompt_part, *seed_parts], error_rate)
    result = replace(result, low=gap - margin, high=gap + margin)

    # The t-test trusts a few equal gaps. Coin flips explain any signs of fewer gaps than this.
    fewest_changed = math.ceil(1 - math.log2(error_rate))
    changed = int((~np.isclose(first, second, rtol=1e-6, atol=1e-9)).sum())
    if changed < fewest_changed:
        result = replace(result, low=min(result.low, 0.0), high=max(result.high, 0.0))
    if not direction:
        return result
    if result.is_clear:
        return replace(result, verdict="better" if gap * direction > 0 else "worse")
    result = replace(result, verdict="unclear")
    if changed == 0 or math.isclose(result.before, result.after, rel_tol=1e-9, abs_tol=1e-12):
        return result

    # With seeds, the prompts and the seeds may each use half of the variance that the gap allows.
    allowed = gap**2 / (2 if seed_parts else 1)
    prompts = float(_sure_multiple(math.inf, error_rate)) ** 2 * prompt_part[0] * count / allowed
    prompts = max(prompts, count * fewest_changed / changed, count)
    result = replace(result, prompts_needed=math.ceil(prompts))
    if not seed_parts:
        return result
    spread = sum(variance * (freedom + 1) for variance, freedom in seed_parts)
    seeds = np.arange(max(map(len, sides)), _MOST_SEEDS)
    is_enough = _sure_multiple(seeds - 1, error_rate) ** 2 * spread / seeds <= allowed
    return replace(result, seeds_needed=int(min(seeds[is_enough], default=_MOST_SEEDS)))


def _margin(parts: list[tuple[float, int]], error_rate: float) -> float:
    """Return half the interval's width, with Satterthwaite's degrees of freedom."""
    total = sum(variance for variance, _ in parts)
    if total == 0:
        return 0.0
    freedom = 1 / sum((variance / total) ** 2 / own_freedom for variance, own_freedom in parts)
    return float(stats.t.isf(error_rate / 2, freedom)) * math.sqrt(total)


def _sure_multiple(freedom: float | NDArray[np.int64], error_rate: float) -> Scores:
    """Return how many standard errors a gap must be, to be found four times in five."""
    return np.asarray(stats.t.isf(error_rate / 2, freedom) + stats.t.ppf(_POWER, freedom))


def leaders_so_far(scores: Scores) -> NDArray[np.intp]:
    """Return for each prompt the step that led on the prompts before it. A tie goes to the later.

    The step that is best on some prompts has had luck on them. Judged like this, no prompt has a
    say in the step that it judges, so all of them can be used and the t-test stays true.

    Args:
        scores: (steps, prompts), where higher is better. NaN counts as the prompt's lowest score.
    """
    lowest = np.nan_to_num(np.fmin.reduce(scores, 0))
    totals = np.where(np.isnan(scores), lowest, scores).cumsum(1)
    totals_before = np.pad(totals[:, :-1], [(0, 0), (1, 0)])
    return len(scores) - 1 - totals_before[::-1].argmax(0)
