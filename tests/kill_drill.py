"""Kill a run again and again, then compare it with one that was left alone.

Usage: python -m tests.kill_drill [KILLS]
"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path

from tests import conftest  # noqa: F401  (It keeps the processes offline.)
from tests.helpers import launching, tiny
from tests.helpers.launching import TRAIN
from tests.helpers.running import Run

OPTIONS = [
    "kl.coef=0.1",
    "kl.target=0.05",
    "kl.horizon=50",
    "optim.schedule=cosine",
    "update.minibatches=2",
]


def drill(toy, folder, lora_rank, kills, seed=0):
    """Return how many kills left a half-written checkpoint. Every second one waits for a save."""
    rng = random.Random(seed)
    killed = folder / "killed"
    whole = folder / "whole"
    command = [*TRAIN, *toy, *OPTIONS, "critic.kind=separate", f"model.lora.rank={lora_rank}"]
    command += [f"run.steps={10 + 6 * kills}", "checkpoint.every=2", "eval.every=3"]

    def is_saving():
        return any(killed.glob("checkpoints/.step-*.partial"))

    inside_a_save = 0
    with launching.started([*command, f"run.dir={whole}"], forked=True) as untouched:
        for kill in range(kills):
            with launching.started([*command, f"run.dir={killed}"], forked=True) as process:
                # The clock begins when the folder has been opened.
                next(line for line in process.stdout if line.startswith("Run folder"))
                if kill % 2:
                    launching.wait_for(is_saving, process)
                    time.sleep(rng.uniform(0, 0.002))
                else:
                    time.sleep(rng.uniform(0, 0.4))
                process.kill()
                assert process.wait() == -9
                if is_saving():
                    inside_a_save += 1
        launching.run([*command, f"run.dir={killed}"], forked=True)
        launching.finish(untouched)
    Run(killed).assert_identical(Run(whole))
    (weights,) = killed.glob("final/*.safetensors")
    assert weights.read_bytes() == (whole / "final" / weights.name).read_bytes()
    return inside_a_save


if __name__ == "__main__":
    kills = int(sys.argv[1]) if sys.argv[1:] else 20
    for rank in (0, 2):
        with tempfile.TemporaryDirectory() as name:
            seed = int.from_bytes(os.urandom(2))
            inside = drill(tiny.toy_arguments(name), Path(name), rank, kills, seed)
        print(
            f"LoRA rank {rank}, seed {seed}: bit-identical after {kills} kills, "
            f"{inside} of them inside a save"
        )
