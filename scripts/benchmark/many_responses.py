"""The CPU time of a whole step, for each response, as a step grows to 16,000 responses.

The model is so small that the time is nearly all bookkeeping, which must not grow with the step.

    python -m scripts.benchmark.many_responses
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import rlhf
from rlhf.envs import Feedback
from scripts.benchmark.random_inputs import save_model

_TINY = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_SAMPLES = 8
_HERE = "scripts.benchmark.many_responses"
_CASES: dict[str, dict[str, Any]] = {
    "one call a step": {"reward": {"function": f"{_HERE}:score_all"}},
    "one call a response": {"reward": {"function": f"{_HERE}:score_one"}},
    "two turns": {"env": {"name": f"{_HERE}:TwoTurns", "max_turn_tokens": 3}},
}


def score_all(completions: list[str]) -> list[int]:
    return [len(completion) for completion in completions]


def score_one(solution_str: str) -> int:
    return len(solution_str)


class TwoTurns:
    def reset(self, row: dict[str, Any], seed: int) -> None:
        self.turns = 0

    def step(self, reply: str) -> Feedback:
        self.turns += 1
        return Feedback("1", reward=len(reply), done=self.turns == 2)


def cpu_seconds(folder: Path, case: dict[str, Any], responses: int) -> float:
    """Return the CPU time of a run of one step."""
    recipe = {
        "hardware": "cpu",
        "model": {"name": str(folder / "model")},
        "rollout": {"prompts": responses // _SAMPLES, "samples": _SAMPLES, "max_new_tokens": 8},
        "run": {"steps": 1, "dir": tempfile.mkdtemp(dir=folder)},
        "eval": {"every": 0},
        "checkpoint": {"every": 0},
        "wandb": {"mode": "disabled"},
        **case,
    }
    path = folder / "recipe.yaml"
    path.write_text(json.dumps(recipe))
    rows = [{"prompt": f"{i % 20} {i // 20 % 20} {i // 400}"} for i in range(2000)]
    started = time.process_time()
    rlhf.fit(path, dataset=rows)
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--responses", type=int, nargs="+", default=[1600, 16000])
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))
    arguments = parser.parse_args()
    lines = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_model(folder / "model", _TINY)
        for case in arguments.cases:
            cpu_seconds(folder, _CASES[case], _SAMPLES)  # the first run imports the libraries
            start_up = cpu_seconds(folder, _CASES[case], _SAMPLES)
            for responses in arguments.responses:
                seconds = cpu_seconds(folder, _CASES[case], responses) - start_up
                lines.append(f"| {case} | {responses} | {1000 * seconds / responses:.2f} |")
    print("| Reward | Responses a step | CPU ms a response |\n|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    main()
