"""The samples, traces and metrics that a step logs."""

import math

import pytest
import torch

from rlhf.algorithms import Batch
from rlhf.checkpoint.logs import read_log
from rlhf.config.secrets import register_secret
from rlhf.data.episode import Episode, Transcript
from rlhf.tracking.rows import trace_row
from tests.helpers.tiny import varied

TAKEN_NAMES = ["mean", "std", "equal_fraction", "unscored", "prompts", "reward_stderr", "pass@2"]


def logs_taken_names(completion_ids, log_metric):
    for name in TAKEN_NAMES:
        log_metric(name, 777)
    return varied(completion_ids)


def logs_infinities(completion_ids, log_extra):
    others = len(completion_ids) - 3
    log_extra("odd", [math.inf, -math.inf, math.nan] + [2.0] * others)
    log_extra("huge", [1.7e308] * len(completion_ids))
    return varied(completion_ids)


@pytest.mark.slow
def test_a_users_metric_never_replaces_a_built_in_one(runs):
    options = ["eval.samples=2", "eval.temperature=1"]
    plain = runs.train(*options).results[-1]
    logged = runs.train(*options, f"reward.function={__name__}:logs_taken_names").results[-1]
    assert {name: logged[name] for name in plain} == plain
    assert logged["reward/logged_std"] == 777
    assert logged["eval/logged_prompts"] == 777


def test_logged_infinities_are_left_out_of_the_mean(runs):
    run = runs.train(f"reward.function={__name__}:logs_infinities")
    assert run.column("reward/odd") == [2.0, 2.0]
    assert run.column("eval/odd") == [2.0, 2.0]
    assert run.column("reward/huge") == [None, None]
    assert "Infinity" not in (run.path / "samples.jsonl").read_text()


def test_traces_give_each_token_its_advantage_and_kl(runs):
    run = runs.train()
    traces = list(read_log(run.path / "traces.jsonl", from_step=2))
    mean_kl = sum(trace["kl"] for trace in traces) / len(traces)
    assert mean_kl == pytest.approx(run.column("kl/ref")[-1], abs=5e-3)
    for trace in traces:
        assert len(trace["tokens"]) == trace["length"]
        words = "".join(text for text, _, _ in trace["tokens"]).split()
        assert [word for word in words if "<" not in word] == trace["response"].split()


def test_a_secret_in_an_observation_stays_out_of_the_trace():
    register_secret("hunter-22", "???")
    tokens = [*b"?!hunter-22"]
    episode = Episode(
        tokens=tokens,
        actions=[False, True] + [False] * 9,
        logprobs=[0.0],
        transcript=Transcript(conversation=[{"role": "tool", "content": "hunter-22"}]),
    )
    batch = Batch.of(torch.ones(1, 10))
    row = trace_row(episode, batch, 1, lambda ids: bytes(ids).decode(), has_reference=True)
    assert row["tokens"] == []
    assert row["transcript"] == [{"role": "tool", "content": "???"}]
