"""The check of numeric answers, and the generated problems."""

import json
import os
import re
from pathlib import Path

import pytest

from rlhf.envs.tasks.datasets import GENERATED
from rlhf.rewards.gsm8k import brief_answer_reward, is_correct, reward


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (r"\boxed{42}", "42"),
        (r"\boxed{\text{42}} after 3 tries", "42"),
        ("#### 42\n" + "and 7 more " * 50, "42"),
        ("#### 1\n#### 42", 42),
        ("$29.00", "29"),
        ("1,234", "1234"),
        ("#### 1234", "work #### 1,234"),
        ("72.", "72"),
        ("72, in all, yes", "72"),
        ("#### **50%**", "50"),
        ("#### \u22123", "-3"),
        ("#### -$3", -3),
        ("10-3", "3"),
        (r"\boxed{\frac{1}{2}}", 0.5),
    ],
)
def test_a_right_answer_counts_however_it_is_written(response, answer):
    assert is_correct(response, answer)


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("-3", "3"),
        ("1.8", "18"),
        ("1/2", "2"),
        ("", "0"),
        ("42 #### 41", "42"),
        ("9" * 9999, "9"),
        ("1/0", "1"),
    ],
    ids=range(7),
)
def test_a_wrong_answer_does_not(response, answer):
    assert not is_correct(response, answer)


def test_format_is_logged_apart_from_accuracy():
    logged = {}
    scores = reward(
        ["#### 4", "#### 5", r"\boxed{4}"], ["#### 4"] * 3, logged.__setitem__, format_credit=0.1
    )
    assert scores == [1, 0.1, 0]
    assert logged == {
        "accuracy": [1, 0, 0],
        "lenient_accuracy": [1, 0, 1],
        "format_rate": [1, 1, 0],
    }


def test_an_unfinished_answer_scores_nothing():
    assert brief_answer_reward(["4", "4", "5"], ["4"] * 3, [False, True, True], {}.__setitem__) == [
        0,
        1,
        0.1,
    ]


def test_no_generated_evaluation_prompt_occurs_in_training():
    for name in ("word_problems", "review_openings", "reviews"):
        train, test = (
            {next(iter(row.values())) for row in GENERATED[name]()[split]}
            for split in ("train", "test")
        )
        assert not train & test
    problems = GENERATED["word_problems"]()
    train, test = (
        {(frozenset(re.findall(r"\d+", row["question"])), row["answer"]) for row in problems[split]}
        for split in ("train", "test")
    )
    assert not train & test


@pytest.mark.skipif(
    "RLHF_GSM8K_DIR" not in os.environ,
    reason="set RLHF_GSM8K_DIR to a folder with GSM8K's test.jsonl",
)
def test_every_published_solution_is_right_and_its_neighbour_wrong():
    for line in Path(os.environ["RLHF_GSM8K_DIR"], "test.jsonl").read_text().splitlines():
        solution = json.loads(line)["answer"]
        number = int(solution.rpartition("####")[2].replace(",", ""))
        assert is_correct(solution, number, strict=True)
        assert is_correct(f"So ${number:,}.00.", solution)
        assert not is_correct(f"#### {number + 1}", solution)
