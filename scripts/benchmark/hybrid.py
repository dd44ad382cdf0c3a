"""GRPO on a small model of Qwen3.5's shape, with prompts of unequal length, by CPU time.

Run `python -m scripts.benchmark.hybrid`. Every side has one thread.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

from scripts.benchmark import random_inputs
from scripts.benchmark.environments import python_for
from scripts.benchmark.tables import matmul_rate, print_comparison
from scripts.benchmark.workload import ALLOCATOR, Result, Workload

ROOT = Path(__file__).resolve().parents[2]
# Qwen3.5-0.8B at half its width, with its heads' sizes and one of its six blocks of four layers.
LIKE_QWEN3_5 = {
    "vocab_size": 16384,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
}


class Shape(NamedTuple):
    """The work of the one step that is timed."""

    questions: list[str]
    samples: int
    max_new_tokens: int


def long_questions(count: int) -> list[str]:
    rng = random.Random(0)
    return [
        " ".join(str(rng.randrange(1000)) for _ in range(length))
        for length in rng.sample(range(200, 401), count)
    ]


SHAPES = {
    "short prompts": Shape(random_inputs.questions(8), samples=4, max_new_tokens=64),
    "long prompts": Shape(long_questions(4), samples=8, max_new_tokens=32),
}


def save_model(folder: Path) -> str:
    """Save the model with random weights, so that nearly all responses run to the limit."""
    random_inputs.save_tokenizer(folder, LIKE_QWEN3_5["vocab_size"])
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = Qwen3_5TextConfig(**LIKE_QWEN3_5, **ids, tie_word_embeddings=True)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def make_workload(shape: Shape, model: str) -> Workload:
    return Workload(
        "grpo",
        shape.questions,
        model,
        prompts_per_step=len(shape.questions),
        samples=shape.samples,
        max_new_tokens=shape.max_new_tokens,
        steps=1,
        overrides=["update.microbatch_tokens=4096"],
    )


def run(python: Path, checkout: Path, worker: str, workload: Workload) -> Result:
    """Run a worker of a checkout in a process of its own, with our allocator settings."""
    clock = Path(__file__).with_name("cpu_clock.py")
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/workload.json", f"{folder}/result.json"]
        workload.save(files[0])
        command = [str(python), str(clock), f"scripts.benchmark.{worker}", *files]
        variables = os.environ | ALLOCATOR | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=checkout, env=variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{done.stderr[-4000:]}\n{worker} failed in {checkout}.")
        return Result.load(files[1])


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.benchmark.hybrid", description=__doc__)
    parser.add_argument("--against", type=Path, help="a checkout of another version to time too")
    parser.add_argument("--no-peers", action="store_true", help="leave out TRL")
    options = parser.parse_args()

    python = Path(sys.executable)
    sides = {}
    if options.against:
        sides[f"rlhf in {options.against}"] = (python, options.against, "ours")
    if not options.no_peers:
        sides["TRL"] = (python_for("trl-grpo", "cpu"), ROOT, "trl_grpo")
    sides["rlhf"] = (python, ROOT, "ours")

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder))
        for title, shape in SHAPES.items():
            workload = make_workload(shape, model)
            results = {label: run(*side, workload) for label, side in sides.items()}
            results["rlhf"].rate = matmul_rate(workload)
            print_comparison(title, results)


if __name__ == "__main__":
    main()
