"""fp16's loss scale. tests/simulated_cuda/test_runs.py has whole runs."""

from types import SimpleNamespace

import pytest
import torch

from rlhf.config.loader import load_config
from rlhf.core.collators import EpisodeCollator
from rlhf.core.microbatches import MicrobatchRunner
from rlhf.errors import UserError
from rlhf.models.precision import Precision
from rlhf.run.settle import join_ranks
from tests.helpers import tiny
from tests.helpers.models import CPU

FP16 = Precision(CPU, torch.float16)


@pytest.fixture
def runner():
    return MicrobatchRunner(EpisodeCollator(8, CPU), FP16, SimpleNamespace(size=1))


def gradient(runner, slope):
    """Return a gradient that passes through fp16, and the passes that it took."""
    weight, passes = torch.ones(1, requires_grad=True), 0
    for attempt in runner.gradient_attempts([weight]):
        with attempt:
            passes += 1
            runner.backward((weight.half().float() * slope).sum())
    return weight.grad.item(), passes


@pytest.mark.parametrize(("slope", "passes"), [(2.0**-30, 1), (3.0, 2), (2.0**17, 7)])
def test_gradients_beyond_the_range_of_fp16_come_out_whole(runner, slope, passes):
    assert gradient(runner, slope) == (slope, passes)
    assert gradient(runner, slope) == (slope, 1)


def test_a_gradient_that_no_scale_mends_leaves_the_scale_alone(runner):
    assert gradient(runner, torch.inf)[0] == torch.inf
    assert runner.loss_scale.value == 2**16


def test_the_scale_grows_back(runner):
    for _ in range(200):
        gradient(runner, 3.0)
    assert runner.loss_scale.value == 2**14


def test_fp16_is_refused_on_a_cpu_and_for_a_family_that_overflows(runs):
    assert "needs a GPU" in runs.refusal("model.precision=fp16")
    with pytest.raises(UserError, match=r"model\.precision=fp32"):
        FP16.prepare(tiny.make_model("gemma2"))


@pytest.mark.parametrize(("family", "expected"), [("gemma2", "fp32"), ("llama", "fp16")])
def test_auto_is_fp16_only_for_a_policy_that_it_can_hold(tmp_path, monkeypatch, family, expected):
    tiny.make_model(family).config.save_pretrained(tmp_path)
    monkeypatch.setattr(Precision, "resolve", lambda *_: FP16)
    config, _ = join_ranks(load_config(["+recipe=quickstart", f"model.name={tmp_path}"]))
    assert config.model.precision == expected
