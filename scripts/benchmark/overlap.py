"""Steps a second with and without running ahead, when the reward waits as long as an update takes.

python -m scripts.benchmark.overlap [key=value ...]
"""

import sys
import tempfile
import time
from statistics import fmean
from typing import Any

import rlhf
from scripts.benchmark.workload import checksum_reward

ROUNDS, WARM_UP, TIMED = 2, 4, 8  # the first steps fill the buffer and grow the heap


def run(
    staleness: int, reward_seconds: float, steps: int, overrides: dict[str, Any]
) -> list[dict[str, Any]]:
    def slow_reward(completion_ids: list[list[int]]) -> list[float]:
        time.sleep(reward_seconds)  # as for a judge or a sandbox elsewhere
        return checksum_reward(completion_ids)

    with tempfile.TemporaryDirectory() as folder:
        keys = {
            "run.dir": folder,
            "run.steps": steps,
            "rollout.max_staleness": staleness,
            "wandb.mode": "disabled",
        }
        keys |= {"eval.every": 0, "checkpoint.every": 0}
        return rlhf.fit("sentiment_ppo", keys | overrides, reward=slow_reward).metrics


def main(overrides: dict[str, Any]) -> None:
    update = fmean(row["perf/update_seconds"] for row in run(0, 0, 6, overrides)[2:])
    timed: dict[int, list[dict[str, Any]]] = {0: [], 2: []}
    for n in [*timed] * ROUNDS:
        # The last steps of a run that samples ahead have no sampling beside them, and are left out.
        timed[n] += run(n, update, WARM_UP + TIMED + n, overrides)[WARM_UP : WARM_UP + TIMED]
    seconds = {n: fmean(row["perf/step_seconds"] for row in rows) for n, rows in timed.items()}
    print(f"\nAn update, and so the reward, takes {update:.2f} s.")
    for staleness, step in seconds.items():
        print(f"rollout.max_staleness={staleness}: {step:.2f} s a step, {seconds[0] / step:.2f}x")
    print(
        f"Hiding the wait, and nothing else, would give {seconds[0] / (seconds[0] - update):.2f}x"
    )


if __name__ == "__main__":
    main(dict(argument.split("=", 1) for argument in sys.argv[1:]))
