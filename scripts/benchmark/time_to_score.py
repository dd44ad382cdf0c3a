"""Time the quickstart's task to a held-out accuracy of 0.8, here and with TRL's GRPO, on a CPU.

The clock starts with the process. Each side is evaluated after every step, and that is not counted.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from scripts.benchmark.environments import python_for

TARGET = 0.8
Command = Callable[[int, Path], list[str]]  # from a seed, and the log that it is to write


def seconds_to_target(command: Command, seed: int) -> tuple[float, list[float]]:
    """Return the time, which is infinite if the run ends first, and the accuracies on the way."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        log = Path(folder, "run", "metrics.jsonl")
        log.parent.mkdir()
        started = time.perf_counter()
        with subprocess.Popen(command(seed, log), stdout=output, stderr=output) as process:
            while True:
                has_ended = process.poll() is not None
                lines = log.read_text().split("\n")[:-1] if log.exists() else []
                rows = [json.loads(line) for line in lines]
                accuracies = [row["eval/accuracy"] for row in rows if row["step"]]
                if accuracies and accuracies[-1] >= TARGET:
                    evaluating = sum(row["perf/eval_seconds"] for row in rows)
                    seconds = time.perf_counter() - started - evaluating
                    process.kill()
                    return seconds, accuracies
                if has_ended and process.returncode:
                    output.seek(0)
                    sys.exit(output.read()[-4000:])
                if has_ended:
                    return math.inf, accuracies
                time.sleep(0.1)


def ours(overrides: list[str]) -> Command:
    # A best checkpoint at every step would be a cost of evaluating so often.
    fixed = ["+recipe=quickstart", "eval.every=1", "checkpoint.best=null", "wandb.mode=disabled"]
    start = [sys.executable, "-m", "rlhf.train", *fixed, *overrides]
    return lambda seed, log: [*start, f"run.seed={seed}", f"run.dir={log.parent}"]


def trl(rate: float) -> Command:
    start = [str(python_for("trl-grpo")), "-m", "scripts.benchmark.trl_quickstart"]
    return lambda seed, log: [*start, str(seed), str(rate), str(log)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.benchmark.time_to_score", None, __doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rates", type=float, nargs="*", default=[1e-5, 3e-5, 1e-4], help="TRL's")
    parser.add_argument(
        "--ours", nargs="*", default=[""], metavar="'key=value ...'", help="the keys of each side"
    )
    options = parser.parse_args()
    sides = {f"rlhf {keys}": ours(keys.split()) for keys in options.ours}
    sides |= {f"TRL at {rate:g}": trl(rate) for rate in options.rates}
    for label, command in sides.items():
        times = []
        for seed in options.seeds:
            seconds, accuracies = seconds_to_target(command, seed)
            times.append(seconds)
            curve = ", ".join(f"{accuracy:.2f}" for accuracy in accuracies)
            print(f"{label}, seed {seed}: {seconds:.1f} s; accuracy by step {curve}", flush=True)
        print(f"{label}: median {median(times):.1f} s", flush=True)


if __name__ == "__main__":
    main()
