"""A step that runs out of memory halves its microbatch, and reaches the same result."""

import pytest
import torch

from rlhf.models.actor_critic import Critic, PolicyNetwork
from tests.distributed.test_ranks import COMMON, assert_same_run
from tests.helpers import tiny

pytestmark = pytest.mark.slow


def run_out_once_in_a_while(monkeypatch, network, with_gradients):
    """Fail the second and the fifth pass, so that a half-accumulated gradient must be dropped."""
    forward = network.forward
    passes = []

    def failing_forward(self, *args, **kwargs):
        if torch.is_grad_enabled() == with_gradients:
            passes.append(None)
            if len(passes) in (2, 5):
                raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(network, "forward", failing_forward)


@pytest.mark.parametrize(
    ("stage", "network", "with_gradients"),
    [("rl", Critic, True), ("rl", PolicyNetwork, False), ("dpo", PolicyNetwork, True)],
)
def test_a_step_halves_its_microbatch_and_gives_the_same_run(
    runs, monkeypatch, stage, network, with_gradients
):
    options = [*COMMON, "eval.every=0", "update.microbatch_tokens=64", "critic.kind=separate"]
    if stage != "rl":
        options.append(tiny.stage_of(runs.toy, stage))
    expected = runs.train(*options)
    run_out_once_in_a_while(monkeypatch, network, with_gradients)
    run = runs.train(*options)
    assert "goes on with 32 tokens a microbatch" in run.output
    assert_same_run(run, expected)


def test_padded_batches_are_halved_too(runs, monkeypatch, tmp_path):
    model = tiny.save_model(tmp_path / "bloom", "bloom")
    options = [*COMMON, "eval.every=0", "update.microbatch_tokens=64", f"model.name={model}"]
    expected = runs.train(*options)
    run_out_once_in_a_while(monkeypatch, PolicyNetwork, with_gradients=False)
    run = runs.train(*options)
    assert "goes on with 32 tokens a microbatch" in run.output
    assert_same_run(run, expected)


def test_a_sharded_run_stops_instead(runs, monkeypatch):
    run_out_once_in_a_while(monkeypatch, PolicyNetwork, with_gradients=True)
    try:
        run = runs.train("parallel.mode=fsdp2", "update.microbatch_tokens=64", status=1)
    finally:
        torch.distributed.destroy_process_group()
    assert "Out of memory. Lower update.microbatch_tokens" in run.output
