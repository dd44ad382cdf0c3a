"""However a run stops, its last whole step is saved, and it goes on as if it had not stopped."""

import os
import signal

import pytest
import torch

from rlhf.errors import StopTraining, UserError
from tests import kill_drill
from tests.helpers import launching
from tests.helpers.launching import TRAIN
from tests.helpers.running import Run


def raising_at(step, error):
    def callback(metrics):
        if metrics["step"] == step:
            raise error

    return callback


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_the_run_goes_on_as_if_unbroken(runs, number):
    options = ["eval.every=0", "checkpoint.every=9999"]
    arguments, path = runs.arguments(*options, "run.steps=9999", name="run")
    with launching.started([*TRAIN, *arguments], forked=True) as process:
        launching.wait_for_step(path, 2, process)
        assert "Another process is training" in runs.refusal(name="run")
        os.kill(process.pid, number)
        assert "Traceback" not in launching.finish(process, 128 + number)
    last = Run(path).column("step")[-1]
    resumed = runs.train(*options, f"run.steps={last + 1}", name="run")
    assert f"Resuming after step {last}" in resumed.output
    resumed.assert_identical(runs.train(*options, f"run.steps={last + 1}"))


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_bit_identical(toy, tmp_path):
    assert kill_drill.drill(toy, tmp_path, lora_rank=2, kills=4) >= 1


@pytest.mark.slow
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_callback_that_raises_leaves_the_last_step_saved(runs, error):
    with runs.trainer("run.steps=3", name="run") as trainer:
        trainer.listeners.append(raising_at(2, error))
        with pytest.raises(error):
            trainer.run()
    resumed = runs.train("run.steps=3", name="run")
    assert "Resuming after step 2" in resumed.output
    assert not (resumed.path / "set-aside").exists()
    resumed.assert_identical(runs.train("run.steps=3"))


def test_a_request_to_stop_in_the_middle_of_a_step_saves_no_weights_as_an_earlier_step(runs):
    def adapt(experience):
        if experience.batch.step == 2:
            raise StopTraining

    with runs.trainer("checkpoint.best=null", name="run") as trainer:
        trainer.updater.kl.adapt = adapt
        with pytest.raises(UserError, match="in a callback"):
            trainer.run()
    assert not (trainer.checkpoints.path / "final").exists()


@pytest.mark.slow
def test_an_evaluation_that_raises_leaves_its_step_saved(runs):
    with runs.trainer(name="run") as trainer:

        def break_the_evaluator(_):
            trainer.evaluator.evaluate = lambda: 1 / 0

        trainer.listeners.append(break_the_evaluator)
        with pytest.raises(ZeroDivisionError):
            trainer.run()
    resumed = runs.train(name="run")
    assert "Resuming after step 2" in resumed.output
    resumed.assert_identical(runs.train())
    assert "set aside" not in runs.train(name="run").output.lower()


@pytest.mark.slow
def test_stop_training_finishes_the_run_until_more_is_asked_for(runs):
    with runs.trainer("run.steps=9", name="run") as trainer:
        trainer.listeners.append(raising_at(2, StopTraining("That is enough.")))
        trainer.run()
    stopped = Run(runs.folder / "run")
    finished = runs.train()
    torch.testing.assert_close(stopped.tensors(), finished.tensors(), rtol=0, atol=0)
    export = "final/model.safetensors"
    assert (stopped.path / export).read_bytes() == (finished.path / export).read_bytes()
    assert (stopped.path / "report.html").exists()

    repeated = runs.train("run.steps=9", name="run")
    assert "That is enough." in repeated.output
    assert repeated.column("step") == [0, 1, 2]
    assert not (repeated.path / "set-aside").exists()
    assert runs.train("run.steps=3", name="run").column("step") == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_run_that_ended_before_its_first_step_can_be_trained_after_all(runs):
    with runs.trainer(name="run") as trainer:
        trainer.listeners.append(raising_at(0, StopTraining()))
        trainer.run()
    assert runs.train(name="run").column("step") == [0, 1, 2]


FIT_ON_TWO_RANKS = """
import os, sys
import rlhf
from rlhf.errors import StopTraining

def on_step(metrics):
    if metrics["step"] == 2 and os.environ["RANK"] == "1":
        raise {error}

rlhf.fit(sys.argv[1], dict(run=dict(dir=sys.argv[2], steps=9)), on_step=on_step)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("error", "status"), [("StopTraining", 0), ("ValueError", 1)])
def test_a_callback_that_raises_on_one_rank_stops_all_of_them(runs, monkeypatch, error, status):
    (runs.folder / "fit_on_two_ranks.py").write_text(FIT_ON_TWO_RANKS.format(error=error))
    monkeypatch.syspath_prepend(runs.folder)
    run = Run(runs.folder / "run")
    recipe = runs.toy[0].removeprefix("+recipe=")
    launching.run_ranks(2, ["-m", "fit_on_two_ranks", recipe, run.path], status)
    assert run.checkpoints[-1].name == "step-000002"
    assert (run.path / "final").exists() == (error == "StopTraining")
