"""A run's length, its early endings, its schedule and the order of its data."""

import itertools
import time
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from rlhf.config.loader import load_config
from rlhf.config.schema import OptimConfig
from rlhf.core import loop
from rlhf.core.optimizer import schedule_factor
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
    monkeypatch.setattr(loop, "time", SimpleNamespace(**vars(time) | {"monotonic": clock.__next__}))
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


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({"schedule": "linear", "final_lr": 0.2}, [1, 0.8, 0.6, 0.4]),
        ({"schedule": "cosine", "final_lr": 0.5, "warmup_ratio": 0.3}, [0.5, 1, 1, 0.75]),
        ({"warmup_ratio": 0.75}, [1 / 3, 2 / 3, 1, 1]),
    ],
)
def test_a_schedule_warms_up_by_a_ratio_and_decays_to_a_final_rate(options, factors):
    config = OptimConfig(lr=1.0, **options)
    assert [schedule_factor(config, step, 4) for step in (1, 2, 3, 4)] == pytest.approx(factors)


def test_unshuffled_rows_come_as_stored_in_every_pass(runs):
    run = runs.train("data.shuffle=false", "rollout.prompts=15", "eval.every=0", name="run")
    prompts = [row["prompt"] for row in tiny.toy_rows()]
    assert [sample["prompt"] for sample in run.samples] == (2 * prompts)[:30]
    assert "data.shuffle was False" in runs.refusal("run.steps=3", name="run")


@pytest.mark.slow
def test_a_branch_onto_new_data_keeps_the_optimiser_and_the_reference(runs):
    # The trunk's data, from where it stopped, in a file of its own.
    rest = tiny.write_rows(runs.folder / "rest.jsonl", tiny.written_rows()[10:])
    options = [tiny.stage_of(runs.toy, "dpo"), "data.shuffle=false", "eval.every=0"]
    trunk = runs.train(*options, name="trunk")
    branch = [*options, f"data.path={rest}", f"run.resume={trunk.checkpoints[-1]}"]
    assert "in a new run.dir" in runs.refusal(*branch[:-1], "run.steps=4", name="trunk")
    assert "set run.steps=8" in runs.refusal(*branch, "run.epochs=1")

    assert "new data's beginning" in runs.train(*branch, "run.steps=3", name="branch").output
    branched = runs.train(*branch, "run.steps=4", name="branch")
    unbroken = runs.train(*options, "run.steps=4")
    assert branched.column("train/loss") == unbroken.column("train/loss")
    torch.testing.assert_close(branched.tensors(), unbroken.tensors(), rtol=0, atol=0)
