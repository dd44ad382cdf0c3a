"""When a run ends: after its epochs, at a time limit, or out of patience."""

import itertools
from collections import Counter

import pytest

from rlhf.config.loader import load_config
from rlhf.training import stopping
from tests.helpers import tiny

# The score of every response at each step, so that the test decides which step is the best.
SCRIPTED = """
def score(completions, trainer_state):
    return [[0, 1, 3, 2, 3, 1, 4, 0, 0, 0][trainer_state.global_step]] * len(completions)
"""


def test_epochs_of_rl_sample_each_prompt_that_often(runs):
    run = runs.train("run.epochs=2", "rollout.prompts=12", "optim.schedule=linear", "eval.every=0")
    assert run.column("policy/lr") == pytest.approx([1e-3, 0.75e-3, 0.5e-3, 0.25e-3])
    draws = Counter(sample["prompt"] for sample in run.samples)
    assert draws == {row["prompt"]: 2 for row in tiny.toy_rows()}


def test_epochs_count_in_a_supervised_stage_too(runs):
    run = runs.train(tiny.stage_of(runs.toy, "sft"), "run.epochs=0.5", "eval.every=0")
    assert run.column("train/epochs") == [0.125, 0.25, 0.375, 0.5]


def test_the_last_word_on_a_runs_length_wins():
    recipe = ["+recipe=tldr_sft", "hardware=cpu"]
    assert load_config(recipe).epochs == 1
    assert load_config([*recipe, "run.epochs=3"]).epochs == 3
    assert load_config([*recipe, "run.steps=3"]).epochs is None


@pytest.mark.slow
def test_a_time_limit_finishes_the_run_and_a_repeat_goes_on(runs, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(stopping, "time", type("Clock", (), {"monotonic": clock.__next__}))
    limited = ["run.steps=3", "run.max_seconds=1.5"]
    run = runs.train(*limited, name="run")
    assert "Training ends after step 2. run.max_seconds=1.5" in run.output
    assert "eval/reward" in run.metrics[2]
    assert (run.path / "final/model.safetensors").exists()

    resumed = runs.train(*limited, name="run")
    assert resumed.column("policy/loss") == runs.train("run.steps=3").column("policy/loss")


@pytest.mark.slow
def test_patience_counts_evaluations_since_the_best_and_survives_a_resume(runs):
    (runs.folder / "reward.py").write_text(SCRIPTED)
    options = [f"reward.function={runs.folder}/reward.py:score", "eval.every=1"]
    runs.train(*options, "eval.patience=3", "run.steps=3", name="run")
    for _ in range(2):
        run = runs.train(*options, "eval.patience=3", "run.steps=9", name="run")
        assert run.column("eval/reward") == [0, 1, 3, 2, 3, 1]
        assert "was better than step 2" in run.output

    more_patient = runs.train(*options, "eval.patience=4", "run.steps=9", name="run")
    assert more_patient.column("step")[-1] == 9
