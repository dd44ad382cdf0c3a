"""What every side of the benchmark is given, and what it hands back.

Each peer's environment imports this module, so it imports other packages only where it uses them.
"""

import itertools
import json
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

Chat = list[dict[str, str]]
# What `keep_freed_memory` sets in our process.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "GLIBC_TUNABLES": "glibc.malloc.mxfast=0",
}


@dataclass(frozen=True)
class Workload:
    """One run's work. Sampling is pure, at temperature 1, and a step is one update."""

    name: Literal["grpo", "ppo", "sampling"]
    questions: list[str] = field(repr=False)
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    device: Literal["cpu", "cuda"] = "cpu"
    is_bf16: bool = False  # on a CPU; a GPU always is
    prompts_per_step: int = 4
    samples: int = 8
    max_new_tokens: int = 192
    steps: int = 2
    microbatch_rows: int = 4  # of the peer's update
    seed: int = 0
    kl_coef: float = 0.04
    learning_rate: float = 1e-6
    # This is a folder from `save_reward_model`. PPO's critic starts from it too.
    reward_model: str | None = None
    overrides: list[str] = field(default_factory=list)  # further config keys, for our side

    def __post_init__(self) -> None:
        needed = self.steps * self.prompts_per_step
        if len(self.questions) < needed:
            raise ValueError(
                f"{self.steps} steps need {needed} questions, got {len(self.questions)}"
            )
        if self.name != "sampling" and self.rows % self.microbatch_rows:
            raise ValueError(
                f"microbatch_rows ({self.microbatch_rows}) must divide the {self.rows} responses"
            )
        if self.name == "ppo" and self.reward_model is None:
            raise ValueError("the PPO workload needs a reward_model folder")

    @property
    def rows(self) -> int:
        """The number of responses in a step."""
        return self.prompts_per_step * self.samples

    @property
    def dtype(self) -> Literal["float32", "bfloat16"]:
        return "bfloat16" if self.is_bf16 or self.device == "cuda" else "float32"

    def chats(self, step: int) -> list[Chat]:
        """Return the prompts of a step, counted from 0, in file order."""
        start = step * self.prompts_per_step
        return [
            [{"role": "user", "content": text}]
            for text in self.questions[start : start + self.prompts_per_step]
        ]

    def prompt_ids(self, tokenizer: Any, step: int) -> list[list[int]]:
        """Return the prompts of a step in the chat template, unpadded."""
        encoded = tokenizer.apply_chat_template(
            self.chats(step), add_generation_prompt=True, return_dict=True
        )
        return list(encoded["input_ids"])

    def save(self, path: str | Path) -> None:
        Path(path).write_text(json.dumps(asdict(self), indent=2))

    @classmethod
    def load(cls, path: str | Path) -> "Workload":
        return cls(**json.loads(Path(path).read_text()))


@dataclass
class Result:
    """One run's measurements. Each list has an entry for each step."""

    seconds: list[float] = field(default_factory=list)
    # These count each response through its first EOS, without padding.
    response_tokens: list[int] = field(default_factory=list)
    phases: list[dict[str, float]] = field(default_factory=list)  # seconds, adding up to the step's
    peak_memory_bytes: int | None = None  # None where it cannot be measured
    # These count the matrix products that a step cannot do without.
    flops: list[float] = field(default_factory=list)
    stolen_seconds: float = 0.0  # for each core, while a virtual machine's host ran something else
    rate: float = 0.0  # the machine's FLOP/s on one large product in this side's dtype
    warnings: list[str] = field(default_factory=list)  # of fast paths that were not taken

    def extend(self, other: "Result") -> None:
        """Add the measurements of another round."""
        self.seconds += other.seconds
        self.response_tokens += other.response_tokens
        self.phases += other.phases
        self.flops += other.flops
        self.warnings += other.warnings
        self.stolen_seconds += other.stolen_seconds
        if other.peak_memory_bytes:
            self.peak_memory_bytes = max(self.peak_memory_bytes or 0, other.peak_memory_bytes)

    @property
    def tokens_per_second(self) -> float:
        return sum(self.response_tokens) / sum(self.seconds)

    def save(self, path: str | Path) -> None:
        Path(path).write_text(json.dumps(asdict(self), indent=2))

    @classmethod
    def load(cls, path: str | Path) -> "Result":
        return cls(**json.loads(Path(path).read_text()))


