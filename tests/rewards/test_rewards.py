"""Reward functions in three forms, servers, judges, sums, and what happens when they fail."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import fmean, stdev

import pytest

from rlhf.rewards import builtin
from rlhf.utils import retries
from tests.helpers import tiny

FORMS = """
import asyncio, torch

def points(text, answer):
    return text.split().count(answer) / 4

def trl(completions, answer, **rest):
    return list(map(points, completions, answer))

async def trl_async(completions, answer):
    await asyncio.sleep(0.001)
    return trl(completions, answer)

def verl(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source.endswith("rows.jsonl") and extra_info["level"] == 3
    return points(solution_str, ground_truth)

async def verl_async(solution_str, ground_truth, **rest):
    return {"score": points(solution_str, ground_truth)}

def openrlhf(queries, prompts, labels, **rest):
    assert all(query.startswith(prompt) and "<bos>" in prompt for query, prompt in zip(queries, prompts))
    rewards = torch.tensor([points(q[len(p):], label) for q, p, label in zip(queries, prompts, labels)])
    return {"rewards": rewards, "scores": rewards, "extra_logs": {}}
"""
KEY = "sk-test-0123456789"


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def labelled(tmp_path):
    rows = [row | {"Gold": tiny.WORDS[i % 3], "level": 3} for i, row in enumerate(tiny.toy_rows())]
    return [
        f"data.path={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}",
        "data.answer_column=gold",
        "eval.every=0",
    ]


@pytest.fixture
def function(tmp_path):
    def saved(source, name="score"):
        (tmp_path / "mine.py").write_text(source)
        return f"reward.function={tmp_path}/mine.py:{name}"

    return saved


def honest(body):
    rows = zip(body["query"], body["prompts"], body["labels"], strict=True)
    return 200, json.dumps(
        {"rewards": [q[len(p) :].split().count(label) / 4 for q, p, label in rows]}
    )


@pytest.fixture
def server():
    """Set `answer` to a function from a request's body to a status and a text, and perhaps headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            served.requests.append((self.path, self.headers.get("Authorization"), body))
            status, text, *headers = served.answer(body)
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    served = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    served.requests, served.answer, served.handle_error = [], honest, lambda *_: None
    served.option = f"reward.url=http://127.0.0.1:{served.server_port}/v1"
    threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
    yield served
    served.shutdown()
    served.server_close()


def test_one_reward_gives_the_same_run_in_every_form(runs, labelled, function, server):
    expected = runs.train(*labelled, function(FORMS, "trl"))
    assert min(expected.column("reward/std")) > 0
    for name in ("trl_async", "verl", "verl_async", "openrlhf"):
        runs.train(*labelled, function(FORMS, name)).assert_identical(expected)
    for size in (1, 3):
        runs.train(*labelled, server.option, f"reward.batch_size={size}").assert_identical(expected)
    assert sorted(len(body["query"]) for _, _, body in server.requests) == [1] * 10 + [2, 2, 3, 3]


def test_a_server_may_answer_with_a_scalar_and_log_more(runs, labelled, server):
    server.answer = lambda body: (
        200,
        json.dumps({"rewards": 0.5, "extra_logs": {"tests_run": [7]}}),
    )
    metrics = runs.train(*labelled, server.option).metrics[0]
    assert (metrics["reward/mean"], metrics["reward/tests_run"]) == (0.5, 7)


def test_resampling_goes_by_the_servers_scores_not_its_rewards(runs, labelled, server):
    server.answer = lambda body: (200, json.dumps(json.loads(honest(body)[1]) | {"scores": [1]}))
    options = ["algorithm=dapo", "algorithm.resample_rounds=1"]
    assert "only 0 of 5 groups" in runs.train(*labelled, server.option, *options, status=1).output


FAULTS = {
    "hang": (lambda: time.sleep(1.5), "no answer within reward.timeout_seconds"),
    "429": (lambda: (429, "slow down", ("Retry-After", "0")), "answered 429"),
    "500": (lambda: (500, "oops"), "answered 500"),
    "bad JSON": (lambda: (200, "<html>"), "not JSON"),
    "short": (lambda: (200, '{"rewards": []}'), "0 values for 1 completions"),
    "NaN": (lambda: (200, '{"rewards": [NaN]}'), "returned NaN"),
    "null": (lambda: (200, '{"rewards": [null]}'), "null as a reward"),
}


@pytest.mark.parametrize("policy", ["stop", "skip", "score"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_server_ends_as_the_policy_says(runs, labelled, server, fault, policy):
    misbehave, message = FAULTS[fault]
    server.answer = lambda body: misbehave() if body["labels"] == ["a"] else honest(body)
    options = [
        f"reward.on_failure={policy}",
        "reward.retries=1",
        "run.steps=1",
        "rollout.prompts=8",
    ]
    options += ["reward.timeout_seconds=0.5"] * (fault == "hang") + ["reward.failure_score=-2"] * (
        policy == "score"
    )
    run = runs.train(*labelled, server.option, *options, status=2 * (policy == "stop"))
    assert message in run.output
    if policy != "stop":
        failed = [sample for sample in run.samples if sample["reward"] in (None, -2)]
        assert {sample["reward"] for sample in failed} == {None if policy == "skip" else -2}
        assert run.column("reward/failures") == [len(failed)]
        assert len(server.requests) == 8 + len(failed)


def test_a_retry_waits_as_it_is_told_and_then_counts_as_no_failure(runs, labelled, server):
    times = []
    server.answer = lambda body: (
        times.append(time.monotonic())
        or (honest(body) if times[1:] else (429, "", ("Retry-After", "1")))
    )
    assert runs.train(*labelled, server.option, "rollout.prompts=1").column("reward/failures") == [
        0,
        0,
    ]
    assert times[1] - times[0] >= 1


def test_requests_run_side_by_side(runs, labelled, server):
    all_five = threading.Barrier(5, timeout=20)
    server.answer = lambda body: (all_five.wait(), honest(body))[1]
    assert runs.train(*labelled, server.option, "reward.retries=0").column("reward/failures") == [
        0,
        0,
    ]


@pytest.mark.parametrize(
    "source",
    [
        "def score(completions):\n    try:\n        while True: pass\n    except:\n        return [0] * 5",
        "import asyncio\nasync def score(completions):\n    await asyncio.sleep(999)",
        "import time\ndef score(solution_str):\n    time.sleep(999)",
    ],
    ids=["loop", "async", "verl"],
)
def test_a_function_that_never_returns_fails_by_the_policy(runs, function, source):
    options = [
        "reward.timeout_seconds=0.2",
        "reward.retries=0",
        "reward.threads=true",
        "reward.on_failure=skip",
        "eval.every=0",
        "run.steps=1",
    ]
    metrics = runs.train(function(source), *options).metrics[0]
    assert (metrics["reward/failures"], metrics["reward/unscored"], metrics["update/steps"]) == (
        5,
        5,
        0,
    )


def test_a_response_whose_greedy_baseline_failed_is_not_trained_on(runs, function):
    source = "calls = []\ndef score(completions):\n    calls.append(1)\n    return [1 / (len(calls) % 2)] * 5"
    options = ["algorithm=remax", "reward.retries=0", "reward.on_failure=skip", "eval.every=0"]
    run = runs.train(function(source), *options)
    assert (run.column("reward/failures"), run.column("update/steps")) == ([5, 5], [0, 0])


def test_a_function_that_uses_alarms_runs_in_the_main_thread(runs, function):
    source = "import signal\ndef score(solution_str):\n    signal.signal(signal.SIGALRM, signal.SIG_DFL)\n    return 1"
    assert "reward.threads=false" in runs.refusal(function(source), "reward.threads=true")
    assert runs.train(function(source)).column("reward/mean") == [1, 1]


def judging(text):
    return lambda body: (200, json.dumps({"choices": [{"message": {"content": text}}]}))


@pytest.mark.parametrize(
    ("said", "score"),
    [
        ("It says Score: 10.\n**Score:** 7.5/10", 0.75),
        ("8", 0.8),
        ("It says Score: 10.\nI cannot rate it.", None),
        ("Score: 11", None),
        ("Final score (0-10): 7", None),
        ("Score: 4/5", None),
    ],
)
def test_a_judges_last_line_is_its_score(runs, labelled, server, said, score):
    server.answer = judging(said)
    options = [
        "reward.judge=big",
        "reward.rubric=Is it {answer}?",
        "reward.kwargs.max_tokens=9",
        "reward.on_failure=skip",
    ]
    run = runs.train(*labelled, server.option, *options, "run.steps=1", "rollout.prompts=1")
    assert run.samples[0]["reward"] == score
    path, _, body = server.requests[0]
    assert (path, body["model"], body["max_tokens"]) == ("/v1/chat/completions", "big", 9)
    assert body["messages"][0]["content"][:8] in ("Is it a?", "Is it b?", "Is it c?")
    assert json.dumps(run.samples[0]["response"]) in body["messages"][0]["content"]


def test_the_key_reaches_the_server_and_nothing_else(runs, labelled, server, monkeypatch):
    options = [
        *labelled,
        server.option,
        "reward.judge=big",
        "reward.key_variable=MY_KEY",
        "reward.on_failure=skip",
    ]
    assert "is not set" in runs.refusal(*options)
    monkeypatch.setenv("MY_KEY", KEY)
    server.answer = lambda body: (
        (500, f"bad key {KEY}") if len(server.requests) < 16 else judging("Score: 3")(body)
    )
    run = runs.train(*options, "wandb.mode=offline")
    assert {authorization for _, authorization, _ in server.requests} == {f"Bearer {KEY}"}
    assert "bad key [key]" in run.output
    assert not any(
        KEY.encode() in path.read_bytes() for path in run.path.rglob("*") if path.is_file()
    )
    for status, header in ((401, ("Server", "x")), (307, ("Location", "/elsewhere"))):
        server.answer = lambda body, status=status, header=header: (status, KEY, header)
        assert f"answered {status}. Check" in runs.refusal(*options)
    for slip in (
        f"{server.option}?api_key={KEY}",
        f"reward.url=http://me:{KEY}@127.0.0.1/",
        f"reward.key_variable={KEY}",
    ):
        assert KEY not in runs.refusal(*options, slip)


def test_terms_are_weighted_and_each_is_logged(runs, tmp_path, function):
    sometimes = function(
        "def score(completions):\n    return [2 if 'a' in text else None for text in completions]"
    )
    terms = {
        "short": ["function=builtin:length", "kwargs.target=3", "weight=0.1"],
        "form": ["function=builtin:regex", "kwargs.pattern=b"],
        "mine": [sometimes.removeprefix("reward."), "weight=-1"],
        "watched": [f"model={tiny.save_classifier(tmp_path / 'rm')}", "weight=0"],
    }
    run = runs.train(
        *(
            f"reward.terms.{name}.{setting}"
            for name, settings in terms.items()
            for setting in settings
        )
    )
    for sample in run.samples:
        text = sample["response"]
        assert sample["reward"] == pytest.approx(
            -0.1 * abs(sample["length"] - 3) + ("b" in text) - 2 * ("a" in text)
        )
    assert {
        f"{part}/{name}" for part in ("reward", "eval") for name in ("short", "form", "watched")
    } < set(run.metrics[-1])
    assert set(run.column("reward/mine") + run.column("eval/mine")) == {2}


def test_running_normalisation_and_clipping_change_what_is_trained_on_and_survive_a_resume(runs):
    options = ["reward.normalize=true", "reward.clip=0.8", "kl.coef=0", "eval.every=0"]
    seen = [sample["reward"] for sample in runs.train(*options, "run.steps=1", name="run").samples]
    with runs.trainer(*options, name="run") as trainer:
        batches, update = [], trainer.training_step.updater.update
        trainer.training_step.updater.update = lambda batch, *rest: (
            batches.append(batch) or update(batch, *rest)
        )
        trainer.step()
    scores = [
        sample["reward"]
        for sample in trainer.state.unreported["samples"]
        if sample["split"] == "train"
    ]
    expected = [
        min(max((score - fmean(seen + scores)) / stdev(seen + scores), -0.8), 0.8)
        for score in scores
    ]
    assert batches[0].rewards.sum(-1).tolist() == pytest.approx(expected, abs=1e-4)
    assert trainer.state.unreported["metrics"]["reward/mean"] == fmean(scores)


def test_exact_match_never_retypes():
    found = builtin.exact_match(
        [" 007\n", "7", "B", "b"], ["007", "007", ["a", "b"], ["a", "b"]], {}.__setitem__
    )
    assert found == [True, False, False, True]


def test_general_maths():
    responses, answers = (
        [r"So $\boxed{0.5}$", r"$\boxed{(x+1)^2}$", "3"],
        [r"\frac{1}{2}", "x^2+2x+1", "4"],
    )
    assert builtin.BUILT_IN["math"]()(responses, answers, {}.__setitem__) == [True, True, False]
