"""Show what one very long episode costs the others: python -m scripts.benchmark ragged

Each case is a whole PPO step of a tiny model, in processes of its own. The long episode is a
conversation in which the environment says a great deal, so nothing of the trainer is replaced.
"""

import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

import rlhf
from rlhf.envs import Feedback
from scripts.benchmark.random_inputs import save_model
from scripts.benchmark.workload import checksum_reward

LONG_EPISODE = 16_000
SHORT_EPISODES = (100, 1_000)
# In the cases with two ranks, the lengths of each one's episodes. The first of rank 0 is apart.
TRAFFIC_CASES = ((20, 20), (200, 200), (4_000, 20), (16_000, 20))

_TINY_MODEL = {
    "vocab_size": 128,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2 * LONG_EPISODE,
}
_REPLY_TOKENS = 4


class Lecture:
    """Answers the policy once. The first episode of rank 0 is told `first` words, others `rest`."""

    peak_before = 0  # the process's peak memory when its first episode began
    _is_first_taken = threading.Lock()

    def __init__(self, first: int, rest: int) -> None:
        Lecture.peak_before = Lecture.peak_before or peak_bytes()
        is_rank_zero = os.environ.get("RANK", "0") == "0"
        is_first = is_rank_zero and self._is_first_taken.acquire(blocking=False)
        self._words = first if is_first else rest
        self._has_answered = False

    def reset(self, row: dict[str, Any], seed: int) -> None:
        return None

    def step(self, reply: str) -> Feedback:
        done = self._has_answered
        self._has_answered = True
        return Feedback("7 " * self._words, done=done)


def count_received_bytes() -> Counter[str]:
    """Count from now on what this rank is sent. DDP exchanges gradients by other functions."""
    received: Counter[str] = Counter()

    def count(name: str, size_of: Callable[[Any], int]) -> None:
        collective = getattr(dist, name)

        def counting(output: Any, *args: Any, **kwargs: Any) -> Any:
            received[name] += size_of(output)
            return collective(output, *args, **kwargs)

        setattr(dist, name, counting)

    for name in ("all_reduce", "all_to_all_single", "broadcast"):
        count(name, lambda tensor: tensor.nbytes)
    count("all_gather", lambda tensors: sum(tensor.nbytes for tensor in tensors))
    return received


def peak_bytes() -> int:
    """Return this process's peak resident memory, on Linux."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(folder: Path, episodes: int, first: int, rest: int) -> dict[str, int]:
    """Take one step on this rank, and return its peak memory and the bytes that it received."""
    received = count_received_bytes()
    overrides = {
        "model.name": folder / "model",
        "run.dir": folder / f"run-{episodes}-{first}-{rest}",
        "run.steps": 1,
        "env.name": f"{__name__}:Lecture",
        "env.kwargs": {"first": first, "rest": rest},
        "env.max_turn_tokens": _REPLY_TOKENS,
        "rollout.prompts": episodes,
        "rollout.max_new_tokens": LONG_EPISODE + 4 * _REPLY_TOKENS,
        "rollout.max_rows": 16,
        "kl.coef": 0.05,
        # The default critic and rate would also exchange their sums and a few probed rows.
        "critic.fit": "gradient",
        "optim.lr": 1e-6,
        "eval.every": 0,
        "checkpoint.every": 0,
        "wandb.mode": "disabled",
    }
    rows = [{"prompt": f"{index % 100} {index // 100}"} for index in range(episodes)]
    rlhf.fit(folder / "ragged.yaml", overrides, reward=checksum_reward, dataset=rows)
    return {"peak": peak_bytes(), "peak_before": Lecture.peak_before, "received": received.total()}


def prepare(folder: Path) -> None:
    """Write the model and the recipe that `measure` reads."""
    save_model(folder / "model", _TINY_MODEL)
    (folder / "ragged.yaml").write_text("hardware: cpu\n")


def launch(num_ranks: int, folder: Path, *case: int) -> list[dict[str, int]]:
    """Run one case in new processes, and return what each rank measured."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "scripts.benchmark.ragged", str(folder), *map(str, case)]
    processes = []
    for rank in range(num_ranks):
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": num_ranks}
        variables |= {"LOCAL_WORLD_SIZE": num_ranks, "RANK": rank, "LOCAL_RANK": rank}
        environment = dict(os.environ)
        if num_ranks > 1:
            environment |= {name: str(value) for name, value in variables.items()}
        processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
    return [json.loads(process.communicate()[0].splitlines()[-1]) for process in processes]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare(folder)
        memory = {n: launch(1, folder, 1 + n, LONG_EPISODE, 20)[0] for n in SHORT_EPISODES}
        traffic = {case: launch(2, folder, 64, *case) for case in TRAFFIC_CASES}

    print("\n| Short episodes beside the long one | Peak MB | Of which the step's |\n|---|---|---|")
    for count, result in memory.items():
        step_bytes = result["peak"] - result["peak_before"]
        print(f"| {count:,} | {result['peak'] / 1e6:.0f} | {step_bytes / 1e6:.0f} |")
    print("\n| Rank 0's first episode | Other episodes | kB to rank 0 | kB to rank 1 |")
    print("|---|---|---|---|")
    for (first, rest), ranks in traffic.items():
        kilobytes = " | ".join(f"{rank['received'] / 1e3:.1f}" for rank in ranks)
        print(f"| {first:,} | {rest} | {kilobytes} |")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(Path(sys.argv[1]), *map(int, sys.argv[2:]))))
    else:
        main()
