"""Kill a run again and again, then compare it with one that was left alone.

Usage: python -m tests.kill_drill [KILLS [RANKS]]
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


def drill(toy, folder, lora_rank, kills, seed=0, ranks=1):
    """Return how many kills left a half-written checkpoint. Every second one waits for a save.

    Several ranks are sharded and save in the background, and a kill hits any one of them.
    """
    rng = random.Random(seed)
    killed = folder / "killed"
    whole = folder / "whole"
    command = [*TRAIN, *toy, *OPTIONS, "critic.kind=separate", f"model.lora.rank={lora_rank}"]
    if ranks == 1:
        command += [f"run.steps={10 + 6 * kills}", "checkpoint.every=2", "eval.every=3"]
    else:
        command += [f"run.steps={4 + 2 * kills}", "checkpoint.every=1", "eval.every=7"]
        command += ["parallel.mode=fsdp2", "checkpoint.background=true"]

    def is_saving():
        return any(killed.glob("checkpoints/.step-*.partial"))

    inside_a_save = 0
    for kill in range(kills):
        with launching.ranks(ranks, [*command, f"run.dir={killed}"]) as processes:
            # The clock begins when the folder has been opened.
            next(line for line in processes[0].stdout if line.startswith("Run folder"))
            opened = time.monotonic()
            if kill % 2:
                launching.wait_for(is_saving, processes[0])
                time.sleep(rng.uniform(0, 0.002 if ranks == 1 else 0.1))
            elif ranks == 1:
                time.sleep(rng.uniform(0, 0.4))
            else:
                # The time that ranks take varies widely, so the first step sets the scale.
                launching.wait_for(is_saving, processes[0])
                time.sleep(rng.uniform(0, 0.5 * (time.monotonic() - opened)))
            victim = rng.choice(processes)
            victim.kill()
            assert victim.wait() == -9
            # The other ranks must notice, and end by themselves.
            assert all(process.wait(launching.TIMEOUT) != 0 for process in processes)
            if is_saving():
                inside_a_save += 1
    for path in (killed, whole):
        launching.run_ranks(ranks, [*command, f"run.dir={path}"])
    Run(killed).assert_identical(Run(whole))
    (weights,) = killed.glob("final/*.safetensors")
    assert weights.read_bytes() == (whole / "final" / weights.name).read_bytes()
    return inside_a_save


if __name__ == "__main__":
    kills = int(sys.argv[1]) if sys.argv[1:] else 20
    ranks = int(sys.argv[2]) if sys.argv[2:] else 1
    for lora_rank in (0, 2):
        with tempfile.TemporaryDirectory() as name:
            seed = int.from_bytes(os.urandom(2))
            inside = drill(tiny.toy_arguments(name), Path(name), lora_rank, kills, seed, ranks)
        print(
            f"{ranks} rank(s), LoRA rank {lora_rank}, seed {seed}: bit-identical after {kills} "
            f"kills, {inside} of them inside a save",
            flush=True,
        )
