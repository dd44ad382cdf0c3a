"""Signals, kills, bad gradients, a full disk and a lack of memory lose nothing."""

import gc
import logging
import os
import resource
import signal
import weakref

import psutil
import pytest
import torch

from rlhf.config.keys import with_changes
from rlhf.inference import engine as fast_sampler
from rlhf.models.networks import Policy
from rlhf.training.optimizer import Optimizer
from tests import kill_drill
from tests.helpers import launching
from tests.helpers.launching import TRAIN
from tests.helpers.running import Run

EACH_STEP = ["checkpoint.every=1", "eval.every=0"]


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


def test_a_run_killed_at_random_moments_ends_bit_identical(toy, tmp_path):
    assert kill_drill.drill(toy, tmp_path, lora_rank=2, kills=4) >= 1


@pytest.fixture
def poison(monkeypatch):
    """Add the numbers of the optimiser steps, counted from 1, whose gradient shall hold a NaN."""
    step, poisoned, calls = Optimizer.step, set(), []

    def poisoning(optimizer):
        calls.append(None)
        if len(calls) in poisoned:
            next(optimizer.tensors())[1].grad[0] = torch.nan
        return step(optimizer)

    monkeypatch.setattr(Optimizer, "step", poisoning)
    return poisoned


def test_a_non_finite_gradient_is_skipped_and_reported(runs, poison):
    poison |= {2, 3}
    run = runs.train("run.steps=4")
    assert run.column("update/skipped") == [0, 1, 1, 0]
    assert "Step 2: a gradient was not finite" in run.output
    assert all(tensor.isfinite().all() for tensor in run.tensors().values())


def test_several_in_a_row_stop_the_run_with_the_last_good_state(runs, poison):
    poison |= {2, 3, 4}
    run = runs.train("run.steps=9", status=1)
    assert "3 gradients in a row were not finite" in run.output
    torch.testing.assert_close(run.tensors(), runs.train("run.steps=1").tensors(), rtol=0, atol=0)


def test_a_write_that_finds_no_room_keeps_the_last_checkpoint(runs):
    options = [*EACH_STEP, "checkpoint.keep=1"]
    runs.train(*options, name="run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (100_000, limits[1])
    )  # the kernel now refuses a checkpoint's size
    try:
        failed = runs.train(*options, "run.steps=4", name="run", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "If the disk is full" in failed.output
    assert [path.name for path in (failed.path / "checkpoints").iterdir()] == ["step-000002"]
    runs.train(*options, "run.steps=4", name="run").assert_identical(
        runs.train(*options, "run.steps=4")
    )


@pytest.mark.parametrize(
    ("owner", "name", "key"),
    [
        (Policy, "forward", "update.microbatch_tokens"),
        (fast_sampler, "CpuCache", "rollout.max_rows"),
    ],
)
def test_out_of_memory_names_the_key_to_lower(runs, monkeypatch, owner, name, key):
    monkeypatch.setattr(owner, name, lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert f"Out of memory. Lower {key}" in runs.train(status=1).output


def test_a_folder_that_holds_something_else_is_left_alone(runs, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/thesis.tex").write_text("mine")
    assert "holds something else (thesis.tex)" in runs.refusal(name="run")
    assert [item.name for item in (tmp_path / "run").iterdir()] == ["thesis.tex"]


def test_nothing_piles_up_over_500_steps(runs, monkeypatch):
    monkeypatch.setattr(
        logging.getLogger("rlhf"), "handlers", []
    )  # pytest's would keep every record
    held = []
    with runs.trainer(
        "rollout.prompts=2", "rollout.max_new_tokens=3", "eval.every=50", "run.steps=500"
    ) as trainer:
        for steps in (100, 500):
            trainer.config = with_changes(trainer.config, {"run.max_responses": 2 * steps})
            trainer.run()
            gc.collect()
            tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
            # `isinstance` caches a weak reference and its callback for each class that it meets.
            objects = sum(type(item) not in (weakref.ref, type(len)) for item in gc.get_objects())
            held.append((tensors, objects, psutil.Process().memory_info().rss))
    tensors, objects, resident = (late - early for early, late in zip(*held, strict=True))
    print(
        f"from step 100 to 500: {tensors} more tensors, {objects} more objects, {resident / 1e6:.1f} MB more"
    )
    assert tensors <= 0
    assert objects < 100
