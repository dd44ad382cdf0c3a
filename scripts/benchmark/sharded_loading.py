"""Each rank's peak host memory while it loads a model with LoRA, alone and on sharded ranks.

Usage: python -m scripts.benchmark.sharded_loading [MODEL [RANKS]]

On a CPU a rank's shards are in host memory too, so they count here. On a GPU they would not.
"""

import json
import os
import subprocess
import sys
from typing import Any

from scripts.benchmark.workload import peak_resident_bytes

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_MODULE = ["-m", "scripts.benchmark.sharded_loading"]


def load(model: str, mode: str) -> None:
    """Load the policy as a run does, and print its fingerprint and each rank's peak."""
    from rlhf.config.loader import load_config
    from rlhf.models.loading.loader import ModelLoader
    from rlhf.models.loading.pretrained import Pretrained
    from rlhf.run.settle import join_ranks

    overrides = [f"model.name={model}", "model.lora.rank=16", f"parallel.mode={mode}"]
    config, world = join_ranks(load_config(["+recipe=quickstart", "hardware=cpu", *overrides]))
    policy = ModelLoader.of(config, world).load_policy(
        Pretrained(model, "model.name"), 1.0, with_reference=True
    )
    peaks = world.gather(peak_resident_bytes(os.getpid()))
    if world.is_main:
        print(json.dumps({"fingerprint": policy.fingerprint, "peaks": peaks}))
    world.close()


def measure(*arguments: str) -> dict[str, Any]:
    output = subprocess.check_output([sys.executable, *arguments], text=True)
    return dict(json.loads(output.splitlines()[-1]))


def main(model: str = MODEL, ranks: str = "4") -> None:
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    alone = measure(*_MODULE, "--load", model, "ddp")
    sharded = measure(*launcher, *_MODULE, "--load", model, "fsdp2")
    peaks = ", ".join(f"{peak / 1e9:.2f}" for peak in sharded["peaks"])
    print(f"Alone: {alone['peaks'][0] / 1e9:.2f} GB, fingerprint {alone['fingerprint']}")
    print(f"{ranks} sharded ranks: {peaks} GB, fingerprint {sharded['fingerprint']}")
    print(f"The largest is {max(sharded['peaks']) / alone['peaks'][0]:.2f} of the first.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--load"]:
        load(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
