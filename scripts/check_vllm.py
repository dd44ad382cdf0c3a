"""Check our client against a real vLLM server on loopback.

Run `python -m scripts.check_vllm [PYTHON]`. Without the interpreter of an environment that has
vLLM, it installs one of its own.
"""

import json
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import rlhf
from rlhf.checkpoint.logs import read_log
from scripts.benchmark.environments import default_device, python_for
from scripts.benchmark.vllm_sampling import request, serving
from scripts.benchmark.workload import Workload

FLAGS = ["--logprobs-mode=processed_logprobs", "--enable-lora", "--max-lora-rank=16"]
VARIABLES = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
LORA = {"model.lora.rank": 16, "optim.lr": 3e-4}
BRIEF = {"run.steps": 1, "rollout.prompts": 8, "eval.every": 0}
STOP = ["<1>", "<2>", "<3>", "<4>", " is"]  # The server takes four, and only the fifth occurs.


def checks(folder: Path, port: int) -> Iterator[tuple[bool, str]]:
    """Yield whether each check has passed, and what it found."""
    url = f"http://127.0.0.1:{port}"
    served = {"vllm.urls": [url]}

    def train(name: str, keys: dict[str, Any]) -> list[dict[str, Any]]:
        common = {"run.dir": folder / name, "checkpoint.every": 0, "wandb.mode": "disabled"}
        return rlhf.fit("quickstart", common | keys).metrics

    def refusal(name: str, keys: dict[str, Any]) -> str:
        try:
            train(name, keys)
        except rlhf.UserError as error:
            return str(error)
        return ""

    # A server outside development mode hides its settings, and so refuses only the first load.
    hidden = patch("rlhf.run.vllm._check_settings")
    for name, context in (("At the start", nullcontext()), ("At the first load", hidden)):
        start = time.monotonic()
        with context:
            message = refusal(name, served | BRIEF | {"model.lora.rank": 32})
        seconds = time.monotonic() - start
        is_named = "--max-lora-rank 32" in message and seconds < 60
        yield is_named, f"{name}, after {seconds:.0f} s: {message}"

    train("stop", served | LORA | BRIEF | {"rollout.stop": STOP})
    samples = list(read_log(folder / "stop/samples.jsonl"))
    stopped = sum(sample["ending"] == "stop" for sample in samples)
    ran_on = any(STOP[-1] + " " in sample["response"] for sample in samples)
    yield stopped > 0 and not ran_on, f"The fifth stop string ended {stopped} of {len(samples)}"

    metrics = train("lora", served | LORA | {"run.steps": 4, "eval.limit": 48})
    before, after = metrics[0]["eval/accuracy"], metrics[-1]["eval/accuracy"]
    gap = max(row["policy/logprob_gap"] for row in metrics[1:])
    found = f"LoRA: accuracy from {before:.2f} to {after:.2f}; log-probs within {gap:.1e} of ours"
    yield after > before + 0.2, found

    # The model that has just learnt is the student, since a copy of its teacher would give 0.
    base = json.loads(request(port, "/v1/models"))["data"][0]["id"]
    distill = LORA | BRIEF | {"algorithm": "distill", "rollout.temperature": 1}
    distill |= {"model.name": folder / "lora/final", "teacher.name": base}
    local = train("local", distill)[-1]["teacher/kl"]
    remote = train("remote", distill | {"teacher.url": url})[-1]["teacher/kl"]
    tolerance = 1e-3 if default_device() == "cpu" else 0.1
    agrees = local > 0.01 and math.isclose(local, remote, rel_tol=tolerance)
    yield agrees, f"teacher/kl is {remote:.5f} with a served teacher, {local:.5f} with a local one"

    # This comes last, since it changes the server's model.
    message = refusal("full", served | BRIEF | {"run.steps": 2})
    is_known = default_device() == "cpu" and "tied output head" in message
    yield is_known or not message, f"Full weights: {f'stopped. {message}' if message else 'taken'}"


def main() -> None:
    python = Path(sys.argv[1]) if sys.argv[1:] else python_for("vllm")
    workload = Workload("sampling", [], steps=0, device=default_device())
    flags = FLAGS + ["--gpu-memory-utilization=0.3"] * (workload.device == "cuda")
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(workload, 512, python, flags, VARIABLES) as (port, _),
    ):
        results = list(checks(Path(folder), port))
    for has_passed, found in results:
        print("passed" if has_passed else "FAILED", found)
    sys.exit(not all(has_passed for has_passed, _ in results))


if __name__ == "__main__":
    main()
