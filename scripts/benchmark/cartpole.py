"""`cartpole_ppo` beside Stable-Baselines3's PPO with the same settings: python -m scripts.benchmark.cartpole [SEEDS]"""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from rlhf.checkpoint.run_folder import read_log
from rlhf.config.loader import load_config
from scripts.benchmark.environments import python_for


def timed(command: list[str]) -> tuple[str, float]:
    started = time.perf_counter()
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True
    ).stdout, time.perf_counter() - started


def main(seeds: int) -> None:
    peer = python_for("sb3", "cpu")
    print(
        "| Seed | Environment steps | rlhf: return | seconds | Stable-Baselines3: return | seconds |\n"
        + "|---" * 6
        + "|"
    )
    for seed in range(seeds):
        arguments = [
            "+recipe=cartpole_ppo",
            f"run.seed={seed}",
            "hardware=cpu",
            "wandb.mode=disabled",
        ]
        with tempfile.TemporaryDirectory() as folder:
            _, ours = timed([sys.executable, "-m", "rlhf.train", *arguments, f"run.dir={folder}"])
            *_, last = read_log(Path(folder, "metrics.jsonl"))
        printed, theirs = timed(
            [
                str(peer),
                "-m",
                "scripts.benchmark.sb3_ppo",
                json.dumps(asdict(load_config(arguments))),
            ]
        )
        cells = (seed, last["rollout/env_steps"], last["eval/reward"], ours, float(printed), theirs)
        print(f"| {' | '.join(f'{cell:,.0f}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
