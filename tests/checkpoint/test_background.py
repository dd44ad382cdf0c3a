"""A checkpoint that is written while training goes on."""

import errno
import threading

import pytest
import torch

from rlhf.checkpoint import tensors
from rlhf.checkpoint.formats import verify
from tests.helpers.running import Run

BACKGROUND = ["checkpoint.background=true", "checkpoint.every=2", "eval.every=0"]


def tensors_of(checkpoint):
    reader = verify(checkpoint).reader()
    return {key: reader.read(key) for key in reader.listing()}


@pytest.mark.slow
def test_it_holds_its_own_step_though_the_next_one_ends_before_it_is_written(runs, monkeypatch):
    expected = runs.train("eval.every=0").tensors()
    write_file = tensors.write_file
    next_step_ended = threading.Event()

    def write_late(*arguments):
        assert next_step_ended.wait(60)
        return write_file(*arguments)

    def release_after_step_3(metrics):
        if metrics["step"] == 3:
            assert not Run(runs.folder / "run").checkpoints
            next_step_ended.set()

    monkeypatch.setattr(tensors, "write_file", write_late)
    with runs.trainer(*BACKGROUND, "run.steps=3", name="run") as trainer:
        trainer.listeners.append(release_after_step_3)
        trainer.run()
    first, last = Run(runs.folder / "run").checkpoints
    assert last.name == "step-000003"
    torch.testing.assert_close(tensors_of(first), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_keeps_the_checkpoint_before(runs, monkeypatch):
    def write_on_a_full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    runs.train(*BACKGROUND, name="run")
    options = [*BACKGROUND, "checkpoint.keep=1", "run.steps=8"]
    with monkeypatch.context() as patch:
        patch.setattr(tensors, "write_file", write_on_a_full_disk)
        failed = runs.train(*options, name="run", status=1)
    assert "If the disk is full" in failed.output
    assert max(failed.column("step")) <= 6
    assert [path.name for path in (failed.path / "checkpoints").iterdir()] == ["step-000002"]
    runs.train(*options, name="run").assert_identical(runs.train(*options))


@pytest.mark.slow
def test_a_stray_file_in_a_checkpoint_is_not_read(runs):
    checkpoint = runs.train(name="run").checkpoints[-1]
    (checkpoint / "._tensors-000.safetensors").write_bytes(b"left by a copy on macOS")
    assert "Resuming after step 2" in runs.train("run.steps=3", name="run").output
