"""What a run sends to W&B, read back from the files of an offline run."""

import json

import pytest
import wandb

from tests.helpers.wandb_files import wandb_records

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("wandb_server")]


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_an_offline_run_holds_the_config_metrics_tables_and_model(runs):
    run = runs.train(
        "reward.terms.short.function=builtin:length",
        "reward.terms.flat.function=tests.tracking.test_diagnosis:nothing",
        "run.steps=5",
        "rollout.max_new_tokens=1",
        "wandb.mode=offline",
        "wandb.upload_model=true",
    )
    (folder,) = run.path.glob("wandb/offline-run-*")
    records = wandb_records(next(folder.glob("*.wandb")))

    config = as_dict(item for record in records for item in record.run.config.update)
    assert config["rollout"]["max_new_tokens"] == 1

    history = [as_dict(record.history.item) for record in records if record.HasField("history")]
    for logged, row in zip(history, run.metrics, strict=True):
        assert row.items() <= logged.items()
    assert sum(history[-1]["histograms/reward.values"]) == 5
    assert sum(history[-1]["histograms/length.values"]) == 5

    table = json.loads((folder / "files" / history[-1]["samples/train.path"]).read_text())
    assert {"prompt", "response", "kl", "reward/short", "reward/flat"} < set(table["columns"])
    samples = [row for row in run.samples if row["step"] == 5 and row["split"] == "train"]
    expected = [[row["prompt"], row["response"], row["reward"]] for row in samples]
    assert [cells[1:4] for cells in table["data"]] == expected

    summary = as_dict(item for record in records for item in record.summary.update)
    assert {"best/reward", "diagnosis/equal_rewards"} < set(summary)
    assert "model" in {record.artifact.type for record in records}


def test_training_goes_on_when_wandb_fails(runs, monkeypatch):
    def fail(*_, **__):
        raise BrokenPipeError("gone")

    monkeypatch.setattr(wandb.Run, "log", fail)
    run = runs.train("wandb.mode=offline")
    assert run.column("step") == [0, 1, 2]
    assert run.output.count("W&B failed") == 1
