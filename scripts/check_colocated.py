"""Train a tiny model through a real vLLM engine in the trainer's process.

Run `python -m scripts.check_colocated [RANKS]`. It installs vLLM into an environment of its own, in
which the trainer then runs. Several ranks are sharded.
"""

import json
import os
import site
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from scripts.benchmark.environments import default_device, python_for
from scripts.benchmark.vllm_sampling import LOCAL_ONLY
from tests.helpers import tiny

ROOT = Path(__file__).resolve().parents[1]
STEPS = 12
# The packages of vLLM's environment come first, and those that it lacks are taken from ours.
TRAINER = (
    "import sys; sys.path += {paths!r}; from rlhf import train; sys.exit(train.main(sys.argv[1:]))"
)


def write_recipe(folder: Path, vllm: dict[str, Any], ties_head: bool) -> Path:
    """Write a task in which the policy is paid for saying `a`."""
    config = LlamaConfig(
        vocab_size=tiny.VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128,
        initializer_range=0.05,
        tie_word_embeddings=ties_head,
        bos_token_id=tiny.BOS,
        eos_token_id=tiny.EOS,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    tiny.make_tokenizer().save_pretrained(folder / "model")
    recipe = {
        "model": {"name": str(folder / "model")},
        "data": {"path": tiny.write_rows(folder / "rows.jsonl", tiny.toy_rows())},
        "reward": {"function": "tests.helpers.tiny:share_of_a"},
        "run": {"steps": STEPS, "dir": str(folder / "run")},
        "rollout": {"prompts": 4, "samples": 8, "max_new_tokens": 8, "temperature": 0.8},
        "optim": {"lr": 1e-3},
        "eval": {"every": 0},
        "vllm": vllm,
        "wandb": {"mode": "disabled"},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def main(folder: Path, ranks: int) -> bool:
    """Train, and return whether the run learnt. It stops by itself if a sync fails its check."""
    python = str(python_for("vllm"))
    program = TRAINER.format(paths=[str(ROOT), *site.getsitepackages()])
    engine_args = {}
    if default_device() == "cpu":
        engine_args = {"enforce_eager": True, "kv_cache_memory_bytes": 2**26}
    recipe = write_recipe(folder, {"colocate": True, "engine_args": engine_args}, ties_head=True)
    command = [python, "-c", program, f"+recipe={recipe}", "algorithm=grpo"]
    if ranks > 1:
        launcher = [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", "--no-python"]
        command = [*launcher, *command, "parallel.mode=fsdp2"]
    environment = os.environ | LOCAL_ONLY | {"VLLM_LOGGING_LEVEL": "ERROR"}
    if default_device() == "cpu":
        environment["TORCH_COMPILE_DISABLE"] = "1"  # compiling would take far longer than the run
    subprocess.run(command, env=environment, check=True)

    lines = (folder / "run/metrics.jsonl").read_text().splitlines()
    metrics = [json.loads(line) for line in lines]
    before = metrics[0]["reward/mean"]
    after = metrics[-1]["reward/mean"]
    gap = max(row["policy/logprob_gap"] for row in metrics)
    print(
        f"{ranks} rank(s), {STEPS} steps: reward from {before:.2f} to {after:.2f}; the engine's "
        f"log-probs were within {gap:.1e} of ours at every step"
    )
    return bool(after > before + 0.3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        if not main(Path(name), int(sys.argv[1]) if sys.argv[1:] else 1):
            sys.exit("The run did not learn.")
