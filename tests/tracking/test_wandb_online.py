"""The real wandb client, online, against a stand-in for its API on loopback."""

import json
import sys

import pytest

from rlhf.tracking import wandb_log
from rlhf.tracking.wandb_log import WandbLog
from tests.tracking.wandb_server import API_KEY

pytestmark = pytest.mark.slow

SECRET = "very-private-0123456789"


@pytest.fixture
def server(wandb_server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", API_KEY)
    return wandb_server


def leaky(completions, log_extra, password, other_key):
    log_extra("request", [f"sent {password} and {other_key}"] * len(completions))
    return [float(len(text)) for text in completions]


def logged_rewards(server):
    (run_id,) = server.runs
    return [row["reward/mean"] for row in server.history(run_id) if "reward/mean" in row]


def test_a_resumed_run_goes_on_in_the_same_online_run_with_its_labels(runs, server):
    options = [
        "wandb.mode=auto",
        "wandb.name=first try",
        "wandb.group=seeds",
        "wandb.tags=[ppo,tiny]",
        "wandb.notes=A note.",
        "wandb.samples=true",
    ]
    runs.train(*options, name="run")
    run = runs.train(*options, "run.steps=4", name="run")

    ((run_id, fields),) = server.runs.items()
    labels = [fields[name] for name in ("project", "displayName", "groupName", "tags", "notes")]
    assert labels == ["rlhf", "first try", "seeds", ["ppo", "tiny"], "A note."]
    assert json.loads(fields["config"])["run"]["value"]["steps"] == 4
    history = server.history(run_id)
    assert [row["step"] for row in history if "reward/mean" in row] == [1, 2, 3, 4]
    assert [row["step"] for row in history if "samples/train" in row] == [1, 2, 3, 4]
    assert logged_rewards(server) == run.column("reward/mean")
    assert server.exit_codes == [0, 0]
    assert "W&B failed" not in run.output
    assert f"/team/rlhf/runs/{run_id}" in run.output


def test_wandbs_own_variables_name_the_run_unless_a_key_does(runs, server, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    monkeypatch.setenv("WANDB_NAME", "their name")
    monkeypatch.setenv("WANDB_TAGS", "a,b")
    monkeypatch.setenv("WANDB_RUN_GROUP", "their group")
    monkeypatch.setenv("WANDB_RUN_ID", "their-id")
    (runs.folder / "logs").mkdir()
    monkeypatch.setenv("WANDB_DIR", str(runs.folder / "logs"))
    runs.train("wandb.mode=auto", "wandb.group=ours", "run.steps=1")
    assert list(server.runs) == ["their-id"]
    assert list(runs.folder.glob("logs/wandb/run-*-their-id"))
    fields = server.runs["their-id"]
    labels = [fields[name] for name in ("project", "displayName", "tags", "groupName")]
    assert labels == ["theirs", "their name", ["a", "b"], "ours"]


def test_the_steps_of_an_outage_arrive_once_it_is_over(runs, server, monkeypatch):
    log = WandbLog.log

    def log_through_an_outage(self, record):
        step = record.metrics["step"]
        server.is_down = step in (2, 3)
        log(self, record)
        if step == 3:
            assert server.has_refused.wait(30)

    monkeypatch.setattr(WandbLog, "log", log_through_an_outage)
    run = runs.train("wandb.mode=online", "run.steps=4")
    assert len(run.column("reward/mean")) == 4
    assert logged_rewards(server) == run.column("reward/mean")


def test_a_run_ends_although_wandb_never_comes_back(runs, server, monkeypatch):
    log = WandbLog.log

    def log_after_going_down(self, record):
        server.is_down = True
        log(self, record)

    monkeypatch.setattr(WandbLog, "log", log_after_going_down)
    monkeypatch.setattr(wandb_log, "FINISH_TIMEOUT_SECONDS", 1)
    run = runs.train("wandb.mode=online")
    assert (run.path / "final").is_dir()
    assert server.has_refused.is_set()
    assert server.exit_codes == []


def test_a_run_logs_offline_if_wandb_is_down_at_the_start(runs, server, monkeypatch):
    server.is_down = True
    monkeypatch.setattr(wandb_log, "START_TIMEOUT_SECONDS", 2)
    run = runs.train("wandb.mode=online")
    assert "Logging offline" in run.output
    assert len(list(run.path.glob("wandb/offline-run-*/*.wandb"))) == 1


def test_no_secret_reaches_wandb_the_run_folder_or_the_terminal(runs, server, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", SECRET[::-1])
    options = [
        "wandb.mode=online",
        "wandb.samples=true",
        f"reward.function={__name__}:leaky",
        f"+reward.kwargs.password={SECRET}",
        "+reward.kwargs.other_key=${oc.env:OTHER_KEY}",
    ]
    monkeypatch.setattr(sys, "argv", ["train.py", *options])
    run = runs.train(*options)

    arguments = json.loads(server.uploads["wandb-metadata.json"])["args"]
    assert arguments[0] == "wandb.mode=online"
    assert run.samples[0]["extras"]["request"] == "sent ??? and ${oc.env:OTHER_KEY}"
    files = [file.read_bytes() for file in run.path.rglob("*") if file.is_file()]
    everything = b"".join([*server.bodies, *files, run.output.encode()])
    for secret in (SECRET, SECRET[::-1]):
        assert secret.encode() not in everything
