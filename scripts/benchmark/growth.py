"""Show that CPU time grows no faster than the job: python -m scripts.benchmark growth

The model is tiny and the responses short, so that the trainer's own bookkeeping would show.
"""

import itertools
import json
import random
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

import rlhf
from rlhf.config.schema import DataConfig
from rlhf.data.prompts import encode_prompts
from rlhf.data.sets import EncodedSet
from rlhf.data.splits import load_sources
from scripts.benchmark.random_inputs import save_model
from scripts.benchmark.workload import checksum_reward

RESPONSES_PER_STEP = (1_600, 4_800, 16_000)
NUM_SOURCES = (2, 9, 50)

_TINY_MODEL = {
    "vocab_size": 128,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_GROUP_SIZE = 8
_ROWS_PER_SOURCE = 10_000
_DRAWS = 5_000
_REPEATS = 3


def write_prompts(path: Path) -> str:
    """Write prompts of 4 to 12 random words, and return the file's name."""
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(_ROWS_PER_SOURCE):
            words = [str(rng.randrange(100)) for _ in range(rng.randint(4, 12))]
            file.write(json.dumps({"prompt": " ".join(words)}) + "\n")
    return str(path)


def seconds_per_response(model: str, data: str, num_responses: int, folder: Path) -> float:
    """Return the least CPU time of a whole GRPO step, logging included, for each response."""
    recipe = folder / "growth.yaml"
    recipe.write_text("hardware: cpu\n")
    overrides = {
        "algorithm": "grpo",
        "model.name": model,
        "data.path": data,
        "run.dir": folder / f"run-{num_responses}",
        "run.steps": 1 + _REPEATS,
        "rollout.prompts": num_responses // _GROUP_SIZE,
        "rollout.samples": _GROUP_SIZE,
        "rollout.max_new_tokens": 8,
        "eval.every": 0,
        "checkpoint.every": 0,
        "wandb.mode": "disabled",
    }
    step_ends = []

    def record_end(metrics: dict[str, Any]) -> None:
        step_ends.append(time.process_time())

    rlhf.fit(recipe, overrides, reward=checksum_reward, on_step=record_end)
    return min(end - start for start, end in itertools.pairwise(step_ends)) / num_responses


def seconds_per_draw(model: str, data: str, num_sources: int) -> float:
    """Return the least CPU time to choose, read and tokenize one prompt of a mixture."""
    mixture = {f"source{index}": data for index in range(num_sources)}
    sources, _ = load_sources(DataConfig(mixture=mixture), needs_eval=False)
    encode = partial(encode_prompts, AutoTokenizer.from_pretrained(model))
    # Sources of different lengths cannot share a shuffle.
    sources = [replace(source, excluded=range(index)) for index, source in enumerate(sources)]
    prompts = EncodedSet(sources, encode, "prompts", None, "")

    durations = []
    for seed in range(_REPEATS):
        start = time.process_time()
        for position in range(_DRAWS):
            prompts[prompts.index_at(position, seed)]
        durations.append(time.process_time() - start)
    return min(durations) / _DRAWS


def print_table(size_name: str, unit: str, seconds: dict[int, float]) -> None:
    smallest = seconds[min(seconds)]
    print(f"\n| {size_name} | CPU microseconds a {unit} | Against the smallest |\n|---|---|---|")
    for size, value in seconds.items():
        print(f"| {size:,} | {value * 1e6:.0f} | {value / smallest:.2f} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = save_model(folder / "model", _TINY_MODEL)
        data = write_prompts(folder / "prompts.jsonl")
        steps = {n: seconds_per_response(model, data, n, folder) for n in RESPONSES_PER_STEP}
        draws = {n: seconds_per_draw(model, data, n) for n in NUM_SOURCES}
    print_table("Responses a step", "response", steps)
    print_table("Sources", "draw", draws)


if __name__ == "__main__":
    main()
