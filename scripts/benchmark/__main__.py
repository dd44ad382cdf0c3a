"""Run this trainer and its peers in turn on the same work, and print their speed and memory.

Run `python -m scripts.benchmark [WORKLOAD ...]`.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from scripts.benchmark import random_inputs
from scripts.benchmark.environments import default_device, python_for
from scripts.benchmark.tables import matmul_rate, print_comparison, print_scaling
from scripts.benchmark.workload import (
    ALLOCATOR,
    Result,
    Workload,
    gsm8k_questions,
    save_reward_model,
)

WORKLOADS = ("grpo", "ppo", "sampling", "scaling", "growth", "ragged", "hybrid")
FALLBACK = re.compile("plain path|CUDA graph")  # the warnings of fast paths that step aside


@dataclass(frozen=True)
class Side:
    """One contestant: the worker module that runs a workload, and its environment."""

    label: str
    worker: str
    workload: Workload
    peer: str | None = None  # the environment that it runs in; None is ours
    variables: dict[str, str] = field(default_factory=dict)


def sides_of(name: str, base: Workload, folder: Path, with_variants: bool) -> list[Side]:
    """Return a workload's sides. The first is the one that the others are compared with."""
    if name == "scaling":
        return scaling_sides(base, folder)
    if name == "sampling":
        work = replace(base, name="sampling")
        return [
            Side("generate", "hf_generate", work),
            Side("rlhf", "ours", work),
            Side("vLLM", "vllm_sampling", work, "vllm"),
        ]
    work = base
    if name == "ppo":
        save_reward_model(base.model, folder / "reward")
        work = replace(
            base, name="ppo", prompts_per_step=32, samples=1, reward_model=str(folder / "reward")
        )
    trl = Side("TRL", f"trl_{name}", work, f"trl-{name}")
    sides = [trl, Side("rlhf", "ours", work)]
    if not with_variants:
        return sides
    if base.device == "cpu":
        sides.append(replace(trl, label="TRL, our allocator settings", variables=ALLOCATOR))
    if name == "ppo":
        shared = replace(
            work, overrides=[*work.overrides, "critic.kind=shared", "critic.name=null"]
        )
        sides.append(Side("rlhf, shared critic", "ours", shared))
    return sides


def in_bf16(side: Side) -> Side:
    """Return the same side in bf16. A peer then stores its weights so, which is its fastest."""
    return replace(side, label=f"{side.label}, bf16", workload=replace(side.workload, is_bf16=True))


def scaling_sides(base: Workload, folder: Path) -> list[Side]:
    """Return runs of ours with ever more prompts, and with ever larger microbatches."""
    short = replace(base, max_new_tokens=32)
    model = random_inputs.save_model(folder / "wide", random_inputs.WIDE_VOCABULARY)
    long = replace(
        base,
        model=model,
        questions=random_inputs.questions(8),
        samples=2,
        max_new_tokens=2048,
        steps=1,
    )
    sides = []
    for prompts in (2, 20):
        sides.append(Side(f"{prompts} prompts", "ours", replace(short, prompts_per_step=prompts)))
    for prompts, tokens in ((2, 2304), (8, 2304), (8, 18432)):
        label = f"{2 * prompts} responses of 2,048 tokens, microbatch {tokens}"
        overrides = [f"update.microbatch_tokens={tokens}"]
        work = replace(long, prompts_per_step=prompts, overrides=overrides)
        sides.append(Side(label, "ours", work))
    return sides


def run(side: Side, folder: Path) -> Result:
    """Run one side in a process of its own."""
    print(f"{side.workload.name}: {side.label}", file=sys.stderr, flush=True)
    side.workload.save(folder / "workload.json")
    python = python_for(side.peer, side.workload.device) if side.peer else sys.executable
    command = [
        str(python),
        "-m",
        f"scripts.benchmark.{side.worker}",
        f"{folder}/workload.json",
        f"{folder}/result.json",
    ]
    done = subprocess.run(command, env=os.environ | side.variables, capture_output=True, text=True)
    if done.returncode:
        output = done.stdout[-4000:] + done.stderr[-4000:]
        sys.exit(f"{output}\n{side.label} failed. --no-peers leaves the peers out.")
    result = Result.load(folder / "result.json")
    result.warnings = [line for line in done.stderr.splitlines() if FALLBACK.search(line)]
    return result


def base_workload(is_random: bool, overrides: list[str], folder: Path) -> Workload:
    """Return the GRPO workload for this machine, from which the others are derived."""
    if is_random:
        model = random_inputs.save_model(folder / "policy", random_inputs.LIKE_SMOLLM2)
        workload = Workload("grpo", random_inputs.questions(80), model)
    else:
        workload = Workload("grpo", gsm8k_questions(80))
    device = default_device()
    # On a CPU a smaller microbatch costs little time and saves much memory.
    microbatch_tokens = 8192 if device == "cuda" else 512
    overrides = [f"update.microbatch_tokens={microbatch_tokens}", *overrides]
    return replace(workload, device=device, overrides=overrides)


def compare(title: str, sides: list[Side], rounds: int, folder: Path) -> None:
    """Run the sides in turn, and print their table."""
    # The peers are installed first, so that nothing runs beside a timing.
    for side in sides:
        if side.peer:
            python_for(side.peer, side.workload.device)
    results = {side.label: Result() for side in sides}
    for side in sides * rounds:
        result = results[side.label]
        result.rate = max(result.rate, matmul_rate(side.workload))
        result.extend(run(side, folder))
    if title == "scaling":
        print_scaling(title, results)
    else:
        print_comparison(title, results)


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.benchmark", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default: all"
    )
    parser.add_argument("--rounds", type=int, default=1, help="times that each side takes its turn")
    parser.add_argument(
        "--random", action="store_true", help="a random model and prompts, with no download"
    )
    parser.add_argument(
        "--no-peers", action="store_true", help="leave out what would have to be installed"
    )
    parser.add_argument(
        "--variants",
        action="store_true",
        help="add TRL with our allocator settings, and our PPO with a shared critic",
    )
    parser.add_argument("--bf16", action="store_true", help="on a CPU, add every side in bf16")
    parser.add_argument(
        "--set", action="append", default=[], metavar="key=value", help="a config key for our side"
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"{min(unknown)} is not one of: {', '.join(WORKLOADS)}")

    workloads = list(options.workloads or WORKLOADS)
    for name in ("growth", "ragged"):  # they have no peers, and make their own model and prompts
        if name in workloads:
            subprocess.run([sys.executable, "-m", f"scripts.benchmark.{name}"], check=True)
            workloads.remove(name)
    if "hybrid" in workloads:
        flags = ["--no-peers"] if options.no_peers else []
        subprocess.run([sys.executable, "-m", "scripts.benchmark.hybrid", *flags], check=True)
        workloads.remove("hybrid")
    if not workloads:
        return

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        base = base_workload(options.random, options.set, folder)
        for workload in workloads:
            sides = sides_of(workload, base, folder, options.variants)
            if options.bf16 and base.device == "cpu":
                sides += [in_bf16(side) for side in sides]
            if options.no_peers:
                sides = [side for side in sides if side.peer is None]
            compare(workload, sides, options.rounds, folder)


if __name__ == "__main__":
    main()
