"""What release 0.1.0 stored still opens, and gives what that release gave.

`record.py` made the fixture with that release. Never record it again.
"""

import json
import shutil
from pathlib import Path

import pytest

import rlhf
from rlhf import evaluate, report
from tests.helpers.running import ROOT

FIXTURE = ROOT / "tests/fixtures/release-0.1.0"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def _work_in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLHF_CACHE_DIR", str(tmp_path / "cache"))


def stored_metrics(name):
    lines = (FIXTURE / "stored" / name / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def assert_reproduces(metrics, expected):
    """Check that each released metric is logged, and equal unless it depends on the clock."""
    assert set(expected) <= set(metrics)
    results = {name: value for name, value in expected.items() if not name.startswith("perf/")}
    assert {name: metrics[name] for name in results} == pytest.approx(results, rel=1e-3, abs=1e-5)


def read_cache():
    return {file.name: file.read_bytes() for file in Path("cache/vstar").glob("*.jsonl")}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_run_resumes_and_takes_the_same_next_step(name):
    result = rlhf.fit(f"stored/{name}/config.yaml", {"run.steps": 3})
    assert result.metrics[:-1] == stored_metrics(name)
    assert_reproduces(result.metrics[-1], EXPECTED[name]["step_3"])


@pytest.mark.parametrize("name", ["apo", "apo_builtin"])
def test_a_stored_vstar_cache_is_used_without_sampling_again(name):
    stored_cache = read_cache()
    result = rlhf.fit(f"{name}.yaml", {"algorithm": "apo", "run.dir": "again"})
    assert read_cache() == stored_cache
    assert result.metrics[1]["perf/vstar_seconds"] == 0
    assert_reproduces(result.metrics[-1], stored_metrics(name)[-1])


@pytest.mark.parametrize("name", ["choice_mlp", "choice_encoder"])
def test_a_stored_choice_policy_gives_the_same_probabilities(name):
    policy = rlhf.load_choice_policy(f"stored/{name}/final")
    probabilities = policy.probabilities(**EXPECTED[name]["question"])
    assert probabilities == pytest.approx(EXPECTED[name]["probabilities"], abs=1e-6)


@pytest.mark.parametrize("name", ["lora_ppo", "apo"])
def test_a_stored_export_scores_what_its_run_logged(name, capsys):
    assert evaluate.main([f"+recipe={name}.yaml", f"model.name=stored/{name}/final"]) == 0
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    logged = stored_metrics(name)[-1]
    assert_reproduces(scores, {key: logged[key] for key in logged if key.startswith("eval/")})


def test_stored_runs_give_a_report():
    assert report.main([*(f"stored/{name}" for name in EXPECTED), "--output", "all.html"]) == 0
    page = Path("all.html").read_text()
    assert all(f">{name}</h1>" in page for name in EXPECTED)
