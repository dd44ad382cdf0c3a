"""A teacher on the suite's stand-in for a vLLM server."""

import pytest

from rlhf.inference.vllm import teacher as served_teacher
from rlhf.utils import retries
from tests.agents.test_training import FORKING, forking
from tests.distillation import slow_distillation as slow
from tests.distillation.test_losses import CONVERSATION, check
from tests.helpers import tiny
from tests.helpers.fake_vllm import FakeVllm
from tests.helpers.running import provided

pytestmark = pytest.mark.slow


@pytest.fixture
def server(teacher, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)
    server = FakeVllm(teacher)
    yield server
    server.stop()


@pytest.fixture
def served(distill, server):
    return [*distill, f"teacher.url={server.url}", "teacher.name=base", "vllm.retries=2"]


def scoring_requests(server):
    return [body for _, body in server.requests if "prompt_logprobs" in body]


def test_a_step_on_conversations_matches_float64(runs, served, server, teacher, monkeypatch):
    monkeypatch.setattr(served_teacher, "_TOKENS_PER_REQUEST", 30)
    check(runs, [*served, *CONVERSATION.split(), "rollout.max_new_tokens=16"], slow.load(teacher))
    assert len(scoring_requests(server)) > 2


def test_an_agent_that_returns_no_reward_is_distilled_alike_by_either_teacher(runs, tmp_path):
    tokenizer = tiny.make_tokenizer(chat=True)
    policy = tiny.save_model(tmp_path / "policy", tokenizer=tokenizer)
    teacher = tiny.save_model(tmp_path / "teacher", tokenizer=tokenizer, seed=3)
    options = [*FORKING, "agent.function=python:agent", f"model.name={policy}", "algorithm=distill"]

    def agent(row, base_url, api_key):
        forking(row, base_url, api_key)

    server = FakeVllm(teacher)
    try:
        with provided({"agent": agent}):
            local = runs.train(*options, f"teacher.name={teacher}")
            served = runs.train(*options, "teacher.name=base", f"teacher.url={server.url}")
    finally:
        server.stop()
    assert min(local.column("reward/forks")) >= 1
    for name in ("teacher/kl", "policy/grad_norm"):
        assert served.column(name) == pytest.approx(local.column(name), rel=1e-3)


def test_more_sequences_than_a_request_may_hold_are_sent_in_several(runs, served, server, teacher):
    server.max_prompts = 2
    check(runs, served, slow.load(teacher))
    assert max(len(body["prompt"]) for body in scoring_requests(server)) == 2


def test_padding_that_the_policy_samples_is_not_sent(runs, served, teacher, tmp_path):
    wide = tiny.save_model(tmp_path / "wide", vocab_size=tiny.VOCABULARY + 8, seed=5)
    check(runs, [*served, f"model.name={wide}"], slow.load(teacher))


def test_a_run_outlasts_failures_and_equals_one_with_a_local_teacher(runs, distill, served, server):
    failures = {3: (503, "busy"), 5: "hang up", 6: (200, {"choices": []})}

    def interfere(route, body):
        return "prompt_logprobs" in body and failures.pop(len(scoring_requests(server)), None)

    server.interfere = interfere
    run = runs.train(*served)
    assert not failures
    for ours, expected in zip(run.results, runs.train(*distill).results, strict=True):
        assert ours == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_a_server_that_comes_back_with_another_model_stops_the_run_and_its_resume(
    runs, served, server
):
    def interfere(route, body):
        if "prompt_logprobs" in body and len(scoring_requests(server)) == 3:
            server.folder = "another"
            return "hang up"
        return None

    server.interfere = interfere
    assert "now serves another model" in runs.refusal(*served, "eval.every=0", name="run")
    assert "what teacher.name gives is not" in runs.refusal(*served, "eval.every=0", name="run")


def test_the_server_is_checked_before_the_run_begins(runs, served, server):
    def refusal(*options):
        message = runs.refusal(*served, *options, name="run")
        assert not (runs.folder / "run").exists()
        return message

    assert "Set it to one of: base" in refusal("teacher.name=other")
    server.max_model_len = 6
    assert "5-token context of base" in refusal()

    logits = [None, {"1": {"logprob": 7.5}}, {"2": {"logprob": -1.0}}]
    reply = (200, {"choices": [{"index": 0, "prompt_logprobs": logits}]})
    server.interfere = lambda route, body: route == "/v1/completions" and reply
    assert "--logprobs-mode" in refusal()
    server.tokenizer = tiny.make_tokenizer(list("abcdefghji"))
    assert "another vocabulary" in refusal()
    server.interfere = lambda route, body: "hang up"
    assert "correct teacher.url" in refusal()
