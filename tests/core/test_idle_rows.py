"""A row without an advantage gets no backward pass, and the run is the same as with one."""

from dataclasses import replace

import pytest
import torch

from rlhf.algorithms import Batch
from rlhf.algorithms.losses import Clip
from rlhf.algorithms.registry import LOSSES
from rlhf.core.microbatches import MicrobatchRunner
from tests.distributed.test_ranks import assert_same_run

OPTIONS = [
    "algorithm=grpo",
    "kl.coef=0",
    "rollout.samples=3",
    "eval.every=0",
    "optim.eps=1e-4",
    "optim.weight_decay=0.1",
    "reward.function=tests.helpers.tiny:varied_for_some",
]
ROWS_OF_A_RUN = 2 * 5 * 3

PROPORTIONAL = [loss_class for loss_class in LOSSES.values() if loss_class.is_proportional]


class ClipWithLikelihood(Clip):
    def __call__(self, logprobs, batch):
        loss = super().__call__(logprobs, batch)
        return replace(loss, values=loss.values - 0.1 * logprobs)


@pytest.fixture
def backward_rows(monkeypatch):
    """A list that gains the rows of every backward pass."""
    rows = []
    forward = MicrobatchRunner.forward

    def recording(self, model, microbatch, *args, **kwargs):
        rows.extend(microbatch.rows if torch.is_grad_enabled() else [])
        return forward(self, model, microbatch, *args, **kwargs)

    monkeypatch.setattr(MicrobatchRunner, "forward", recording)
    return rows


@pytest.mark.parametrize("loss_class", PROPORTIONAL)
def test_a_loss_that_is_taken_as_proportional_has_no_gradient_without_an_advantage(loss_class):
    generator = torch.Generator().manual_seed(0)
    logprobs, old_logprobs = -torch.rand(2, 2, 9, generator=generator) / 8
    logprobs.requires_grad_()
    batch = Batch.of(
        torch.ones(2, 9),
        old_logprobs=old_logprobs,
        sampler_logprobs=old_logprobs,
        advantages=torch.zeros(2, 9),
        prepared=torch.ones(2, 9),
    )
    loss_class()(logprobs, batch).values.sum().backward()
    assert not logprobs.grad.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["update.microbatch_tokens=40"],
        # A minibatch is then one group. One with equal rewards still decays the weights.
        ["update.minibatches=5", "update.epochs=2", "algorithm.loss.ratio_cap=1.05"],
    ],
)
def test_the_weights_and_metrics_are_those_of_a_backward_pass_on_every_row(
    runs, monkeypatch, backward_rows, options
):
    run = runs.train(*OPTIONS, *options)
    num_rows = len(backward_rows)
    backward_rows.clear()
    for loss_class in PROPORTIONAL:
        monkeypatch.setattr(loss_class, "is_proportional", False)
    assert_same_run(run, runs.train(*OPTIONS, *options))
    assert num_rows < 0.8 * len(backward_rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "option",
    [
        "kl.coef=0.1",
        "algorithm.entropy_coef=0.1",
        f"algorithm.loss.name={__name__}:ClipWithLikelihood",
    ],
)
def test_another_term_gives_every_row_its_backward_pass(runs, backward_rows, option):
    runs.train(*OPTIONS, option)
    assert len(backward_rows) == ROWS_OF_A_RUN
