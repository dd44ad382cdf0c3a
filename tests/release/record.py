"""Record what a release promises: its public API, and a run of each kind that it stores.

With the release importable as `rlhf`, run `python tests/release/record.py NEW_FOLDER`. Never
record an existing folder again, since later releases must go on opening it as it is.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
import transformers
from surface import describe_api

import rlhf
from rlhf import export

FIRST_FIXTURE = Path(__file__).resolve().parents[1] / "fixtures" / "format-1"
REWARD = """def score(completion_ids):
    return [sum(ids) % 17 / 16 for ids in completion_ids]
"""
COMMON = {"hardware": "cpu", "wandb": {"mode": "disabled"}, "run": {"steps": 2}}
TEXT = COMMON | {
    "model": {"name": "model"},
    "data": {"path": "rows.jsonl"},
    "optim": {"lr": 0.01},
    "eval": {"limit": 2},
}
RL = TEXT | {
    "reward": {"function": "reward.py:score"},
    "rollout": {"prompts": 3, "max_new_tokens": 6},
}
SUPERVISED = TEXT | {"supervised": {"batch_size": 4}, "checkpoint": {"best": "eval/loss"}}
CHOICES = COMMON | {"eval": {"limit": 2}, "update": {"epochs": 1, "minibatches": 2}}
RECIPES = {
    "lora_ppo": RL
    | {"model": {"name": "model", "lora": {"rank": 2}}, "critic": {"kind": "separate"}},
    "adaptive_ppo": RL | {"kl": {"coef": 0.1, "target": 0.01, "horizon": 6}},
    "default_ppo": {key: value for key, value in RL.items() if key != "optim"},
    "repeated_prompts": RL | {"data": {"path": "repeated.jsonl"}, "eval": {"every": 1}},
    "apo": RL,
    "apo_builtin": RL | {"reward": {"function": "builtin:length", "kwargs": {"target": 3}}},
    "sft": SUPERVISED | {"stage": "sft"},
    "reward_model": SUPERVISED | {"stage": "reward_model"},
    "dpo": SUPERVISED | {"stage": "dpo"},
    "choice_mlp": CHOICES
    | {
        "defaults": ["cartpole_ppo"],
        "model": {"hidden": [4]},
        "env": {"count": 2, "steps": 12, "max_turns": 15},
    },
    "choice_encoder": CHOICES
    | {
        "defaults": ["choices_ppo"],
        "model": {"name": "encoder"},
        "env": {"count": 3},
        "supervised": {"start_epochs": 0.04},
        "optim": {"lr": 0.01},
    },
}
QUESTIONS = {
    "choice_mlp": {"state": [0.1, -0.2, 0.3, 0.4]},
    "choice_encoder": {"state": "a b", "choices": ["c", "d e", "f"], "question": "g"},
}


def write_inputs():
    shutil.copytree(FIRST_FIXTURE / "model", "model")
    Path("reward.py").write_text(REWARD)
    with Path("rows.jsonl").open("w") as file:
        for line in (FIRST_FIXTURE / "train.jsonl").read_text().splitlines():
            row = json.loads(line) | {"completion": " a b", "chosen": " f a", "rejected": " f e e"}
            print(json.dumps(row), file=file)
    Path("repeated.jsonl").write_text(2 * Path("rows.jsonl").read_text())
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=16,
        hidden_size=4,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=4,
        max_position_embeddings=64,
        initializer_range=0.5,
    )
    transformers.BertModel(config).save_pretrained("encoder")
    transformers.AutoTokenizer.from_pretrained("model").save_pretrained("encoder")


def record_run(name, recipe):
    """Store a run of two steps, and return what the release does with it afterwards."""
    Path(f"{name}.yaml").write_text(json.dumps(recipe) + "\n")
    overrides = {"run.dir": f"stored/{name}"}
    if name.startswith("apo"):
        overrides["algorithm"] = "apo"
    result = rlhf.fit(f"{name}.yaml", overrides)
    expected = {}
    if name in QUESTIONS:
        expected["question"] = QUESTIONS[name]
        expected["probabilities"] = list(result.model.probabilities(**QUESTIONS[name]))
    shutil.copytree(result.path, "extended")
    extended = rlhf.fit(f"{name}.yaml", overrides | {"run.dir": "extended", "run.steps": 3})
    shutil.rmtree("extended")
    expected["step_3"] = extended.metrics[-1]
    return expected


def main(folder):
    Path(folder).mkdir()
    os.chdir(folder)
    os.environ["RLHF_CACHE_DIR"] = "cache"
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in describe_api().items()]
    Path("api.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    write_inputs()
    expected = {name: record_run(name, recipe) for name, recipe in RECIPES.items()}
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    for name in ("lora_ppo", "sft"):
        assert export.main([f"stored/{name}", f"stored/{name}-export"]) == 0
    for pattern in ("report.html", "*.lock", "README.md"):
        for file in Path().rglob(pattern):
            file.unlink()
    # An adapter names its base by an absolute path, which would tie the fixture to this folder.
    for file in Path("stored").rglob("adapter_config.json"):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    main(sys.argv[1])
