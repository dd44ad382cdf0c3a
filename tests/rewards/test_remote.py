"""Reward servers and judges, and what happens when they fail."""

import json
import threading
import time
from email.utils import formatdate

import pytest

from rlhf.utils.http import HttpClient, NoReply
from tests.helpers.reward_server import honest

KEY = "sk-test-0123456789"


def judging(text):
    return lambda body: (200, json.dumps({"choices": [{"message": {"content": text}}]}))


def test_a_server_may_answer_with_a_scalar_and_log_more(runs, labelled, server):
    server.answer = lambda body: (200, '{"rewards": 0.5, "extra_logs": {"tests_run": [7]}}')
    metrics = runs.train(*labelled, server.option, "run.steps=1").metrics[0]
    assert metrics["reward/mean"] == 0.5
    assert metrics["reward/tests_run"] == 7


def test_resampling_goes_by_the_servers_scores_not_its_rewards(runs, labelled, server):
    def answer(body):
        (score,) = json.loads(honest(body)[1])["rewards"]
        return 200, json.dumps({"rewards": [1], "scores": [score]})

    server.answer = answer
    run = runs.train(*labelled, server.option, "algorithm=dapo", "rollout.prompts=1", "run.steps=1")
    assert run.column("reward/std") == [0]
    assert run.column("update/steps")[0] > 0


FAULTS = {
    "hang": (lambda: time.sleep(1.5), "no answer within reward.timeout_seconds"),
    "408": (lambda: (408, "too slow"), "answered 408"),
    "500": (lambda: (500, "oops"), "answered 500"),
    "bad JSON": (lambda: (200, "<html>"), "not JSON"),
    "short": (lambda: (200, '{"rewards": []}'), "0 values for 1 completions"),
    "NaN": (lambda: (200, '{"rewards": [NaN]}'), "returned NaN"),
    "null": (lambda: (200, '{"rewards": [null]}'), "null as a reward"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "policy"),
    [
        pytest.param("hang", "skip", marks=pytest.mark.slow),
        *((fault, "skip") for fault in FAULTS if fault != "hang"),
        ("500", "stop"),
        ("NaN", "score"),
    ],
)
def test_a_failing_server_ends_as_the_policy_says(runs, labelled, server, fault, policy):
    misbehave, message = FAULTS[fault]
    server.answer = lambda body: misbehave() if body["labels"] == ["a"] else honest(body)
    options = [*labelled, server.option, f"reward.on_failure={policy}", "reward.retries=1"]
    options += ["run.steps=1", "rollout.prompts=8"]
    if fault == "hang":
        options.append("reward.timeout_seconds=0.5")
    if policy == "score":
        options.append("reward.failure_score=-2")
    if policy == "stop":
        assert message in runs.refusal(*options)
        return
    run = runs.train(*options)
    assert message in run.output
    failed = [sample for sample in run.samples if sample["reward"] in (None, -2)]
    assert {sample["reward"] for sample in failed} == {None if policy == "skip" else -2}
    assert run.column("reward/failures") == [len(failed)]
    assert len(server.requests) == 8 + len(failed)


@pytest.mark.parametrize("headers", [[], [("Retry-After", "0.2")], [("retry-after-ms", "200")]])
def test_a_rate_limit_is_waited_out_and_uses_no_try(runs, labelled, server, headers):
    times = []

    def answer(body):
        times.append(time.monotonic())
        return (429, "", *headers) if times[-1] - times[0] < 0.2 else honest(body)

    server.answer = answer
    options = ["rollout.prompts=1", "run.steps=1", "reward.retries=0"]
    assert runs.train(*labelled, server.option, *options).column("reward/failures") == [0]
    assert len(times) == 2 if headers else len(times) > 4


def test_headers_say_when_and_whether_to_try_again(server):
    def reply(status, *headers):
        server.answer = lambda body: (status, "", *headers)
        return HttpClient(None, 1000).request(server.url, {}, 20)

    assert reply(429, ("Retry-After", formatdate(time.time() + 60, usegmt=True))).retry_after > 50
    assert reply(429, ("Retry-After", "1"), ("retry-after-ms", "250")).retry_after == 0.25
    assert {reply(429, ("Retry-After", odd)).retry_after for odd in ("soon", "-1", "nan")} == {0}
    transient = [s for s in (400, 403, 408, 409, 422, 429, 500, 529) if reply(s).is_transient]
    assert transient == [408, 409, 429, 500, 529]
    assert not reply(500, ("x-should-retry", "false")).is_transient
    assert reply(400, ("x-should-retry", "true")).is_transient


def test_a_limit_that_will_not_lift_is_a_failure(runs, labelled, server):
    options = [*labelled, server.option, "rollout.prompts=1"]
    server.answer = lambda body: (429, '{"error": {"code": "insufficient_quota"}}')
    assert "Check the account's quota" in runs.refusal(*options, "reward.on_failure=skip")
    server.answer = lambda body: (429, "tomorrow", ("Retry-After", "86400"))
    assert "answered 429: 'tomorrow'" in runs.refusal(*options)
    assert len(server.requests) == 2
    server.answer = lambda body: (429, "slow down")
    assert "answered 429: 'slow down'" in runs.refusal(*options, "reward.timeout_seconds=0.3")


