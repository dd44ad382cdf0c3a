"""An evaluation says which prompts its figures cover, and its errors are over prompts."""

import math
import random
from statistics import stdev

import pytest

from rlhf.core.evaluator import mean_with_error, summarize
from rlhf.data.episode import Episode, Outcome, Score
from tests.helpers import tiny


def summary(rewards_by_row):
    outcomes = [
        Outcome.of(Episode([1, 2], [False, True], [0.0], group=group, score=Score(reward)))
        for group, rewards in enumerate(rewards_by_row)
        for reward in rewards
    ]
    prompts = {group: group for group in range(len(rewards_by_row))}
    return summarize(outcomes, len(rewards_by_row[0]), "eval/", prompts)


def test_unscored_prompts_are_counted():
    metrics = summary([[1.0]] * 2 + [[None]] * 38)
    assert (metrics["eval/prompts"], metrics["eval/unscored"]) == (2, 38)


def test_unscored_samples_of_a_scored_prompt_are_counted_too():
    metrics = summary([[1.0, None], [1.0, 0.0]])
    assert (metrics["eval/unscored"], metrics["eval/unscored_responses"]) == (0, 1)


def test_a_measure_that_is_logged_for_some_prompts_says_for_how_many():
    episodes = [
        Episode(
            [1, 2], [False, True], [0.0], group=group, score=Score(1.0, extras={"accuracy": value})
        )
        for group, value in enumerate([1.0, math.nan, math.nan])
    ]
    metrics = summarize(list(map(Outcome.of, episodes)), 1, "eval/", {0: 0, 1: 1, 2: 2})
    assert (metrics["eval/prompts"], metrics["eval/accuracy_prompts"]) == (3, 1)


@pytest.mark.parametrize("copies", [1, 32])
def test_repeating_every_prompt_leaves_the_standard_error_as_it_is(copies):
    values = [random.Random(seed).random() for seed in range(10)]
    metrics = mean_with_error("x", values * copies, list(range(10)) * copies)
    assert metrics["x_stderr"] == pytest.approx(stdev(values) / math.sqrt(10))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "measure", "limit"),
    [
        ("toy", "reward", "data.max_prompt_tokens=20"),
        ("reward_model", "accuracy", "supervised.max_tokens=20"),
    ],
)
def test_every_stage_counts_dropped_prompts_and_groups_repeated_ones(runs, stage, measure, limit):
    rows = tiny.written_rows(50)
    for row in rows[::2]:
        row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    left_out = [rows[0], rows[1] | {"prompt": "a " * 30}, rows[1] | {"prompt": "b " * 30}]
    found = []
    for copies in (1, 4):
        path = tiny.write_rows(runs.folder / "eval.jsonl", rows[40:] * copies + left_out)
        options = [tiny.stage_of(runs.toy, stage), f"data.eval_path={path}", limit, "run.steps=1"]
        metrics = runs.train(*options).metrics[-1]
        assert [metrics[f"eval/{name}"] for name in ("prompts", "unscored", "dropped")] == [
            10,
            0,
            3,
        ]
        found.append(metrics[f"eval/{measure}_stderr"])
    assert found[1] == pytest.approx(found[0])
    assert found[0] > 0
