"""Count the launches and host syncs in one step of `gsm8k_ppo`'s GPU preset, by phase.

    python -m tests.simulated_cuda tests.simulated_cuda.benchmark [--mean-tokens N] [OVERRIDE ...]

The model has the 24 layers of Qwen2.5-0.5B, but is narrow, since no count depends on its width.
The prompts share 24 tokens, and have 40 to 120 of their own. The second step is counted.
"""

import argparse
import itertools
import random
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import torch

from rlhf.inference.sampling import StopRule
from rlhf.utils.progress import Progress
from tests.helpers import tiny
from tests.helpers.running import trainer_for
from tests.simulated_cuda import kernels
from tests.simulated_cuda.counters import Counts, counting, note_launch
from tests.simulated_cuda.graph import Graph

_CHECKED_TOKENS = 300  # no self-check has more queries
_RESPONSES_IN_A_STEP = 256


def write_task(folder):
    rng = random.Random(0)
    shared = rng.choices(tiny.WORDS, k=24)
    prompts = [shared + rng.choices(tiny.WORDS, k=rng.randint(40, 120)) for _ in range(512)]
    rows = [{"question": " ".join(words), "answer": "#### 1"} for words in prompts]
    sizes = {"num_hidden_layers": 24, "hidden_size": 8, "intermediate_size": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048}
    return [
        f"model.name={tiny.save_model(folder / 'model', 'qwen2', **sizes)}",
        f"data.path={tiny.write_rows(folder / 'rows.jsonl', rows)}",
        "data.subset=null",
        "data.template='{prompt}'",
        "reward.function=tests.helpers.tiny:varied",
        f"run.dir={folder / 'run'}",
    ]


def end_responses_around(mean_tokens):
    """Draw each response's length from half to one and a half times the mean.

    The first step's responses are short, as it serves only to run the self-checks.
    """
    extend = StopRule.extend
    numbers = itertools.count()
    lengths = {}

    def extend_to_drawn_length(rule, response, token, logprob):
        if not response.tokens:
            mean = 4 if next(numbers) < _RESPONSES_IN_A_STEP else mean_tokens
            lengths[response.seed] = random.Random(response.seed).randint(mean // 2, mean * 3 // 2)
        is_last = len(response.tokens) + 1 == lengths[response.seed]
        return extend(rule, response, tiny.EOS if is_last else 6 + token % 10, -1.0)

    StopRule.extend = extend_to_drawn_length


def skip_slow_arithmetic():
    """No count depends on large attentions or on replays, other than those that are checked."""
    varlen = kernels.varlen
    varlen_backward = kernels.varlen_backward
    paged = kernels.paged
    replay = Graph.replay

    def quick_varlen(query, *rest):
        return varlen(query, *rest) if len(query) <= _CHECKED_TOKENS else query.clone()

    def quick_backward(grad, *rest):
        if len(grad) <= _CHECKED_TOKENS:
            return varlen_backward(grad, *rest)
        return tuple(map(torch.zeros_like, rest[:3]))

    def replay_once(graph):
        replay(graph)
        graph.replay = lambda: note_launch("graph replay")

    kernels.varlen = quick_varlen
    kernels.varlen_backward = quick_backward
    kernels.paged = lambda query, *rest: paged(query, *rest) if len(query) <= 4 else query.clone()
    Graph.replay = replay_once


def count_by_phase():
    """Return counts by phase, which fill as the run goes and start again with each step."""
    by_phase = defaultdict(Counts)
    phase = Progress.phase
    begin_step = Progress.begin_step

    @contextmanager
    def counted_phase(progress, name):
        with phase(progress, name), counting(by_phase[name]):
            yield

    def begin_counted_step(progress, *step):
        by_phase.clear()
        begin_step(progress, *step)

    Progress.phase = counted_phase
    Progress.begin_step = begin_counted_step
    return by_phase


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mean-tokens", type=int, default=300, help="of a response")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    end_responses_around(arguments.mean_tokens)
    skip_slow_arithmetic()
    by_phase = count_by_phase()
    settings = ["+recipe=gsm8k_ppo", "hardware=gpu", "run.steps=2", "wandb.mode=disabled"]
    settings += ["eval.every=0", "model.precision=bf16", "update.microbatch_tokens=8192"]
    with tempfile.TemporaryDirectory() as folder:
        settings += write_task(Path(folder))
        with trainer_for([*settings, *arguments.overrides]) as trainer:
            trainer.run()

    print("| Phase | Launches | Host syncs | Most launched | Most syncs |\n|---|---|---|---|---|")
    step = {name: counts for name, counts in by_phase.items() if name not in ("save", "export")}
    for name, counts in step.items():
        cells = [name, f"{counts.launches.total():,}", f"{counts.syncs.total():,}"]
        for counter in (counts.launches, counts.syncs):
            cells.append(", ".join(f"{key} {count:,}" for key, count in counter.most_common(4)))
        print("|", " | ".join(cells), "|")
    launches = sum(counts.launches.total() for counts in step.values())
    syncs = sum(counts.syncs.total() for counts in step.values())
    print(f"| step | {launches:,} | {syncs:,} | | |")


if __name__ == "__main__":
    main()
