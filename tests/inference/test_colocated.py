"""`vllm.colocate` against a stand-in. `scripts.check_colocated` does the same with real vLLM."""

import sys

import pytest

from tests.helpers import tiny
from tests.helpers.fake_engine import FakeLLM, fake_package

COLOCATED = [
    "vllm.colocate=true",
    "optim.lr=2e-2",
    "rollout.temperature=0.7",
    "rollout.prompts=3",
    "rollout.max_new_tokens=4",
    "eval.every=0",
]


@pytest.fixture
def vllm(monkeypatch):
    package = fake_package()
    monkeypatch.setitem(sys.modules, "vllm", package)
    return package


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "option"),
    [("llama", "model.lora.rank=2"), ("mixtral", "parallel.mode=fsdp2"), ("bloom", "run.seed=1")],
)
def test_the_engine_wakes_with_each_new_version_and_sleeps_between(
    runs, vllm, tmp_path, family, option
):
    model = tiny.save_model(tmp_path / "model", family, tie_word_embeddings=True)
    run = runs.train(*COLOCATED, f"model.name={model}", option, "run.steps=3")
    assert max(run.column("policy/logprob_gap")) < 1e-4 < 1e-2 < abs(run.column("kl/ref")[-1])
    (engine,) = vllm.engines
    rollout = ["wake weights", "reload_weights", "wake kv_cache", "sleep 2"]
    assert engine.calls == ["sleep 2", *rollout * 3]


@pytest.mark.slow
def test_weights_that_did_not_take_effect_stop_the_run(runs, vllm, monkeypatch):
    monkeypatch.setattr(FakeLLM, "takes_effect", False)
    assert "has not taken all the weights" in runs.refusal(*COLOCATED)
    assert vllm.engines[0].calls[-1] == "sleep 2"


@pytest.mark.slow
def test_a_stop_string_ends_the_request_at_once(runs, vllm):
    options = [*COLOCATED, "run.steps=1", "rollout.max_new_tokens=30"]
    runs.train(*options)
    stopped = runs.train(*options, "rollout.stop=[a,b,c]")
    assert "stop" in {sample["ending"] for sample in stopped.samples}
    assert vllm.engines[1].sampled_tokens < vllm.engines[0].sampled_tokens


@pytest.mark.slow
def test_conversations_go_on_in_the_same_engine(runs, vllm):
    environment = ["env.name=tests.rollout.test_multi_turn:Echo", "env.max_turn_tokens=2"]
    run = runs.train(*COLOCATED, *environment, "rollout.max_new_tokens=10")
    assert max(run.column("policy/logprob_gap")) < 1e-4
    assert max(len(sample["transcript"]) for sample in run.samples) > 2


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("rollout.max_staleness=1", "take turns"),
        ("vllm.urls=[http://127.0.0.1:1]", "not both"),
        ("+vllm.engine_args.tensor_parallel_size=2", "cannot set tensor_parallel_size"),
    ],
)
def test_what_cannot_be_combined_with_it_is_refused(runs, vllm, option, message):
    assert message in runs.refusal(*COLOCATED, option)
    assert not vllm.engines


def test_a_missing_package_is_named(runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert "pip install vllm" in runs.refusal(*COLOCATED)
