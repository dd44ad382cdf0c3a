"""Measure `optim.lr=auto` against tuned rates and on a random reward, and `kl.target`.

Run `python -m scripts.compare_rates CASE [CASE ...] [--seeds N] [key=value ...]`. The keys apply to
every run, so they can shorten them. Each run's metrics are kept under `--output`, and repeating
the command goes on where it stopped.
"""

import argparse
import contextlib
import hashlib
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from rlhf import train
from rlhf.checkpoint.logs import read_log
from tests.helpers import tiny

Rows = list[dict[str, Any]]
# The middle rate is that which the tests or the recipe were tuned to, and LoRA takes more.
TUNED = {
    "tiny": (1.5e-3, 5e-3, 1.5e-2),
    "tiny_lora": (5e-3, 1.5e-2, 5e-2),
    "sentiment_ppo": (1.5e-5, 4e-5, 1.2e-4),
    "sentiment_ppo_lora": (1e-3, 3e-3, 1e-2),
    "quickstart": (3e-6, 1e-5, 3e-5),
    "quickstart_lora": (1e-4, 3e-4, 1e-3),
}
# The task on which the tests see every algorithm learn.
TINY = [
    "reward.function=tests.helpers.tiny:share_of_a",
    "run.steps=14",
    "rollout.prompts=32",
    "rollout.max_new_tokens=4",
    "update.minibatches=2",
    "eval.temperature=1",
    "eval.samples=64",
]
_NOISE = random.Random(0)


def noise(completions: list[str]) -> list[float]:
    """A reward that has nothing to do with the response."""
    return [_NOISE.random() for _ in completions]


def run(task: str, keys: list[str], output: Path) -> Rows:
    """Train, unless the output has this run already, and return its metrics."""
    digest = hashlib.sha256(json.dumps([task, keys]).encode()).hexdigest()[:12]
    file = output / f"{task}-{digest}.json"
    if not file.exists():
        start = time.process_time()
        with tempfile.TemporaryDirectory() as folder, file.with_suffix(".log").open("w") as log:
            recipe = task.removesuffix("_lora")
            arguments = (
                [*tiny.toy_arguments(folder), *TINY] if recipe == "tiny" else [f"+recipe={recipe}"]
            )
            arguments += ["model.lora.rank=16"] if task.endswith("_lora") else []
            arguments += [f"run.dir={folder}/run", "checkpoint.every=0", "checkpoint.best=null"]
            with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
                status = train.main([*arguments, "wandb.mode=disabled", "eval.every=9999", *keys])
            if status:
                raise SystemExit(f"A run failed: see {log.name}.")
            rows = list(read_log(Path(folder, "run/metrics.jsonl")))
        seconds = time.process_time() - start
        file.write_text(json.dumps({"keys": keys, "cpu_seconds": seconds, "metrics": rows}))
    return json.loads(file.read_text())["metrics"]


def compare(task: str, seeds: int, keys: list[str], output: Path) -> None:
    """Print the gain in `eval/reward` at each tuned rate and with `auto`."""
    gains: dict[float | str, list[float]] = {}
    runs: list[tuple[float | str, int]] = [("auto", seed) for seed in range(seeds)]
    runs += [(rate, 0) for rate in TUNED[task]]
    for rate, seed in runs:
        rows = run(task, [*keys, f"optim.lr={rate}", f"run.seed={seed}"], output)
        before, after = rows[0]["eval/reward"], rows[-1]["eval/reward"]
        gains.setdefault(rate, []).append(after - before)
        print(
            f"{task} lr={rate} seed={seed}: {before:.2f} to {after:.2f} "
            f"± {rows[-1]['eval/reward_stderr']:.2f}, {describe(rows[1:])}",
            flush=True,
        )
    best = max(gains[rate][0] for rate in TUNED[task])
    print(f"{task}: auto gains {fmean(gains['auto']) / best:.0%} of the best rate's", flush=True)


def describe(steps: Rows) -> str:
    """Say how a run ended, as means over its last quarter."""
    last = steps[-max(len(steps) // 4, 1) :]
    kl, entropy, explained = (
        fmean(row[name] for row in last)
        for name in ("kl/ref", "policy/entropy", "critic/explained_variance")
    )
    rates = [row["policy/lr"] for row in steps]
    return (
        f"KL {kl:.2f}, entropy {steps[0]['policy/entropy']:.2f} to {entropy:.2f}, "
        f"explained variance {explained:.2f}, rates {rates[0]:.1e}, at most {max(rates):.1e}"
    )


def main() -> None:
    cases = [*TUNED, *(f"{kind}:{task}" for kind in ("noise", "kl") for task in TUNED)]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Cases: {', '.join(cases)}")
    parser.add_argument("words", nargs="+", metavar="CASE or key=value")
    parser.add_argument("--seeds", type=int, default=3, help="the runs with `auto` of each case")
    parser.add_argument("--output", type=Path, default=Path("runs/rates"))
    options = parser.parse_intermixed_args()
    keys = [word for word in options.words if "=" in word]
    chosen = [word for word in options.words if "=" not in word]
    if unknown := set(chosen) - set(cases):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    options.output.mkdir(parents=True, exist_ok=True)

    settings = {
        "noise": [["reward.function=scripts.compare_rates:noise", "run.steps=300"]],
        "kl": [["kl.target=2", f"kl.coef={coef}"] for coef in (0.001, 1)],
    }
    for case in chosen:
        kind, _, task = case.rpartition(":")
        if not kind:
            compare(task, options.seeds, keys, options.output)
            continue
        for seed in range(options.seeds):
            for own in settings[kind]:
                common = ["optim.lr=auto", "eval.every=0", f"run.seed={seed}"]
                steps = run(task, [*common, *own, *keys], options.output)
                print(f"{case} {own[-1]} seed={seed}: {describe(steps)}", flush=True)


if __name__ == "__main__":
    main()
