"""Say whether a reward model knows more than the length of a response."""

import math
from collections.abc import Mapping
from pathlib import Path

from scipy import stats

from rlhf.checkpoint.formats import is_checkpoint, read_checkpoint
from rlhf.checkpoint.logs import METRICS, Row, read_log
from rlhf.checkpoint.run_folder import export_step, read_run_id

_LEAD = "eval/lead_over_length"
_Z = 1.96


def reward_model_lines(metrics: Mapping[str, float]) -> list[str]:
    """Return what an evaluation says of a reward model, or nothing if it is of another kind."""
    if metrics.get(_LEAD) is None:
        return []
    low, high = _accuracy_interval(metrics)
    longer = metrics["eval/longer_wins"]
    rule = f'"the {"longer" if longer >= 0.5 else "shorter"} one wins"'
    lead, margin = metrics[_LEAD], _lead_margin(metrics)
    interval = f"{lead - margin:+.2f} to {lead + margin:+.2f}" if margin < math.inf else "unknown"
    figures = f"{lead:+.2f} (95% interval {interval})"
    verdict = f"The reward model beats that length baseline, by {figures}."
    if not beats_length(metrics):
        verdict = (
            f"The reward model is no better than that length baseline, as far as these pairs show: "
            f"{figures}. Do not train a policy on it yet. Give it more pairs, or a larger model."
        )
    return [
        f"The reward model ranks {metrics['eval/accuracy']:.2f} of {metrics['eval/examples']:,} "
        f"held-out pairs right (95% interval {low:.2f} to {high:.2f}), where {rule} gets "
        f"{max(longer, 1 - longer):.2f}.",
        verdict,
        f"Its correlation with length is {metrics['eval/length_correlation']:+.2f}. Its mean "
        f"confidence is {metrics['eval/confidence']:.2f}, with a calibration error of "
        f"{metrics['eval/calibration_error']:.2f}.",
    ]


def beats_length(metrics: Mapping[str, float]) -> bool:
    """Whether the model clearly ranks more pairs right than the better of two rules by length."""
    return metrics[_LEAD] > _lead_margin(metrics)


def _lead_margin(metrics: Mapping[str, float]) -> float:
    prompts = metrics["eval/prompts"]
    if prompts < 2:
        return math.inf
    # A few pairs may all agree by chance, and then show no spread.
    error = max(metrics[f"{_LEAD}_stderr"], 1 / prompts)
    return float(stats.t.ppf(0.975, prompts - 1) * error)


def _accuracy_interval(metrics: Mapping[str, float]) -> tuple[float, float]:
    """Return Wilson's interval, for as many independent pairs as would give the same error."""
    accuracy, error = metrics["eval/accuracy"], metrics.get("eval/accuracy_stderr")
    variance = accuracy * (1 - accuracy)
    count = min(variance / error**2, metrics["eval/examples"]) if error else metrics["eval/prompts"]
    weight = _Z**2 / count
    middle = (accuracy + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * variance + weight**2 / 4) / (1 + weight)
    return middle - margin, middle + margin


def evaluation_at(run: Path, step: int | None) -> Row:
    """Return the metrics that a run logged for a step, which are empty if it logged none."""
    rows = read_log(run / METRICS, from_step=step or 0)
    return next((row for row in rows if row["step"] == step), {})


def origin(model: str) -> tuple[Path, int | None] | None:
    """Return the run and the step of a `final/` or a checkpoint that still lies in its run."""
    path = Path(model).resolve()
    if path.name == "final" and read_run_id(path.parent) is not None:
        return path.parent, export_step(path.parent)
    if is_checkpoint(path) and read_run_id(path.parent.parent) is not None:
        return path.parent.parent, read_checkpoint(path).step
    return None


def shortfall(model: str) -> str | None:
    """Return a warning if a reward model's own run found it no better than length."""
    found = origin(model)
    metrics = evaluation_at(*found) if found else {}
    if metrics.get(_LEAD) is None or beats_length(metrics):
        return None
    return (
        f"In its own run, {model} ranked held-out pairs no better than their lengths do. A higher "
        "score from it need not mean a better response."
    )
