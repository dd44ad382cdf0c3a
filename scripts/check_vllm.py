"""Train a tiny model through real vLLM servers on loopback.

Run `python -m scripts.check_vllm [PYTHON]`. Without the interpreter of an environment that has
vLLM, it installs one of its own.
"""

import math
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import rlhf
from rlhf.checkpoint.logs import read_log
from scripts.benchmark.environments import default_device, python_for
from scripts.benchmark.vllm_sampling import serving
from scripts.benchmark.workload import Workload
from scripts.check_colocated import write_recipe

VARIABLES = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
LORA = {"model.lora.rank": 16, "optim.lr": 3e-3}
STOP = ["<1>", "<2>", "<3>", "<4>", "e"]  # The server takes four, and only the fifth occurs.

Keys = dict[str, Any]
Finding = tuple[bool, str]  # whether a check has passed, and what it found


@contextmanager
def server(folder: Path, python: Path, *flags: str) -> Iterator[str]:
    """Serve the folder's model, and yield the address."""
    flags, variables = (*flags, "--logprobs-mode=processed_logprobs"), VARIABLES
    if default_device() == "cuda":
        flags += ("--gpu-memory-utilization=0.3",)
    else:  # Compiling would take far longer than the runs.
        variables = variables | {"TORCH_COMPILE_DISABLE": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}
    workload = Workload("sampling", [], str(folder / "model"), default_device(), steps=0)
    with serving(workload, 128, python, flags, variables) as (port, _):
        yield f"http://127.0.0.1:{port}"


def train(folder: Path, name: str, keys: Keys) -> list[Keys]:
    common = {"algorithm": "grpo", "run.dir": folder / name, "run.steps": 1, "vllm.retries": 2}
    return rlhf.fit(folder / "recipe.yaml", common | keys).metrics


def learning(folder: Path, name: str, keys: Keys) -> Finding:
    metrics = train(folder, name, keys | {"run.steps": 6})
    before, after = metrics[0]["reward/mean"], metrics[-1]["reward/mean"]
    gap = max(row["policy/logprob_gap"] for row in metrics)
    found = f"{name}: reward from {before:.2f} to {after:.2f}; log-probs within {gap:.1e} of ours"
    return after > before + 0.3, found


def check_adapters(folder: Path, url: str) -> Iterator[Finding]:
    served = LORA | {"vllm.urls": [url]}
    # A server outside development mode hides its settings, and so refuses only the first load.
    hidden = patch("rlhf.run.vllm._check_settings")
    for name, context in (("At the start", nullcontext()), ("At the first load", hidden)):
        start, message = time.monotonic(), "a rank of 32 was taken"
        try:
            with context:
                train(folder, name, served | {"model.lora.rank": 32})
        except rlhf.UserError as error:
            message = " ".join(str(error).split())
        seconds = time.monotonic() - start
        is_named = "--max-lora-rank 32" in message and seconds < 60
        yield is_named, f"{name}, after {seconds:.0f} s: {message}"

    train(folder, "stop", served | {"rollout.stop": STOP})
    samples = list(read_log(folder / "stop/samples.jsonl"))
    stopped = sum(sample["ending"] == "stop" for sample in samples)
    ran_on = any(STOP[-1] in sample["response"].split()[:-1] for sample in samples)
    yield stopped > 0 and not ran_on, f"The fifth stop string ended {stopped} of {len(samples)}"
    yield learning(folder, "LoRA", served)


def check_whole_models(folder: Path, url: str) -> Iterator[Finding]:
    # The model that has just learnt is the student, since a copy of its teacher would give 0.
    distill = {"algorithm": "distill", "rollout.temperature": 1}
    distill |= {"model.name": folder / "LoRA/final", "teacher.name": folder / "model"}
    local = train(folder, "local", distill)[-1]["teacher/kl"]
    remote = train(folder, "remote", distill | {"teacher.url": url})[-1]["teacher/kl"]
    tolerance = 1e-3 if default_device() == "cpu" else 0.1
    agrees = local > 0.01 and math.isclose(local, remote, rel_tol=tolerance)
    yield agrees, f"teacher/kl is {remote:.5f} with a served teacher, {local:.5f} with a local one"
    yield learning(folder, "Full weights", {"vllm.urls": [url]})


def main(folder: Path, python: Path) -> bool:
    """Run the checks, and return whether all have passed."""
    write_recipe(folder, {}, ties_head=False)  # On a CPU, vLLM never reloads a tied head.
    with server(folder, python, "--enable-lora", "--max-lora-rank=16") as url:
        findings = list(check_adapters(folder, url))
    with server(folder, python) as url:  # With --enable-lora, the CPU build dies scoring prompts.
        findings += check_whole_models(folder, url)
    for has_passed, found in findings:
        print("passed" if has_passed else "FAILED", found)
    return all(has_passed for has_passed, _ in findings)


if __name__ == "__main__":
    # Exiting unwinds the stack, so that the server is stopped too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with tempfile.TemporaryDirectory() as name:
        sys.exit(not main(Path(name), Path(sys.argv[1]) if sys.argv[1:] else python_for("vllm")))
