"""What each release stored still opens, and gives what that release gave.

`record.py` made each fixture with its release. Never record one again.
"""

import json
import shutil
from pathlib import Path

import pytest

import rlhf
from rlhf import evaluate, report
from rlhf.data.token_cache import StoredRows
from tests.helpers.running import ROOT

FIXTURES = {release: ROOT / f"tests/fixtures/release-{release}" for release in ("0.1.0", "0.2.0")}
EXPECTED = {
    release: json.loads((folder / "expected.json").read_text())
    for release, folder in FIXTURES.items()
}
each_release = pytest.mark.parametrize("release", FIXTURES)


@pytest.fixture(autouse=True)
def _work_in_a_copy(release, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES[release], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLHF_CACHE_DIR", str(tmp_path / "cache"))


def stored_metrics(release, name):
    lines = (FIXTURES[release] / "stored" / name / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def assert_reproduces(metrics, expected):
    """Check that each released metric is logged, and equal unless it depends on the clock."""
    assert set(expected) <= set(metrics)
    # Explained variance was measured against targets that held the critic's own values.
    skipped = ("perf/", "critic/explained_variance")
    results = {name: value for name, value in expected.items() if not name.startswith(skipped)}
    assert {name: metrics[name] for name in results} == pytest.approx(results, rel=1e-3, abs=1e-5)


def read_cache():
    return {file.name: file.read_bytes() for file in Path("cache/vstar").glob("*.jsonl")}


@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in EXPECTED for name in EXPECTED[release]]
)
def test_a_stored_run_resumes_and_takes_the_same_next_step(release, name):
    result = rlhf.fit(f"stored/{name}/config.yaml", {"run.steps": 3})
    assert result.metrics[:-1] == stored_metrics(release, name)
    assert_reproduces(result.metrics[-1], EXPECTED[release][name]["step_3"])


@pytest.mark.parametrize(
    ("release", "name"), [("0.1.0", "lora_ppo"), ("0.2.0", "default_ppo"), ("0.2.0", "choice_mlp")]
)
def test_repeating_an_old_command_keeps_the_critic_and_its_lambda(release, name):
    keys = {"run.dir": f"stored/{name}", "run.steps": 3}
    last = rlhf.fit(f"{name}.yaml", keys).metrics[-1]
    assert_reproduces(last, EXPECTED[release][name]["step_3"])
    assert "critic/lr" in rlhf.fit(f"{name}.yaml", keys | {"run.steps": 4}).metrics[-1]


@pytest.mark.parametrize("release", ["0.2.0"])
def test_a_stored_run_keeps_its_values_whenever_its_old_command_is_repeated(release):
    def repeat(steps, **keys):
        keys |= {"run.dir": "stored/default_ppo", "run.steps": steps}
        return rlhf.fit("default_ppo.yaml", keys).metrics[-1]

    assert_reproduces(repeat(3), EXPECTED[release]["default_ppo"]["step_3"])
    assert repeat(4)["policy/lr"] == 1e-6
    assert repeat(5, **{"optim.lr": "auto"})["policy/move"] > 1e-3


@each_release
@pytest.mark.parametrize("name", ["apo", "apo_builtin"])
def test_a_stored_vstar_cache_is_used_without_sampling_again(release, name):
    stored_cache = read_cache()
    result = rlhf.fit(f"{name}.yaml", {"algorithm": "apo", "run.dir": "again"})
    assert read_cache() == stored_cache
    assert result.metrics[1]["perf/vstar_seconds"] == 0
    assert_reproduces(result.metrics[-1], stored_metrics(release, name)[-1])


@pytest.mark.parametrize("release", ["0.2.0"])
def test_a_stored_token_cache_still_reads(release):
    files = sorted(Path("cache/tokens").glob("*.tokens"))
    assert len(files) > 1
    for file in files:
        assert any(StoredRows(file).scan.kept)


@each_release
@pytest.mark.parametrize("name", ["choice_mlp", "choice_encoder"])
def test_a_stored_choice_policy_gives_the_same_probabilities(release, name):
    expected = EXPECTED[release][name]
    policy = rlhf.load_choice_policy(f"stored/{name}/final")
    probabilities = policy.probabilities(**expected["question"])
    assert probabilities == pytest.approx(expected["probabilities"], abs=1e-6)


@pytest.mark.parametrize(
    ("release", "name", "folder"),
    [
        *((release, name, f"{name}/final") for release in FIXTURES for name in ("lora_ppo", "apo")),
        ("0.2.0", "lora_ppo", "lora_ppo-export"),
    ],
)
def test_a_stored_export_scores_what_its_run_logged(release, name, folder, capsys):
    assert evaluate.main([f"+recipe={name}.yaml", f"model.name=stored/{folder}"]) == 0
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    logged = stored_metrics(release, name)[-1]
    assert_reproduces(scores, {key: logged[key] for key in logged if key.startswith("eval/")})


@each_release
def test_stored_runs_give_a_report(release):
    names = EXPECTED[release]
    assert report.main([*(f"stored/{name}" for name in names), "--output", "all.html"]) == 0
    page = Path("all.html").read_text()
    assert all(f">{name}</h1>" in page for name in names)
