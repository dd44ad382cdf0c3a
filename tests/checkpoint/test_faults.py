"""Bad gradients, a full disk and a lack of memory end with a message and lose nothing."""

import resource
from contextlib import contextmanager

import pytest
import torch
import transformers

from rlhf.core.optimizer import Optimizer
from rlhf.inference import engine
from rlhf.models.actor_critic import PolicyNetwork
from rlhf.models.export.model_files import ModelFiles


@pytest.fixture
def poison(monkeypatch):
    """A set for the optimiser steps, counted from 1, whose gradient shall hold a NaN."""
    take_step = Optimizer.step
    poisoned = set()
    calls = 0

    def poisoning_step(optimizer, **options):
        nonlocal calls
        calls += 1
        if calls in poisoned:
            _, weight = next(optimizer.tensors())
            weight.grad[0] = torch.nan
        return take_step(optimizer, **options)

    monkeypatch.setattr(Optimizer, "step", poisoning_step)
    return poisoned


@contextmanager
def file_size_limit(size):
    """Have the kernel refuse to let any file grow past `size` bytes."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_a_non_finite_gradient_is_skipped_and_reported(runs, poison):
    poison |= {2, 3}
    run = runs.train("run.steps=4")
    assert run.column("update/skipped") == [0, 1, 1, 0]
    assert "Step 2: a gradient was not finite" in run.output
    assert all(tensor.isfinite().all() for tensor in run.tensors().values())


@pytest.mark.slow
def test_several_in_a_row_stop_the_run_with_the_last_good_state(runs, poison):
    poison |= {2, 3, 4}
    run = runs.train("run.steps=9", "critic.fit=gradient", status=1)
    assert "3 gradients in a row were not finite" in run.output
    last_good = runs.train("run.steps=1", "critic.fit=gradient")
    torch.testing.assert_close(run.tensors(), last_good.tensors(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_full_disk_during_a_save_keeps_the_last_checkpoint(runs):
    options = ["checkpoint.every=1", "checkpoint.keep=1", "eval.every=0"]
    runs.train(*options, name="run")
    options.append("run.steps=4")
    with file_size_limit(100_000):
        failed = runs.train(*options, name="run", status=1)
    assert "If the disk is full" in failed.output
    assert [path.name for path in (failed.path / "checkpoints").iterdir()] == ["step-000002"]
    runs.train(*options, name="run").assert_identical(runs.train(*options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("writer", "method"),
    [(transformers.PreTrainedTokenizerBase, "save_pretrained"), (ModelFiles, "write")],
)
def test_a_full_disk_during_the_export_keeps_the_last_export(runs, monkeypatch, writer, method):
    weights = runs.train(name="run").path / "final/model.safetensors"
    first_export = weights.read_bytes()
    save = getattr(writer, method)

    def save_on_a_full_disk(*args, **kwargs):
        with file_size_limit(1500):  # The JSON configs fit, so the libraries' own writers fail.
            return save(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(writer, method, save_on_a_full_disk)
        failed = runs.train("run.steps=3", name="run", status=1)

    assert "If the disk is full" in failed.output
    assert weights.read_bytes() == first_export
    assert not list(failed.path.glob(".*.partial"))
    assert "Resuming after step 3" in runs.train("run.steps=3", name="run").output
    assert weights.read_bytes() != first_export


@pytest.mark.parametrize(
    ("owner", "name", "key"),
    [
        (PolicyNetwork, "forward", "update.microbatch_tokens"),
        (engine, "CpuCache", "rollout.max_rows"),
    ],
)
def test_out_of_memory_names_the_key_to_lower(runs, monkeypatch, owner, name, key):
    monkeypatch.setattr(owner, name, lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert f"Out of memory. Lower {key}" in runs.train(status=1).output