class Recorder:
    """Builds a `Result`. A step's time that no phase claims goes to the phase named `rest`."""

    def __init__(self, device: str, rest: str | None = None) -> None:
        self._device = device
        self._rest = rest
        self._result = Result()
        self.start_step()

    def start_step(self) -> None:
        self._tokens = 0
        self._phases: dict[str, float] = {}
        self._started = self._now()
        self._stolen = _stolen_seconds()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a block or, as a decorator, every call of a function. Phases must not nest."""
        started = self._now()
        yield
        self.add_seconds(name, self._now() - started)

    def add_seconds(self, phase: str, seconds: float) -> None:
        self._phases[phase] = self._phases.get(phase, 0.0) + seconds

    def add_tokens(self, count: int) -> None:
        self._tokens += count

    def end_step(self) -> None:
        """Record this step and start the next."""
        seconds = self._now() - self._started
        if self._rest:
            self._phases[self._rest] = seconds - sum(self._phases.values())
        self._result.seconds.append(seconds)
        self._result.stolen_seconds += _stolen_seconds() - self._stolen
        self._result.response_tokens.append(self._tokens)
        self._result.phases.append(self._phases)
        self.start_step()

    def result(self) -> Result:
        self._result.peak_memory_bytes = peak_memory_bytes(self._device)
        return self._result

    def _now(self) -> float:
        if self._device == "cuda":
            import torch

            torch.cuda.synchronize()
        return time.perf_counter()


def _stolen_seconds() -> float:
    """Return the time for which a virtual machine's host has taken each core since it booted."""
    stolen_ticks = int(Path("/proc/stat").read_text().split()[8])
    return stolen_ticks / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)


def peak_memory_bytes(device: str) -> int:
    """Return this process's peak: allocated tensors on CUDA, resident memory on the CPU."""
    if device == "cuda":
        import torch

        return torch.cuda.max_memory_allocated()
    return peak_resident_bytes(os.getpid())


def peak_resident_bytes(pid: int) -> int:
    # Unlike getrusage's figure, VmHWM does not inherit the peak of the parent process.
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def count_response_tokens(responses: Sequence[list[int]], eos: int) -> int:
    """Count the tokens through each response's first EOS."""
    return sum(row.index(eos) + 1 if eos in row else len(row) for row in responses)


def gsm8k_questions(count: int) -> list[str]:
    """Return the first training questions, from the folder RLHF_GSM8K_DIR or else from the hub."""
    if folder := os.environ.get("RLHF_GSM8K_DIR"):
        with Path(folder, "train.jsonl").open(encoding="utf-8") as lines:
            return [json.loads(line)["question"] for line in itertools.islice(lines, count)]
    from datasets import load_dataset

    return list(load_dataset("openai/gsm8k", "main", split=f"train[:{count}]")["question"])


def checksum_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Give each response another reward in [0, 1), so that no side can skip a group.

    Being noise, it also gives the policy no reason to change its responses' length during a run.
    """
    return [zlib.crc32(",".join(map(str, ids)).encode()) / 2**32 for ids in completion_ids]


def separate_padding(tokenizer: Any) -> None:
    """Pad with the unknown token instead of EOS, or masking padding by id would hide turn ends."""
    if tokenizer.pad_token_id in (None, tokenizer.eos_token_id):
        if tokenizer.unk_token_id in (None, tokenizer.eos_token_id):
            raise ValueError(
                f"{tokenizer.name_or_path} needs a padding or unknown token other than its EOS"
            )
        tokenizer.pad_token = tokenizer.unk_token


def save_reward_model(model: str, folder: str | Path, seed: int = 0) -> None:
    """Save the policy's trunk under a seeded head, which costs what a trained reward model does."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    separate_padding(tokenizer)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        classifier = AutoModelForSequenceClassification.from_pretrained(
            model, num_labels=1, pad_token_id=tokenizer.pad_token_id, dtype=torch.float32
        )
    classifier.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def run_worker(measure: Callable[[Workload], Result]) -> None:
    """Run the command line that every worker shares."""
    if len(sys.argv) != 3:
        sys.exit(
            f"usage: python -m {__package__}.{Path(sys.argv[0]).stem} WORKLOAD.json RESULT.json"
        )
    measure(Workload.load(sys.argv[1])).save(sys.argv[2])
