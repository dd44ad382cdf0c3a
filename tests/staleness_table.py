"""Final reward against staleness, on a tiny model that learns to repeat a prompt's last word.

python -m tests.staleness_table
"""

import itertools
import statistics
import tempfile
from pathlib import Path

import torch

from tests.helpers import tiny
from tests.helpers.running import trainer_for

METHODS = {
    "M2PO": ["algorithm=m2po"],
    "Decoupled PPO": ["algorithm=ppo"],
    "Uncorrected PPO": ["algorithm=ppo", "algorithm.correction=none"],
}
STALENESS, SEEDS, STEPS = (0, 8, 64), (0, 1, 2), 160
OPTIONS = [
    "rollout.prompts=4",
    "rollout.samples=6",
    "rollout.max_new_tokens=3",
    "kl.coef=0",
    "optim.lr=1e-3",
]
OPTIONS += [
    f"run.steps={STEPS}",
    "eval.every=999",
    "eval.temperature=1",
    "eval.samples=32",
    "checkpoint.every=0",
]


def repeats(prompts, completions):
    return [
        text.split().count(prompt[-1]) / 3
        for prompt, text in zip(prompts, completions, strict=True)
    ]


def final_reward(arguments, staleness):
    with trainer_for([*arguments, f"rollout.max_staleness={staleness}"]) as trainer:
        for step in range(STEPS):
            trainer.step()
            assert trainer.state.unreported["metrics"]["rollout/staleness"] == min(step, staleness)
            if staleness:  # as with a sampler that is never the slower side
                trainer.source.wait_until_full()
        trainer.begin("eval")
        return trainer.evaluator.evaluate()[0]["eval/reward"]


def main(folder):
    data = tiny.write_rows(folder / "words.jsonl", [{"prompt": word} for word in tiny.WORDS[:5]])
    task = [*tiny.toy_arguments(folder), f"data.path={data}", f"data.eval_path={data}", *OPTIONS]
    task.append("data.hold_out=rows")
    task, numbers = [*task, "reward.function=tests.staleness_table:repeats"], itertools.count()
    print(f"| Staleness | {' | '.join(map(str, STALENESS))} |\n|---|---|---|---|")
    for name, method in METHODS.items():
        cells = []
        for staleness in STALENESS:
            runs = (
                [*task, *method, f"run.seed={seed}", f"run.dir={folder}/{next(numbers)}"]
                for seed in SEEDS
            )
            rewards = [final_reward(arguments, staleness) for arguments in runs]
            cells.append(f"{statistics.fmean(rewards):.2f} ± {statistics.stdev(rewards):.2f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
