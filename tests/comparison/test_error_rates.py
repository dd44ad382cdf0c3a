"""How often a verdict is wrong, in seeded simulations whose truth is known.

Rows go through the code that reads, pairs and judges a run's. Run with -s to see the rates.
"""

import math

import numpy as np
import pytest

from rlhf.comparison import evaluations
from rlhf.comparison.evaluations import Pairing, prepared, rows_of_leaders
from rlhf.comparison.statistics import paired_difference
from tests.helpers.logs import response

TRIALS = 500
PROMPTS = 60


class Task:
    """Prompts of unequal difficulty. Each policy has its own luck with each, the same on average.

    That luck is shared by a prompt's rows and samples, which is why they are not independent.
    """

    def __init__(self, rng, repeats=(1,), samples=1, is_binary=False):
        self.rng, self.samples, self.is_binary = rng, samples, is_binary
        self.level = rng.uniform(0.3, 0.6, PROMPTS)
        counts = np.resize(repeats, PROMPTS)
        self.prompt_of_row = np.repeat(np.arange(PROMPTS), counts)
        noise = 0.45 * 0.55 - 0.3**2 / 12 - 0.4**2 / 12 if is_binary else 0.2**2
        variance = 0.4**2 / 12 + noise * np.mean(1 / (counts * samples))
        self.standard_error = math.sqrt(2 * variance / PROMPTS)

    def rows(self, gain=0.0):
        skill = self.level + self.rng.uniform(-0.2, 0.2, PROMPTS) + gain
        means = np.repeat(skill[self.prompt_of_row], self.samples)
        if self.is_binary:
            scores = (self.rng.random(len(means)) < means).astype(float)
        else:
            scores = self.rng.normal(means, 0.2)
        groups = [index // self.samples for index in range(len(scores))]
        prompts = self.prompt_of_row[groups].tolist()
        return prepared(list(map(response, prompts, scores.tolist(), groups)), {})


def verdict(before, after):
    return paired_difference(*Pairing(before, after).scores("reward")).verdict


def last_step(task, gain, monkeypatch):
    return verdict([task.rows()], [task.rows(gain)])


def best_of_ten(task, gain, monkeypatch):
    stored = {step: task.rows(gain) for step in range(1, 11)}
    monkeypatch.setattr(evaluations, "evaluated_steps", lambda run: list(stored))
    monkeypatch.setattr(evaluations, "stored_rows", lambda run, step, config: stored[step])
    return verdict([task.rows()], [rows_of_leaders(None, {"checkpoint.best": "eval/reward"})])


CASES = {
    "right or wrong": ({"is_binary": True}, last_step),
    "repeated prompts": ({"repeats": (1, 1, 2, 6)}, last_step),
    "several samples": ({"samples": 4, "is_binary": True}, last_step),
    "best of ten": ({}, best_of_ten),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_equal_policies_are_unclear_and_a_gain_of_three_errors_is_found(case, monkeypatch):
    options, judge = CASES[case]
    rng = np.random.default_rng(0)
    tasks = [Task(rng, **options) for _ in range(TRIALS)]
    wrong = np.mean([judge(task, 0, monkeypatch) != "unclear" for task in tasks])
    found = np.mean([judge(t, 3 * t.standard_error, monkeypatch) == "better" for t in tasks])
    print(f"{case}: {wrong:.1%} of equal policies get a verdict, {found:.1%} of gains are found")
    assert wrong <= 0.07
    assert found >= 0.8


def test_the_best_of_ten_would_flatter_on_the_prompts_that_chose_it():
    rng = np.random.default_rng(0)
    verdicts = []
    for steps in rng.normal(size=(300, 11, PROMPTS)):
        best = 1 + steps[1:].mean(1).argmax()
        verdicts.append(paired_difference(steps[:1], steps[best : best + 1]).verdict)
    assert verdicts.count("better") / 300 > 0.1


@pytest.mark.parametrize("spread", [0.0, 0.1, 1.0])
def test_equal_experiments_are_unclear_however_much_their_three_seeds_differ(spread):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(500, 2, 3, PROMPTS)) + rng.normal(0, spread, (500, 2, 3, 1))
    wrong = np.mean([paired_difference(*sides).verdict != "unclear" for sides in scores])
    print(f"seeds with a spread of {spread}: {wrong:.1%} get a verdict")
    assert wrong <= 0.07


def test_the_advised_number_of_prompts_finds_a_gap_of_that_size_four_times_in_five():
    rng = np.random.default_rng(0)
    gaps = rng.normal(size=(1, 40))
    gaps = (gaps - gaps.mean()) / gaps.std(ddof=1) + 0.15
    needed = paired_difference(0 * gaps, gaps).prompts_needed
    trials = rng.normal(0.15, 1, (500, 1, needed))
    found = np.mean([paired_difference(0 * each, each).verdict == "better" for each in trials])
    assert found == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(("prompts", "expected"), [(1, "unclear"), (5, "unclear"), (6, "better")])
def test_a_few_equal_gains_could_be_coin_flips(prompts, expected):
    found = paired_difference(np.zeros((1, prompts)), np.ones((1, prompts)))
    assert (found.verdict, found.is_clear) == (expected, expected == "better")
