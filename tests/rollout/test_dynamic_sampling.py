"""DAPO trains on the groups that it finds, and ends in order when it finds none."""

from types import SimpleNamespace

import pytest

from rlhf.core.rollout import Rollout
from rlhf.core.sources import DynamicSampling

DAPO = ["algorithm=dapo", "algorithm.resample_rounds=2", "rollout.samples=2", "eval.every=0"]

# Only the first group of the first round has scores that differ.
REWARD = """
calls = []

def score(completions):
    calls.append(None)
    scores = [{score}] * len(completions)
    if len(calls) == 1:
        scores[0] = 0.5
    return scores
"""


def reward_option(folder, score):
    (folder / "reward.py").write_text(REWARD.format(score=score))
    return f"reward.function={folder}/reward.py:score"


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_solved_task_is_trained_on_what_is_left_and_then_exported(runs, staleness):
    options = [f"rollout.max_staleness={staleness}", "update.minibatches=4", "run.steps=5"]
    run = runs.train(*DAPO, reward_option(runs.folder, 1), *options)
    assert run.column("step") == [1]
    assert run.column("update/steps") == [2]  # The group has two responses.
    assert run.column("rollout/rounds") == [2]
    assert "Training ends after step 1" in run.output
    assert (run.path / "final/model.safetensors").exists()


def test_a_policy_that_solves_nothing_is_saved_but_is_no_success(runs):
    run = runs.train(*DAPO, reward_option(runs.folder, 0), status=1)
    assert "no response scored above 0" in run.output
    assert run.checkpoints[-1].name == "step-000001"
    assert not (run.path / "final").exists()


def test_what_the_source_reports_in_any_round_is_kept():
    def collect(position):
        outcomes = [SimpleNamespace(group=position, filter_score=score) for score in (0, 1)]
        metrics = {} if position else {"perf/vstar_seconds": 3.0}
        return Rollout([], [], outcomes, 0, position=position + 1, source_metrics=metrics)

    rollout = DynamicSampling(SimpleNamespace(collect=collect), size=2, max_rounds=2).collect(0)
    assert rollout.source_metrics == {"perf/vstar_seconds": 3, "rollout/rounds": 2}