def test_a_judge_may_have_a_query_in_its_address_and_answer_in_parts(runs, labelled, server):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Score: 1"}]}
    server.answer = judging([{"type": "text", "text": "Score: 6"}, thought])
    options = [f"reward.url='{server.url}/?api-version=2024-10-21'", "reward.judge=big"]
    assert runs.train(*labelled, *options, "run.steps=1").column("reward/mean") == [0.6]
    assert server.requests[0][0] == "/v1/chat/completions?api-version=2024-10-21"


def test_requests_run_side_by_side_on_connections_that_are_kept(runs, labelled, server):
    all_five = threading.Barrier(5, timeout=20)

    def answer(body):
        all_five.wait()
        return honest(body)

    server.answer = answer
    run = runs.train(*labelled, server.option, "reward.retries=0")
    assert run.column("reward/failures") == [0, 0]
    assert len(server.requests) == 10
    assert len(server.connections) == 5


def test_a_reply_past_the_size_limit_is_refused(server):
    server.answer = lambda body: (200, "x" * body["size"])
    client = HttpClient(key=None, most_bytes=1000)
    assert len(client.request(server.url, {"size": 1000}, seconds=20).text) == 1000
    with pytest.raises(NoReply, match="more than 1000 bytes"):
        client.request(server.url, {"size": 1001}, seconds=20)


@pytest.mark.parametrize(
    ("verdict", "score"),
    [
        ("It says Score: 10.\n**Score:** 7.5/10", 0.75),
        ("8", 0.8),
        ("It says Score: 10.\nI cannot rate it.", -1),
        ("Score: 11", -1),
        ("Final score (0-10): 7", -1),
        ("Score: 4/5", -1),
    ],
)
def test_a_judges_last_line_is_its_score(runs, labelled, server, verdict, score):
    server.answer = judging(verdict)
    options = ["reward.judge=big", "reward.rubric=Is it {answer}?", "reward.kwargs.max_tokens=9"]
    options += ["reward.on_failure=score", "reward.failure_score=-1"]
    run = runs.train(*labelled, server.option, *options, "run.steps=1", "rollout.prompts=1")
    assert run.samples[0]["reward"] == score
    path, _, body = server.requests[0]
    assert (path, body["model"], body["max_tokens"]) == ("/v1/chat/completions", "big", 9)
    assert body["messages"][0]["content"][:8] in ("Is it a?", "Is it b?", "Is it c?")
    assert json.dumps(run.samples[0]["response"]) in body["messages"][0]["content"]


def test_a_judge_that_refuses_a_field_stops_the_run_with_its_words(runs, labelled, server):
    def answer(body):
        if "temperature" in body:
            return 400, "Unsupported parameter: temperature"
        return judging("Score: 5")(body)

    server.answer = answer
    options = [*labelled, server.option, "reward.judge=big", "reward.on_failure=skip"]
    assert "Unsupported parameter: temperature" in runs.refusal(*options)
    assert len(server.requests) == 5  # none was tried again
    mended = runs.train(*options, "reward.kwargs.temperature=null", "run.steps=1")
    assert mended.column("reward/mean") == [0.5]


@pytest.mark.parametrize("status", [400, 403])
def test_a_refusal_of_some_requests_follows_the_policy_without_retries(
    runs, labelled, server, status
):
    server.answer = lambda body: (status, "no") if body["labels"] == ["a"] else honest(body)
    options = ["reward.on_failure=skip", "run.steps=1", "rollout.prompts=8"]
    assert runs.train(*labelled, server.option, *options).column("reward/failures")[0] > 0
    assert len(server.requests) == 8


@pytest.mark.slow
def test_the_key_reaches_the_server_and_nothing_else(runs, labelled, server, monkeypatch):
    options = [*labelled, server.option, "reward.judge=big", "reward.key_variable=MY_KEY"]
    options.append("reward.on_failure=skip")
    assert "is not set" in runs.refusal(*options)

    def answer(body):
        return (500, f"bad key {KEY}") if len(server.requests) < 16 else judging("Score: 3")(body)

    monkeypatch.setenv("MY_KEY", KEY)
    server.answer = answer
    run = runs.train(*options, "wandb.mode=offline")
    assert {authorization for _, authorization, _ in server.requests} == {f"Bearer {KEY}"}
    assert "bad key [key]" in run.output
    for path in run.path.rglob("*"):
        assert not path.is_file() or KEY.encode() not in path.read_bytes()

    for status, header in ((401, ("Server", "x")), (307, ("Location", "/elsewhere"))):
        server.answer = lambda body, status=status, header=header: (status, KEY, header)
        assert f"{status}: '[key]', and has accepted no request. Check" in runs.refusal(*options)
    assert "/elsewhere" not in {path for path, _, _ in server.requests}
    for slip in (
        f"{server.option}?api_key={KEY}",
        f"reward.url=http://me:{KEY}@127.0.0.1:{server.server_port}/",
        f"reward.key_variable={KEY}",
    ):
        assert KEY not in runs.refusal(*options, slip)
