"""What a run sends to W&B, read back from the files of an offline run."""

import json
import sys

import pytest
import wandb

from tests.helpers import tiny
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
        "wandb.samples=true",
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
    assert {"best/reward", "diagnosis/equal_rewards", "gain/reward_low"} < set(summary)
    assert (summary["verdict"], summary["verdict/measure"]) == ("unclear", "eval/reward")
    assert "model" in {record.artifact.type for record in records}


def echo(completions, prompts, log_extra, note):
    print(prompts)
    log_extra("heard", prompts)
    return [float(len(text)) for text in completions]


def test_no_text_goes_to_wandb_unless_samples_are_asked_for(runs, monkeypatch):
    model = tiny.save_model(runs.folder / "chat", tokenizer=tiny.make_tokenizer(chat=True))
    rows = [{"prompt": f"PRIVATE {row['prompt']}"} for row in tiny.toy_rows()]
    options = [
        f"model.name={model}",
        f"data.mixture.own.path={tiny.write_rows(runs.folder / 'rows.jsonl', rows)}",
        "data.mixture.own.template='PRIVATE:{prompt}'",
        "data.eval_path=null",
        "data.system_prompt=PRIVATE",
        f"reward.function={__name__}:echo",
        "reward.kwargs.note=[PRIVATE]",
        "wandb.mode=offline",
        "wandb.project=rlhf",
    ]
    monkeypatch.setattr(sys, "argv", ["train.py", *options])
    monkeypatch.setenv("WANDB_PROJECT", "elsewhere")
    monkeypatch.setenv("WANDB_CONSOLE", "wrap")
    run = runs.train(*options)
    (folder,) = run.path.glob("wandb/offline-run-*")
    records = wandb_records(next(folder.glob("*.wandb")))
    assert {record.run.project for record in records if record.HasField("run")} == {"rlhf"}
    assert "eval/reward" in str(records)
    assert "PRIVATE" in run.samples[0]["prompt"]
    assert "PRIVATE" not in str(records)
    assert not [f for f in folder.rglob("*") if f.is_file() and b"PRIVATE" in f.read_bytes()]


def test_training_goes_on_when_wandb_fails(runs, monkeypatch):
    def fail(*_, **__):
        raise BrokenPipeError("gone")

    monkeypatch.setattr(wandb.Run, "log", fail)
    run = runs.train("wandb.mode=offline")
    assert run.column("step") == [0, 1, 2]
    assert run.output.count("W&B failed") == 1


def nearly_equal(completions):
    return [0.3 if index % 2 else 0.1 + 0.2 for index in range(len(completions))]


def test_the_callers_run_gets_every_step_of_near_equal_rewards_and_stays_open(runs, tmp_path):
    options = ["wandb.mode=auto", f"reward.function={__name__}:nearly_equal", "eval.every=0"]
    with wandb.init(mode="offline", project="mine") as own:
        run = runs.train(*options)
        apart = runs.train(*options, "wandb.mode=offline", "wandb.project=other", "run.steps=1")
        assert wandb.run is own
        assert own.config["run"]["steps"] == 2
        unlogged = runs.train("wandb.mode=disabled", "eval.every=1", "run.steps=1")
        own.log({"test_score": 1})
    # The caller's run is sent the terminal's output.
    shown = runs.train("eval.every=1", "run.steps=1")
    assert ["before:" in each.output for each in (shown, unlogged)] == [True, False]
    assert "W&B failed" not in run.output + apart.output
    assert [len(list(each.path.glob("wandb/offline-run-*"))) for each in (run, apart)] == [0, 1]
    records = wandb_records(next(tmp_path.glob("wandb/offline-run-*/*.wandb")))
    *steps, last = [as_dict(r.history.item) for r in records if r.HasField("history")]
    assert [sum(step["histograms/reward.values"]) for step in steps] == [5, 5]
    assert last["test_score"] == 1
    assert not [r for r in records if r.metric.glob_name or r.metric.name == "test_score"]
