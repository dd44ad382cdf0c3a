"""Record LoRA runs of release 0.1.0 on families that later releases load or adapt otherwise.

Save the models of `MODELS` into a new folder with `tests.helpers.families`, under their names.
Then, with the release importable as `rlhf`, run `python tests/release/record_families.py FOLDER`.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import rlhf

MODELS = ("mixtral", "glm4_moe", "qwen3_5", "gemma3")
RECIPE = {
    "hardware": "cpu",
    "wandb": {"mode": "disabled"},
    "run": {"steps": 2},
    "data": {"path": "rows.jsonl"},
    "reward": {"function": "reward.py:score"},
    "rollout": {"prompts": 3, "max_new_tokens": 6},
    "critic": {"kind": "separate"},
    "optim": {"lr": 0.01},
    "eval": {"every": 0},
}


def record(name):
    """Store a run of two steps, and return the metrics of the step that would follow."""
    recipe = RECIPE | {"model": {"name": name, "lora": {"rank": 1}}}
    Path("recipe.yaml").write_text(json.dumps(recipe))
    rlhf.fit("recipe.yaml", {"run.dir": f"stored/{name}"})
    shutil.copytree(f"stored/{name}", "longer")
    metrics = rlhf.fit("recipe.yaml", {"run.dir": "longer", "run.steps": 3}).metrics[-1]
    shutil.rmtree("longer")
    Path("recipe.yaml").unlink()
    return metrics


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    Path("expected.json").write_text(json.dumps({name: record(name) for name in MODELS}, indent=1))
    for pattern in ("report.html", ".lock", "README.md", "traces.jsonl", "tokenizer*.json"):
        for file in Path("stored").rglob(pattern):
            file.unlink()
    # An adapter names its base by an absolute path, which would tie the fixture to this folder.
    for file in Path("stored").rglob("adapter_config.json"):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
