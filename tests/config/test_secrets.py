"""A secret reaches the user's code, and no file, message or printed config."""

import uuid
from dataclasses import asdict

import pytest
import yaml

import rlhf
from rlhf import train
from rlhf.config import secrets
from rlhf.config.keys import with_changes
from rlhf.config.loader import compose_config, load_config
from rlhf.config.resolution import resolve
from rlhf.config.secrets import changed_settings, hidden_value_digests, redact, stored_form
from rlhf.errors import UserError
from rlhf.tracking.console import printable
from rlhf.tracking.rows import json_safe

REFERENCE = "${oc.env:VALUE}"
# Each puts the variable into the config in another way.
PLACEMENTS = [
    {"env.kwargs.api_key": REFERENCE},
    {"env.kwargs.client.headers": [{"x": f"Bearer {REFERENCE}"}, 3]},
    {"env.kwargs.first": REFERENCE, "reward.kwargs.second": "copy of ${env.kwargs.first}"},
    {"env.kwargs.inner.first": REFERENCE, "reward.kwargs.whole": "${env.kwargs.inner}"},
    {"env.kwargs.name": "VALUE", "env.kwargs.second": "${oc.env:${.name}}"},
    {"reward.terms.a": {"function": "a.py:b", "kwargs": {"api_key": REFERENCE}}},
    {"rollout.stop": [REFERENCE], "data.system_prompt": f"The password is {REFERENCE}."},
    {"data.path": f"https://example.invalid/{REFERENCE}/rows.jsonl"},
]

REWARD = """
def score(completion_ids, api_key, password, fails=False):
    assert api_key.startswith("sk-")
    if fails:
        raise PermissionError(f"the server refused {api_key}")
    return [float(sum(ids) % 3) for ids in completion_ids]
"""


def new_secret():
    """A process remembers the secrets that it has seen, so each test needs its own."""
    return f"sk-1{uuid.uuid4().hex}"


@pytest.fixture
def secret(monkeypatch):
    value = new_secret()
    monkeypatch.setenv("VALUE", value)
    return value


def config_with(values):
    return compose_config({"recipe": "quickstart", "hardware": "cpu", **values})


def files_holding(text, folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    return [file for file in files if text.encode() in file.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("values", PLACEMENTS)
def test_what_came_from_the_environment_is_stored_unresolved(secret, values, tmp_path):
    config = config_with(values)
    assert secret in str(config)
    stored = yaml.safe_dump(stored_form(config))
    assert secret not in stored + str(hidden_value_digests(config))
    assert redact(f"refused {secret}") == f"refused {REFERENCE}"
    (tmp_path / "config.yaml").write_text(stored)
    assert load_config([f"+recipe={tmp_path}/config.yaml"]) == config


@pytest.mark.slow
@pytest.mark.parametrize("values", PLACEMENTS)
def test_a_changed_variable_is_noticed_and_neither_value_is_shown(secret, values, monkeypatch):
    config = config_with(values)
    current_format = (stored_form(config), hidden_value_digests(config))
    released_format = (asdict(config), None)
    rotated = new_secret()
    monkeypatch.setenv("VALUE", rotated)
    later = config_with(values)
    for saved, digests in (current_format, released_format):
        assert changed_settings(saved, config, digests) == {}
        changes = changed_settings(saved, later, digests)
        assert changes
        assert secret not in str(changes)
        assert rotated not in str(changes)


def test_a_released_checkpoints_secret_is_not_shown_once_the_key_is_typed_in():
    old = new_secret()
    saved = asdict(config_with({"env.kwargs.login": "guest"}))
    saved["env"]["kwargs"]["login"] = old
    changes = changed_settings(saved, config_with({"env.kwargs.login": "guest"}))
    assert changes == {"env.kwargs.login": "env.kwargs.login has another value, now guest"}


def test_a_typed_credential_is_left_out_and_must_be_given_again(tmp_path):
    typed = new_secret()
    kwargs = {"api_key": typed, "header": "Bearer ${.api_key}", "eos_token": "</s>"}
    config = config_with({"env.kwargs": kwargs})
    assert config.env.kwargs["header"] == f"Bearer {typed}"
    assert stored_form(config)["env"]["kwargs"] == kwargs | {"api_key": "???"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored_form(config)))
    recipe = f"+recipe={tmp_path}/config.yaml"
    with pytest.raises(UserError, match=r"env\.kwargs\.api_key has no value"):
        load_config([recipe])
    assert load_config([recipe, f"env.kwargs.api_key={typed}"]) == config


@pytest.mark.parametrize(
    ("key", "variable", "value", "is_hidden"),
    [
        ("wandb.group", "EXPERIMENT", "reward", False),
        ("env.kwargs.end", "EOS_TOKEN", "</answer>", False),
        ("env.kwargs.judge", "JUDGE", "Qwen/Qwen2.5-0.5B-Instruct", False),
        ("data.system_prompt", "SYSTEM", "Answer in one line.", False),
        ("env.kwargs.password", "CHOSEN", "opensesame", True),
        ("env.kwargs.first", "DB_PASS", "correct horse", True),
        ("env.kwargs.first", "SERVICE_API_KEY", "swordfish", True),
        ("env.kwargs.first", "SOMETHING", "sk-a81Kq0zPx7Tn55Lw", True),
        ("env.kwargs.first", "DATABASE", "postgres://me:mine@localhost/rows", True),
    ],
)
def test_results_are_changed_for_a_credential_and_for_no_harmless_value(
    monkeypatch, key, variable, value, is_hidden
):
    monkeypatch.setattr(secrets, "_placeholders", {})
    monkeypatch.setenv(variable, value)
    reference = f"${{oc.env:{variable}}}"
    resolve({key: reference})
    shown = reference if is_hidden else value
    assert json_safe({f"eval/{value}": [f"a {value}"]}) == {f"eval/{shown}": [f"a {shown}"]}
    assert printable(value) == shown
    assert redact(value) == reference


def test_folders_and_numbers_from_the_environment_stay_readable(monkeypatch, tmp_path):
    monkeypatch.setenv("SCRATCH", str(tmp_path / "new"))
    monkeypatch.setenv("SEED", "1234567")
    config = config_with({"run.dir": "${oc.env:SCRATCH}/x", "run.seed": "${oc.env:SEED}"})
    message = f"Seed 1234567 is in {config.run.dir}."
    assert redact(message) == message
    assert stored_form(config)["run"]["seed"] == 1234567
    assert stored_form(config)["run"]["dir"] == "${oc.env:SCRATCH}/x"
    assert stored_form(with_changes(config, {"run.dir": "other"}))["run"]["dir"] == "other"


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--cfg job", "--cfg job --resolve", "--cfg all --resolve", "--info config"]
)
def test_a_printed_config_holds_no_secret(secret, capsys, flags):
    typed = new_secret()
    overrides = [f"env.kwargs.login={REFERENCE}", f"env.kwargs.api_key={typed}"]
    assert train.main(["+recipe=quickstart", "hardware=cpu", *overrides, *flags.split()]) == 0
    output = capsys.readouterr().out
    assert f"login: {REFERENCE}" in output
    assert secret not in output
    assert typed not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    "key", ["optim.lr", "hardware", "critic.kind", "reward.terms.a.weight", "recipe", "algorithm"]
)
def test_the_refusal_of_a_value_does_not_quote_a_secret(secret, capsys, key):
    for flags in ([], ["--multirun"]):
        assert train.main(["+recipe=quickstart", "hardware=cpu", f"{key}={REFERENCE}", *flags]) == 2
        assert secret not in "".join(capsys.readouterr())
    with pytest.raises(UserError) as refusal:
        rlhf.fit("quickstart", {"hardware": "cpu", key: REFERENCE})
    assert secret not in str(refusal.value)


