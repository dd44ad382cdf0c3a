"""Notice when the trained reward rises while a held-out judge falls."""

from pathlib import Path

from rlhf.checkpoint.logs import METRICS, Row, read_log
from rlhf.checkpoint.run_folder import read_settings
from rlhf.comparison.evaluations import Pairing, prepared, stored_rows
from rlhf.comparison.statistics import paired_difference
from rlhf.comparison.yardsticks import TASK, is_same, judges

OVER_OPTIMISED = "over_optimised"
_REWARD = "eval/reward"


class JudgeWatch:
    """Compares each evaluation of a run with the one at which each judge was highest."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._config = read_settings(run)
        findings = read_log(run / "diagnoses.jsonl")
        self._has_told = any(finding["name"] == OVER_OPTIMISED for finding in findings)
        logged = read_log(run / METRICS, containing=b'"eval/')
        self._evaluations = [row for row in logged if row.get(_REWARD) is not None]

    def check(self, now: Row, samples: list[Row]) -> list[Row]:
        """Take a step's metrics and samples. Once in a run, return a row of diagnoses.jsonl."""
        if self._has_told or now.get(_REWARD) is None:
            return []
        self._evaluations.append(now)
        message = self._parting(now, samples)
        self._has_told = message is not None
        return [{"step": now["step"], "name": OVER_OPTIMISED, "message": message}] * self._has_told

    def _parting(self, now: Row, samples: list[Row]) -> str | None:
        rows = prepared([row for row in samples if row["split"] == "eval"], self._config)
        for judge in judges(self._config):
            metric = f"eval/{judge}"
            scored = [row for row in self._evaluations if row.get(metric) is not None]
            peak = max(reversed(scored), key=lambda row: row[metric], default=now)
            if now.get(metric) is None or now[_REWARD] <= peak[_REWARD]:
                continue
            # The peak is the luckiest of the evaluations, and each of them asks again.
            comparisons = len(scored) * (len(scored) - 1)
            if self._change(peak, rows, judge, comparisons) != "worse":
                continue
            if self._change(scored[0], rows, TASK) == "better":
                return (
                    f"The reward is over-optimised: it parted from the held-out {metric} at step "
                    f"{peak['step']}. From there to step {now['step']}, {_REWARD} rose from "
                    f"{peak[_REWARD]:.3g} to {now[_REWARD]:.3g}, while {metric} fell from "
                    f"{peak[metric]:.3g} to {now[metric]:.3g}. Raise kl.coef, train for fewer "
                    f"steps, or keep the judge's best step with checkpoint.best={metric}."
                )
        return None

    def _change(self, since: Row, rows: list[Row], name: str, comparisons: int = 1) -> str | None:
        """Return the verdict of `rows` against an earlier evaluation, if it was scored alike."""
        earlier = stored_rows(self._run, since["step"], self._config)
        if not earlier or not is_same(
            earlier[0]["scored_by"].get(name), rows[0]["scored_by"][name]
        ):
            return None
        found = paired_difference(*Pairing([earlier], [rows]).scores(name), comparisons=comparisons)
        return found.verdict if found else None
