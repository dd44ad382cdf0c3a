"""Reward functions that were written for other trainers work unchanged."""

import pytest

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

def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return list(map(verl, data_sources, solution_strs, ground_truths, extra_infos))

def verl_math(model_output, ground_truth, timeout_score=0):
    return points(model_output, ground_truth)

def openrlhf(queries, prompts, labels, **rest):
    assert all("<bos>" in prompt for prompt in prompts)
    responses = map(str.removeprefix, queries, prompts)
    rewards = torch.tensor(list(map(points, responses, labels)))
    return {"rewards": rewards, "scores": rewards, "extra_logs": {}}

def factory(scale):
    return lambda completions, answer: [scale * score for score in trl(completions, answer)]

class Scorer:
    def __call__(self, solution_str, ground_truth):
        return points(solution_str, ground_truth)
"""


@pytest.mark.slow
def test_one_reward_gives_the_same_run_in_every_form(runs, labelled, function, server):
    expected = runs.train(*labelled, function(FORMS, "trl"))
    assert min(expected.column("reward/std")) > 0
    names = ["trl_async", "verl", "verl_async", "verl_batch", "verl_math", "openrlhf", "Scorer"]
    for name in names:
        runs.train(*labelled, function(FORMS, name)).assert_identical(expected)
    made = runs.train(*labelled, function(FORMS, "factory"), "reward.kwargs.scale=1")
    made.assert_identical(expected)
    for size in (1, 3):
        runs.train(*labelled, server.option, f"reward.batch_size={size}").assert_identical(expected)
    assert sorted(len(body["query"]) for _, _, body in server.requests) == [1] * 10 + [2, 2, 3, 3]


@pytest.mark.parametrize(
    ("source", "score"),
    [
        ("# def reward_func(...) is not used\ndef compute_score(solution_str): return 1", 1),
        ("reward_func = lambda queries, prompts, labels: [2] * len(queries)", 2),
        ("from os.path import join as reward_func\ndef compute_score(solution_str): return 3", 3),
    ],
    ids=["comment", "assigned", "imported"],
)
def test_a_file_without_a_name_is_asked_what_it_defines(runs, labelled, function, source, score):
    reference = function(source).removesuffix(":score")
    assert runs.train(*labelled, reference, "run.steps=1").column("reward/mean") == [score]


def test_a_reward_file_imports_its_neighbours_relatively(runs, labelled, function, tmp_path):
    (tmp_path / "weights.py").write_text("SCORE = 7")
    source = "from .weights import SCORE\ndef score(solution_str): return SCORE"
    assert runs.train(*labelled, function(source), "run.steps=1").column("reward/mean") == [7]
