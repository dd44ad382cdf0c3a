"""W&B's mode, login, host and project come from wandb's own settings."""

import pytest
import wandb

from rlhf import UserError
from rlhf.config.schema import WandbConfig
from rlhf.tracking.wandb_log import choose_mode, project_name
from tests.tracking.wandb_server import API_KEY


@pytest.fixture(autouse=True)
def _ask_no_server(wandb_server):
    yield
    assert wandb_server.bodies == []


def log_in(tmp_path, host):
    """Store a key as `wandb login` does."""
    (tmp_path / "netrc").write_text(f"machine {host}\n  login user\n  password {API_KEY}\n")


def write_settings(tmp_path, **settings):
    """Store settings as `wandb offline`, `wandb init` and `wandb login --host` do."""
    lines = [f"{name} = {value}" for name, value in settings.items()]
    (tmp_path / "wandb-config").mkdir()
    (tmp_path / "wandb-config/settings").write_text("\n".join(["[default]", *lines]))


def test_a_login_to_wandbs_default_host_is_recognised(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_BASE_URL")
    log_in(tmp_path, wandb.Settings().base_url.removeprefix("https://"))
    assert choose_mode(WandbConfig()) == "online"


def test_only_a_login_to_the_host_in_the_settings_counts(tmp_path, monkeypatch, wandb_server):
    monkeypatch.delenv("WANDB_BASE_URL")
    write_settings(tmp_path, base_url=wandb_server.url)
    log_in(tmp_path, "other.invalid")
    assert choose_mode(WandbConfig()) == "disabled"
    log_in(tmp_path, wandb_server.url.removeprefix("http://"))
    assert choose_mode(WandbConfig()) == "online"


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_auto_follows_the_settings_file_and_a_key_of_ours_wins(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("WANDB_API_KEY", API_KEY)
    write_settings(tmp_path, mode=mode, project="theirs")
    assert choose_mode(WandbConfig()) == mode
    assert choose_mode(WandbConfig(mode="online")) == "online"
    assert project_name(WandbConfig()) == "theirs"
    assert project_name(WandbConfig(project="ours")) == "ours"


def test_a_variable_that_changes_between_two_runs_is_seen(monkeypatch):
    assert choose_mode(WandbConfig()) == "disabled"
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert choose_mode(WandbConfig()) == "offline"


@pytest.mark.parametrize(
    ("environment", "advice"),
    [
        ({}, "`wandb login`"),
        ({"WANDB_MODE": "disabled"}, "wandb.mode=online"),
        ({"WANDB_MODE": "sideways"}, "WANDB_ variables"),
        ({"WANDB_API_KEY": "too-short"}, "`wandb login --relogin`"),
    ],
)
def test_one_line_says_that_wandb_is_off_and_how_to_turn_it_on(
    runs, monkeypatch, environment, advice
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    run = runs.train("wandb.mode=auto", "run.steps=1", "eval.every=0")
    (line,) = [line for line in run.output.splitlines() if "W&B" in line]
    assert "W&B is off" in line
    assert advice in line


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (WandbConfig(mode="online"), "not logged in"),
        (WandbConfig(mode="offline", project="a/b"), "wandb.project"),
        (WandbConfig(mode="offline", tags=["x" * 65]), "wandb.tags"),
    ],
)
def test_what_wandb_would_refuse_is_refused_at_once(options, message):
    with pytest.raises(UserError, match=message):
        choose_mode(options)
