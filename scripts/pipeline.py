"""RLHF from people's labels on a CPU: a reward model, then PPO with and without a KL penalty.

  git clone https://github.com/acmi-lab/counterfactually-augmented-data
  python -m scripts.pipeline counterfactually-augmented-data/sentiment/combined/paired

That folder holds IMDb reviews, each beside a version that crowd workers revised to the opposite
sentiment (Kaushik, Hovy and Lipton 2020, "Learning the Difference that Makes a Difference with
Counterfactually-Augmented Data"; Apache-2.0). A folder of train.jsonl, validation.jsonl and
test.jsonl, with the positive review as `chosen` and the other as `rejected`, serves too.

Repeating the command goes on where it stopped.
"""

import argparse
import csv
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from rlhf.checkpoint.logs import read_log

SPLITS = {"train": "train", "validation": "dev", "test": "test"}
OPENING_WORDS = 4
WITHOUT_KL = ("kl.coef=0", "run.steps=32")
PANELS = {
    "eval/reward": "Reward model (trained on)",
    "eval/sentiment": "SST-2 classifier (held out)",
    "eval/fluency": "Fluency under gpt2 (held out)",
}


def read_pairs(source: Path, split: str) -> list[dict[str, str]]:
    """Return a split's pairs, with the positive review as the chosen one."""
    if (source / f"{split}.jsonl").exists():
        with (source / f"{split}.jsonl").open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]
    reviews: dict[str, dict[str, str]] = defaultdict(dict)
    with (source / f"{SPLITS[split]}_paired.tsv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            side = "chosen" if row["Sentiment"] == "Positive" else "rejected"
            reviews[row["batch_id"]][side] = row["Text"].replace("<br />", "\n")
    return [pair for pair in reviews.values() if len(pair) == 2]


def write_data(source: Path, folder: Path) -> None:
    """Write the pairs, and as prompts the openings that both reviews of a pair begin with.

    Those say nothing of the verdict yet. No opening is in two splits.
    """
    seen = set()
    for split in SPLITS:
        pairs = read_pairs(source, split)
        openings = []
        for pair in pairs:
            texts = (pair["chosen"], pair["rejected"])
            first, second = (" ".join(text.split()[:OPENING_WORDS]) for text in texts)
            if first == second and first not in seen:
                seen.add(first)
                openings.append({"prompt": first})
        for name, rows in {"pairs": pairs, "openings": openings}.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            lines = "".join(json.dumps(row) + "\n" for row in rows)
            (folder / name / f"{split}.jsonl").write_text(lines)


def train(folder: Path, *overrides: str) -> None:
    """Train in a process of its own, unless the run has finished."""
    if not (folder / "final").exists():
        command = [sys.executable, "-m", "rlhf.train", *overrides, f"run.dir={folder}"]
        subprocess.run(command, check=True)


def plot(runs: dict[str, list[Path]], path: Path) -> None:
    """Draw each run's evaluations with their standard errors, in one colour for each label."""
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = figure.subplots(1, len(PANELS))
    for panel, (metric, title) in zip(panels, PANELS.items(), strict=True):
        for number, (label, folders) in enumerate(runs.items()):
            for folder in folders:
                rows = [row for row in read_log(folder / "metrics.jsonl") if metric in row]
                panel.errorbar(
                    *([row[key] for row in rows] for key in ("step", metric, f"{metric}_stderr")),
                    fmt=f"C{number}o-",
                    markersize=3,
                    linewidth=1,
                    label=label if folder == folders[0] else None,
                )
        panel.set(title=title, xlabel="Step")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("reviews", type=Path, help="the folder of the paired reviews")
    parser.add_argument("--seeds", type=int, default=1, help="how many times PPO is run")
    parser.add_argument(
        "--data-only", action="store_true", help="write data/imdb, and train nothing"
    )
    options = parser.parse_args()
    try:
        write_data(options.reviews, Path("data/imdb"))
    except OSError as error:
        parser.error(f"{error}\n\n{__doc__}")
    if options.data_only:
        return
    train(Path("runs/imdb_rm"), "+recipe=imdb_rm")
    seeds = [Path(f"runs/imdb_ppo/seed-{seed}") for seed in range(options.seeds)]
    for seed, folder in enumerate(seeds):
        train(folder, "+recipe=imdb_ppo", f"run.seed={seed}")
    train(unchecked := Path("runs/imdb_ppo_without_kl"), "+recipe=imdb_ppo", *WITHOUT_KL)
    plot({"imdb_ppo": seeds, "kl.coef=0": [unchecked]}, Path("runs/pipeline.png"))
    print("The plot is runs/pipeline.png")


if __name__ == "__main__":
    main()