def test_a_sweep_that_hydra_would_save_refuses_a_typed_credential(capsys, tmp_path):
    arguments = ["-m", f"hydra.sweep.dir={tmp_path}/sweep", f"env.kwargs.api_key={new_secret()}"]
    assert train.main(["+recipe=quickstart", *arguments]) == 2
    assert "from the environment" in capsys.readouterr().err
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_no_file_or_message_of_a_run_holds_a_secret(runs, secret, tmp_path, monkeypatch):
    (tmp_path / "keyed.py").write_text(REWARD)
    typed = new_secret()
    overrides = [
        f"reward.function={tmp_path}/keyed.py:score",
        f"reward.kwargs.api_key={REFERENCE}",
        f"reward.kwargs.password={typed}",
        "reward.retries=0",
        "wandb.mode=offline",
    ]
    first = runs.train(*overrides, name="run")
    rotated = new_secret()
    monkeypatch.setenv("VALUE", rotated)
    resumed = runs.train(*overrides, "run.steps=3", name="run")
    failure = runs.refusal(*overrides, "run.steps=4", "reward.kwargs.fails=true", name="run")

    assert resumed.column("step") == [0, 1, 2, 3]
    assert "reward.kwargs.api_key has another value" in resumed.output
    assert f"the server refused {REFERENCE}" in failure
    holders = {file.suffix for file in files_holding(REFERENCE, first.path)}
    assert holders >= {".yaml", ".json", ".html", ".wandb"}
    for value in (secret, rotated, typed):
        assert value not in first.output + resumed.output + failure
        assert files_holding(value, tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("run.seed=${oc.env:SETTING}", ("1", "2")),
        ("algorithm.loss.clip_high='${oc.decode:${oc.env:SETTING}}'", ("0.2", "0.3")),
    ],
)
def test_a_resume_is_refused_when_a_variable_changes_what_is_fixed(
    runs, monkeypatch, override, values
):
    monkeypatch.setenv("SETTING", values[0])
    runs.train(override, "run.steps=1", name="run")
    assert runs.train(override, name="run").column("step") == [0, 1, 2]
    monkeypatch.setenv("SETTING", values[1])
    assert override.partition("=")[0] in runs.refusal(override, "run.steps=3", name="run")
