"""LoRA runs that release 0.1.0 stored on experts and multimodal checkpoints still open.

`record_families.py` made the fixture with that release. Never record it again.
"""

import json
import shutil

import pytest

import rlhf
from rlhf.checkpoint.formats import read_checkpoint
from rlhf.models.loading.stored_names import adapted_paths
from tests.helpers.adapters import assert_same_logits, load
from tests.helpers.running import ROOT
from tests.release.test_stored_formats import assert_reproduces

FIXTURE = ROOT / "tests/fixtures/release-0.1.0-families"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _work_in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def resume(name, steps, **overrides):
    return rlhf.fit(f"stored/{name}/config.yaml", {"run.steps": steps} | overrides)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_5", "gemma3"])
def test_a_stored_run_takes_the_same_next_step(name):
    assert_reproduces(resume(name, 3).metrics[-1], EXPECTED[name])


def test_a_run_that_left_out_the_experts_does_so_through_every_resume():
    resume("mixtral", 3)
    checkpoint = read_checkpoint(resume("mixtral", 4).path / "checkpoints/step-000004")
    paths = adapted_paths([name for name, _ in checkpoint.weights()], "policy")
    assert {path.split(".")[2] for path in paths} == {"self_attn"}


def test_a_run_whose_sampler_lacked_the_experts_adapters_now_samples_with_them():
    assert EXPECTED["glm4_moe"]["policy/logprob_gap"] > 1e-3
    assert resume("glm4_moe", 3).metrics[-1]["policy/logprob_gap"] < 1e-5


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_adapter_is_what_its_checkpoint_exports_today(name):
    stored = load(f"stored/{name}/final")
    shutil.rmtree(f"stored/{name}/final")
    assert_same_logits(resume(name, 2).model, stored)


def test_an_option_that_the_release_lacked_cannot_change_in_a_resume():
    with pytest.raises(rlhf.UserError, match=r"model\.lora\.rslora was False, now True"):
        resume("mixtral", 3, **{"model.lora.rslora": True})
