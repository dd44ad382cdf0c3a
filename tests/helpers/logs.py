"""Write a run's logs by hand, so that a test knows the truth about its scores."""

import json

import numpy as np
import yaml


def response(prompt, reward, group=None, **fields):
    """Return an evaluated response to the prompt with this number."""
    row = {"split": "eval", "group": prompt if group is None else group, "prompt": f"q{prompt}"}
    row |= {"response": f"worth {reward}", "reward": reward, "length": 5, "ending": "eos"}
    return row | {"extras": {}} | fields


def responses(rewards, **extras):
    """Return a response for each reward. Each of the `extras` has a value for each of them."""
    return [
        response(i, float(reward), extras={name: float(v[i]) for name, v in extras.items()})
        for i, reward in enumerate(rewards)
    ]


def evaluation_metrics(step, rows):
    values = [row["extras"] | {"reward": row["reward"], "length": row["length"]} for row in rows]
    metrics = {"step": step}
    for name in values[0]:
        metrics[f"eval/{name}"] = float(np.mean([v[name] for v in values if v[name] is not None]))
    return metrics


def write_run(folder, evaluations, settings=None, metrics=None):
    """Write a finished run, given the rows of each evaluated step and any dotted settings."""
    folder.mkdir(parents=True)
    config = {"run.seed": 0, "run.steps": max(evaluations), "checkpoint.best": "eval/reward"}
    config |= {"reward.function": "reward.py:score", "model.name": "base"} | (settings or {})
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    with (folder / "samples.jsonl").open("w") as samples:
        for step, rows in evaluations.items():
            samples.writelines(json.dumps({"step": step} | row) + "\n" for row in rows)
    logged = [
        evaluation_metrics(step, rows) | (metrics or {}).get(step, {})
        for step, rows in evaluations.items()
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in logged))
    return folder
