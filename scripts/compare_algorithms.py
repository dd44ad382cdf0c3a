"""Train every algorithm on the quickstart task with equally many sampled responses, then tabulate and plot.

python -m scripts.compare_algorithms [--seeds N] [key=value ...]. Repeating it goes on where it stopped.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from rlhf.checkpoint.run_folder import read_log
from rlhf.config.loader import load_config
from rlhf.config.recipes import algorithm_files

Rows = list[dict[str, Any]]
RESPONSES_A_STEP = 32


def train(name: str, seed: int, folder: Path, responses: int, overrides: list[str]) -> Rows:
    arguments = ["+recipe=quickstart", f"algorithm={name}", *overrides]
    arguments += [
        f"rollout.prompts={RESPONSES_A_STEP // load_config(arguments).rollout.samples}",
        f"run.steps={responses // RESPONSES_A_STEP}",
        f"run.max_responses={responses}",
        f"run.seed={seed}",
        f"run.dir={folder}",
        f"eval.every={responses}",
        "kl.measure=true",
        "checkpoint.every=0",
    ]
    if not (folder / "final").exists():
        with tempfile.TemporaryDirectory() as cache:  # empty, so that A*-PO's first stage is timed
            command = [sys.executable, "-m", "rlhf.train", *arguments]
            subprocess.run(command, check=True, env=os.environ | {"RLHF_CACHE_DIR": cache})
    return list(read_log(folder / "metrics.jsonl"))


def summary(rows: Rows) -> dict[str, float]:
    return {
        "Accuracy at step 0": rows[0]["eval/accuracy"],
        "Accuracy at the end": rows[-1]["eval/accuracy"],
        "KL (nats)": fmean(row["kl/ref"] for row in rows[1:][-2:]),
        "Responses": rows[-1]["rollout/responses"],
        "Seconds": sum(
            row.get("perf/step_seconds", 0) + row.get("perf/vstar_seconds", 0) for row in rows
        ),
        "Peak memory (GB)": rows[-1]["perf/peak_memory_gb"],
    }


def table(means: dict[str, dict[str, float]]) -> str:
    columns = list(next(iter(means.values())))
    lines = [["Algorithm", *columns], ["---"] * (len(columns) + 1)]
    lines += [
        [f"`{name}`", *(f"{x:.0f}" if x >= 20 else f"{x:.2f}" for x in row.values())]
        for name, row in means.items()
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(means: dict[str, dict[str, float]], path: Path) -> None:
    names = sorted(means, key=lambda name: means[name]["Accuracy at the end"])
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplots(1, 4, sharey=True)
    for panel, column in zip(
        panels, ("Accuracy at the end", "KL (nats)", "Seconds", "Peak memory (GB)"), strict=True
    ):
        panel.barh(names, [means[name][column] for name in names], color="#4c78a8")
        panel.set_title(column, fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].axvline(means[names[0]]["Accuracy at step 0"], color="#e45756")
    panels[0].set_xlabel("red: step 0")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.compare_algorithms", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--responses", type=int, default=128)
    parser.add_argument("--output", type=Path, default=Path("runs/comparison"))
    options = parser.parse_args()
    means = {}
    for name in algorithm_files():
        seeds = [
            summary(
                train(
                    name,
                    seed,
                    options.output / f"{name}-{seed}",
                    options.responses,
                    options.overrides,
                )
            )
            for seed in range(options.seeds)
        ]
        means[name] = {column: fmean(row[column] for row in seeds) for column in seeds[0]}
    plot(means, options.output / "comparison.png")
    print(
        f"\n{table(means)}\n\nMeans of {options.seeds} seed(s). The plot is {options.output / 'comparison.png'}"
    )


if __name__ == "__main__":
    main()
