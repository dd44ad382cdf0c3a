"""Distil the trained quickstart model into the untrained one, without a reward, beside GRPO.

Run `OMP_NUM_THREADS=1 python -m scripts.check_distillation RUN [key=value ...]`, where RUN is the
folder of a finished quickstart. Each student samples 32 responses a step, and stops once it has 80%
of the teacher's gain in held-out accuracy.
"""

import argparse
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml

import rlhf
from rlhf.checkpoint.formats import checkpoint_path
from rlhf.checkpoint.logs import read_log
from rlhf.config.loader import compose_config
from rlhf.run.plan import open_evaluator
from rlhf.run.settle import join_ranks

SHARE_OF_GAIN = 0.8
COMMON = {
    "run.steps": 8,
    "eval.every": 0,
    "checkpoint.every": 1,
    "checkpoint.keep": 1,
    "wandb.mode": "disabled",
}


def methods(teacher: Path) -> dict[str, dict[str, Any]]:
    """Return the options of each way to train the student."""
    distill = {
        "algorithm": "distill",
        "teacher.name": str(teacher),
        "reward.function": None,
        "rollout.prompts": 8,
    }
    return {
        "sampled": distill,
        "full": distill | {"teacher.form": "full"},
        "grpo": {"algorithm": "grpo", "rollout.prompts": 4},
    }


def accuracy(model: Path) -> float:
    """Score a model with the recipe's own reward, which a distilled student never sees."""
    config = compose_config({"recipe": "quickstart", "model.name": str(model)})
    with open_evaluator(*join_ranks(config)) as evaluator:
        metrics, _ = evaluator.evaluate()
    return metrics["eval/accuracy"]


def train(run: Path, options: dict[str, Any], start: float, gain: float) -> list[str]:
    """Train until the target is reached, and return a row of the table for each step."""
    rows = []
    seconds = 0.0

    def score_step(metrics: dict[str, Any]) -> None:
        nonlocal seconds
        seconds += metrics["perf/step_seconds"]
        score = accuracy(checkpoint_path(run, metrics["step"]))
        share = (score - start) / gain
        responses = metrics["rollout/responses"]
        rows.append(f"| {run.name} | {responses} | {seconds:.0f} | {score:.2f} | {share:.0%} |")
        print(rows[-1], flush=True)
        if share >= SHARE_OF_GAIN:
            raise rlhf.StopTraining("It has reached the target.")

    # The CPU's clock does not count the time that other processes take.
    with patch("time.perf_counter", time.process_time):
        folder = {"run.dir": str(run), "run.resume": "never"}
        rlhf.fit("quickstart", COMMON | options | folder, on_step=score_step)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.check_distillation", description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a finished quickstart")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--methods", nargs="+", default=["sampled", "full", "grpo"])
    parser.add_argument("--output", type=Path, default=Path("runs/distillation"))
    options = parser.parse_args()
    pairs = (override.split("=", 1) for override in options.overrides)
    overrides = {key: yaml.safe_load(value) for key, value in pairs}

    first, *_, last = read_log(options.run / "metrics.jsonl")
    start = first["eval/accuracy"]
    gain = last["eval/accuracy"] - start
    rows = []
    for name in options.methods:
        settings = methods(options.run / "final")[name] | overrides
        rows += train(options.output / name, settings, start, gain)

    print(f"\nThe teacher went from an accuracy of {start:.2f} to {start + gain:.2f}.\n")
    print("| Method | Responses | CPU seconds | Accuracy | Share of the teacher's gain |")
    print("|---|---|---|---|---|")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
