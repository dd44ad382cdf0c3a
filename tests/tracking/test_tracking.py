"""W&B, TensorBoard, the dashboard and the report."""

import json
import os
import shutil
import subprocess

import pytest
import wandb
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlhf import dashboard, report
from rlhf.checkpoint.run_folder import read_log
from rlhf.config.loader import load_config
from tests.checkpoint.test_resume import wandb_records
from tests.helpers import launching
from tests.helpers.running import ROOT

MARKUP = "</script><b id=bold>x</b><script>document.title='ran'</script>"
TERMS = [
    "reward.terms.short.function=builtin:length",
    "reward.terms.flat.function=tests.tracking.test_diagnosis:nothing",
]


def test_an_offline_wandb_run_holds_the_config_metrics_tables_and_model(runs):
    options = [
        "run.steps=5",
        "rollout.max_new_tokens=1",
        "wandb.mode=offline",
        "wandb.upload_model=true",
    ]
    run = runs.train(*TERMS, *options)
    (folder,) = run.path.glob("wandb/offline-run-*")
    records = wandb_records(next(folder.glob("*.wandb")))

    def items(updates):
        return {
            item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in updates
        }

    assert (
        items(item for r in records for item in r.run.config.update)["rollout"]["max_new_tokens"]
        == 1
    )
    history = [items(record.history.item) for record in records if record.HasField("history")]
    for logged, row in zip(history, run.metrics, strict=True):
        assert logged == logged | row
    assert (
        sum(history[-1]["histograms/reward.values"])
        == sum(history[-1]["histograms/length.values"])
        == 5
    )
    table = json.loads((folder / "files" / history[-1]["samples/train.path"]).read_text())
    assert {"prompt", "response", "kl", "reward/short", "reward/flat"} < set(table["columns"])
    assert [row[1:4] for row in table["data"]] == [
        [s["prompt"], s["response"], s["reward"]]
        for s in run.samples
        if (s["step"], s["split"]) == (5, "train")
    ]
    assert {"best/reward", "diagnosis/equal_rewards"} < set(
        items(item for r in records for item in r.summary.update)
    )
    assert "model" in {record.artifact.type for record in records}


def test_training_goes_on_when_wandb_fails(runs, monkeypatch):
    def fail(*_, **__):
        raise BrokenPipeError("gone")

    monkeypatch.setattr(wandb.Run, "log", fail)
    run = runs.train("wandb.mode=offline")
    assert run.column("step") == [0, 1, 2]
    assert run.output.count("W&B failed") == 1


def test_the_dashboard_builds_and_names_only_what_is_logged(runs, tmp_path):
    (tmp_path / "r.py").write_text(
        "def score(completions, log_metric):\n    log_metric('accuracy', 1)\n    return [*map(len, completions)]"
    )
    logged = runs.train(f"reward.function={tmp_path}/r.py:score").metrics[-1]
    view = dashboard.workspace("team", "project")
    assert [section.name for section in view.sections] == [
        "Reward",
        "KL",
        "Policy",
        "Critic",
        "Lengths",
        "Speed",
    ]
    assert {
        name
        for section in view.sections
        for panel in section.panels
        for name in (panel.x, *panel.y)
    } < set(logged)
    assert "reward/mean" in view._to_model().model_dump_json()


def test_the_sweep_example_sets_real_keys():
    sweep = yaml.safe_load((ROOT / "configs/sweep.yaml").read_text())
    assert (
        load_config([sweep["command"][4], *(f"{key}=0.5" for key in sweep["parameters"])]).optim.lr
        == 0.5
    )


def test_tensorboard_gets_the_metrics(runs):
    run = runs.train("run.tensorboard=true")
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("reward/mean")
    assert [event.value for event in events] == pytest.approx(run.column("reward/mean"))


def test_traces_give_each_token_its_advantage_and_kl(runs):
    run = runs.train()
    traces = [trace for trace in read_log(run.path / "traces.jsonl") if trace["step"] == 2]
    assert sum(trace["kl"] for trace in traces) / 5 == pytest.approx(
        run.column("kl/ref")[-1], abs=5e-3
    )
    for trace in traces:
        assert len(trace["tokens"]) == trace["length"]
        assert [
            word for text, *_ in trace["tokens"] for word in text.split() if "<" not in word
        ] == trace["response"].split()


def test_a_browser_draws_the_report_without_an_error_and_shows_markup_as_text(runs, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    run = runs.train()
    trace = next(read_log(run.path / "traces.jsonl")) | {
        "step": 3,
        "tokens": [[MARKUP, 1, 1]],
        "extras": {MARKUP: MARKUP},
    }
    (run.path / "traces.jsonl").write_text(json.dumps(trace) + "\n")
    with (run.path / "metrics.jsonl").open("a") as file:
        file.writelines(
            json.dumps({"step": step, f"reward/{MARKUP}": step}) + "\n" for step in (3, 4)
        )
    assert report.main([str(run.path)]) == 0
    quiet = "no-first-run disable-gpu disable-quic disable-background-networking disable-component-update disable-sync"
    flags = [
        "headless",
        *quiet.split(),
        *["no-sandbox"] * (os.geteuid() == 0),
        f"user-data-dir={tmp_path}/profile",
    ]
    flags += [
        "host-resolver-rules=MAP * ~NOTFOUND",
        "enable-logging=stderr",
        "virtual-time-budget=3000",
        "dump-dom",
    ]
    command = [browser, *(f"--{flag}" for flag in flags), (run.path / "report.html").as_uri()]
    shown = subprocess.run(
        command, capture_output=True, text=True, timeout=launching.TIMEOUT, check=True
    )
    assert "CONSOLE" not in shown.stderr
    assert 'class="js-plotly-plot"' in shown.stdout
    assert "&lt;b id=bold&gt;x" in shown.stdout
    assert '<b id="bold">' not in shown.stdout
    assert "<title>ran" not in shown.stdout
