"""Train through a real vLLM server on loopback, first with LoRA and then with full weights.

Run `python -m scripts.check_vllm`. It installs vLLM into an environment of its own.
"""

import sys
import tempfile
from pathlib import Path

import rlhf
from scripts.benchmark.environments import default_device, python_for
from scripts.benchmark.vllm_sampling import serving
from scripts.benchmark.workload import Workload

FLAGS = ["--logprobs-mode=processed_logprobs", "--enable-lora", "--max-lora-rank=16"]
VARIABLES = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
LORA = {"model.lora.rank": 16, "optim.lr": 3e-4, "run.steps": 4, "eval.limit": 48}
FULL = {"run.steps": 2, "rollout.prompts": 8, "eval.every": 0}


def main(folder: Path) -> bool:
    """Run both checks, and return whether the run with LoRA learnt."""
    workload = Workload("sampling", [], steps=0, device=default_device())
    flags = list(FLAGS)
    if workload.device == "cuda":
        flags.append("--gpu-memory-utilization=0.3")
    with serving(workload, 512, python_for("vllm"), flags, VARIABLES) as (port, _):
        common = {
            "vllm.urls": [f"http://127.0.0.1:{port}"],
            "checkpoint.every": 0,
            "wandb.mode": "disabled",
        }
        metrics = rlhf.fit("quickstart", common | LORA | {"run.dir": folder / "lora"}).metrics
        before = metrics[0]["eval/accuracy"]
        after = metrics[-1]["eval/accuracy"]
        gap = max(row["policy/logprob_gap"] for row in metrics[1:])
        print(
            f"LoRA: accuracy from {before:.2f} to {after:.2f}; log-probs within {gap:.1e} of ours"
        )
        try:
            last = rlhf.fit("quickstart", common | FULL | {"run.dir": folder / "full"}).metrics[-1]
            print(f"Full weights: taken; log-probs within {last['policy/logprob_gap']:.1e} of ours")
        except rlhf.RunError as error:
            print(f"Full weights: the run was stopped. {error}")
    return bool(after > before + 0.2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        if not main(Path(name)):
            sys.exit("The run with LoRA did not learn.")
