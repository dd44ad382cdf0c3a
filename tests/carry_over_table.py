"""Final reward with and without carry-over, on a toy task whose answers differ widely in length.

python -m tests.carry_over_table
"""

import itertools
import tempfile
from pathlib import Path
from statistics import fmean

import torch

from tests.helpers import tiny
from tests.helpers.running import trainer_for

WANTED = {"a": 2, "b": 2, "c": 3, "d": 4, "e": 20}  # how often to repeat each prompt
METHODS = {
    "PPO": ["algorithm=ppo", "rollout.prompts=32"],
    "GRPO": ["algorithm=grpo", "rollout.prompts=8", "rollout.samples=4"],
}
SEEDS, STEPS = (0, 1, 2), 80
OPTIONS = [f"run.steps={STEPS}", "rollout.max_new_tokens=32", "optim.lr=auto", "kl.coef=0"]
OPTIONS += ["eval.every=999", "eval.temperature=1", "eval.samples=64", "checkpoint.every=0"]
OPTIONS += ["reward.function=tests.carry_over_table:repeats", "data.hold_out=rows"]


def repeats(prompts, completions):
    return [
        min(text.split().count(word), WANTED[word]) / max(len(text.split()), WANTED[word])
        for word, text in zip(prompts, completions, strict=True)
    ]


def train(arguments):
    """Return the final reward, that of the long prompt, and the share of stale tokens."""
    with trainer_for(arguments) as trainer:
        stale = []
        for _ in range(STEPS):
            trainer.step()
            stale.append(trainer.state.unreported["metrics"].get("rollout/stale_fraction", 0))
        trainer.begin("eval")
        scores, episodes = trainer.evaluator.evaluate()
    long_reward = fmean(each.reward for each in episodes if each.prompt == "e")
    return scores["eval/reward"], long_reward, fmean(stale)


def main(folder):
    data = tiny.write_rows(folder / "words.jsonl", [{"prompt": word} for word in WANTED])
    task = [*tiny.toy_arguments(folder), f"data.path={data}", f"data.eval_path={data}", *OPTIONS]
    print("| Run | Reward | On the long prompt | Stale tokens |\n|---|---|---|---|")
    for name, carries in itertools.product(METHODS, (False, True)):
        options = [*task, *METHODS[name], f"rollout.carry_over={carries}"]
        runs = [
            train([*options, f"run.seed={seed}", f"run.dir={folder}/{name}-{carries}-{seed}"])
            for seed in SEEDS
        ]
        cells = [", ".join(f"{each:.2f}" for each in column) for column in zip(*runs, strict=True)]
        print(f"| {name}{', carry-over' * carries} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
