"""Run SFT, a reward model and PPO in a row on a CPU, with DPO beside them.

Run `python -m scripts.pipeline [FOLDER]`. Repeating the command goes on where it stopped.

The SST-2 classifier stands in for people. It labels pairs of the SFT model's samples, and
afterwards only watches: PPO is trained on the reward model alone.
"""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from rlhf.checkpoint.logs import read_log
from rlhf.envs.tasks.datasets import review_openings

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CLEAR_GAP = 0.5  # between the classifier's probabilities; a closer pair says little


def train(folder: Path, *overrides: str) -> list[dict[str, Any]]:
    """Train in a process of its own, unless the run has finished, and return its metrics."""
    if not (folder / "final").exists():
        subprocess.run(
            [sys.executable, "-m", "rlhf.train", *overrides, f"run.dir={folder}"], check=True
        )
    return list(read_log(folder / "metrics.jsonl"))


def write_rows(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def label_pairs(root: Path, model: Path) -> Path:
    """Sample four responses to each opening, pair them off, and return the folder of the pairs.

    The held-out openings give the held-out pairs.
    """
    openings = review_openings()
    prompts = write_rows(root / "openings.jsonl", openings["train"] + openings["test"])
    sampling = ["run.steps=0", "kl.coef=0", "eval.samples=4", f"data.eval_path={prompts}"]
    train(root / "samples", "+recipe=sentiment_ppo", f"model.name={model}", *sampling)
    samples = list(read_log(root / "samples/samples.jsonl"))
    pairs = []
    for first, second in zip(samples[::2], samples[1::2], strict=True):
        worse, better = sorted((first, second), key=lambda sample: sample["reward"])
        is_clear = better["reward"] - worse["reward"] > CLEAR_GAP
        if is_clear and better["response"].strip() and worse["response"].strip():
            pairs.append(
                {
                    "prompt": first["prompt"],
                    "chosen": better["response"],
                    "rejected": worse["response"],
                }
            )
    for split, rows in {"train": openings["train"], "validation": openings["test"]}.items():
        prompts_of_split = {row["prompt"] for row in rows}
        pairs_of_split = [pair for pair in pairs if pair["prompt"] in prompts_of_split]
        write_rows(root / "pairs" / f"{split}.jsonl", pairs_of_split)
    return root / "pairs"


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    """Plot the score that PPO trains on, and the one that is only watched, against KL."""
    figure = Figure(figsize=(8, 3), layout="constrained")
    steps = rows[1:]
    # A step's KL is measured before its update, so it is that of the evaluation before it.
    evaluated = [
        (row, after["kl/ref"]) for row, after in itertools.pairwise(rows) if "eval/reward" in row
    ]
    titles = {"learnt": "Reward model (trained on)", "classifier": "Classifier (only watched)"}
    for panel, (term, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        panel.plot(
            [row["kl/ref"] for row in steps],
            [row[f"reward/{term}"] for row in steps],
            ".",
            label="training",
        )
        panel.plot(
            [kl for _, kl in evaluated],
            [row[f"eval/{term}"] for row, _ in evaluated],
            "o-",
            label="held out",
        )
        panel.set(title=title, xlabel="KL to the SFT model (nats a response)")
        panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main(root: Path) -> None:
    sft = train(root / "sft", "+recipe=sentiment_sft")
    start = f"model.name={root}/sft/final"
    pairs = f"data.path={label_pairs(root, root / 'sft/final')}"
    scorer = train(root / "reward_model", "+recipe=sentiment_rm", start, pairs)
    terms = [
        f"reward.terms.learnt.model={root}/reward_model/final",
        f"reward.terms.classifier.model={CLASSIFIER}",
        "reward.terms.classifier.label=POSITIVE",
        "reward.terms.classifier.weight=0",
    ]
    ppo = train(
        root / "ppo",
        "+recipe=sentiment_ppo",
        start,
        *terms,
        "kl.coef=0.1",
        "run.steps=13",
        "eval.every=3",
    )
    dpo = train(root / "dpo", "+recipe=sentiment_dpo", start, pairs)
    plot(ppo, root / "pipeline.png")
    print("\n| Stage | Held-out measure | Before | After |\n|---|---|---|---|")
    for stage, rows, metric, measure in (
        ("SFT", sft, "loss", "Loss, nats a token"),
        ("Reward model", scorer, "accuracy", f"Accuracy on {scorer[0]['eval/examples']} pairs"),
        ("PPO", ppo, "learnt", "The reward model's score"),
        ("PPO", ppo, "classifier", "The classifier's score"),
        ("DPO", dpo, "accuracy", "Accuracy of the implicit reward"),
    ):
        before = rows[0][f"eval/{metric}"]
        after = rows[-1][f"eval/{metric}"]
        print(f"| {stage} | {measure} | {before:.2f} | {after:.2f} |")
    print(f"\nThe plot is {root / 'pipeline.png'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "runs/pipeline"))
