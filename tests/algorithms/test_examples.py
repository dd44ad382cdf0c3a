"""Small cases with known answers, most of which some well-known implementation gets wrong."""

import math
from dataclasses import replace

import pytest
import torch
from torch import tensor

from rlhf import algorithms as alg
from rlhf.algorithms.registry import ADVANTAGES, LOSSES

NAN = torch.nan


def full(*shape):
    return torch.ones(shape, dtype=torch.bool)


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(
        actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=0, atol=tolerance
    )


def loss_and_gradient(name, gaps, advantages, mask=None, **options):
    """Return the loss and gradient of one response whose log-ratios are `gaps`."""
    logprobs = tensor([gaps], requires_grad=True)
    loss = LOSSES[name](**options)
    batch = alg.Batch.of(tensor([mask or [1] * len(gaps)]), advantages=tensor([advantages]))
    if loss.prepares:
        batch = replace(batch, prepared=loss.prepare(logprobs.detach(), batch))
    value = alg.aggregate(loss(logprobs, batch).values, batch.mask)
    return value.detach(), torch.autograd.grad(value, logprobs)[0][0]


def test_whitening_centres_unless_told_to_keep_the_mean():
    values = tensor([[1.0, 2.0, 3.0]])
    close(alg.whiten(values, full(1, 3)), [[-1, 0, 1]])
    close(alg.whiten(values, full(1, 3), keep_mean=True), [[1, 2, 3]])
    close(ADVANTAGES["gae"]()(alg.Batch.of(full(3, 1), rewards=values.T)), [[-1], [0], [1]])


@pytest.mark.parametrize("mask", [[1, 0], [0, 0]])
def test_statistics_survive_a_masked_nan_and_too_few_tokens(mask):
    values = tensor([[2.0, NAN]])
    mask = tensor([mask])
    assert alg.masked_mean(values, mask) == 2 * mask.sum()
    assert alg.masked_var(values, mask) == 0
    assert not alg.whiten(values, mask).any()


@pytest.mark.parametrize("padding", [9.0, NAN])
def test_gae_ignores_the_padding(padding):
    _, returns = alg.gae(
        tensor([[0, 1, padding]]), tensor([[0.5, 0.5, padding]]), tensor([[1, 1, 0]]), 1.0, 0.95
    )
    close(returns, [[0.975, 1, 0]])


def test_gae_steps_over_masked_tokens_inside_a_response():
    rewards = tensor([[0.1, 0.2, 5, 5, 1]])
    values = tensor([[0.3, 0.4, 1e6, 1e6, 0.5]])
    live = [0, 1, 4]
    actual, _ = alg.gae(rewards, values, tensor([[1, 1, 0, 0, 1]]), 0.9, 0.8)
    assert actual[:, live].equal(
        alg.gae(rewards[:, live], values[:, live], full(1, 3), 0.9, 0.8)[0]
    )


def test_integer_rewards_give_fractional_advantages():
    close(alg.gae(tensor([[1]]), tensor([[0.4]]), full(1, 1), 1.0, 1.0)[0], [[0.6]])


def test_the_score_lands_on_the_last_token_and_the_kl_reward_is_masked():
    mask = torch.arange(4) < tensor([[1], [3], [4]])
    rewards = alg.token_rewards(torch.ones(3), 5.0 * ~mask, mask, 0.1)
    close(rewards, [[1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    close(alg.gae(rewards, torch.zeros(3, 4), mask, 1.0, 1.0)[1], mask)
    close(alg.token_rewards(tensor([1.0]), tensor([[2.0, -1.0]]), full(1, 2), 0.1), [[-0.2, 1.1]])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"unfinished_score": -1.0}, [1, 1, 1, -1]),
        ({"unfinished_penalty": 0.25}, [1, 1, 1, 0.75]),
        ({"min_length": 3, "unfinished_score": -3.0}, [-3, 1, 1, -3]),
        ({"overlong_buffer": 4, "overlong_factor": 2.0}, [1, 0.5, -1, -1]),
    ],
)
def test_penalties_go_by_the_true_length_and_the_ending(options, expected):
    finished = tensor([True, True, True, False])
    close(
        alg.penalize(torch.ones(4), tensor([2, 3, 6, 6]), finished, max_length=6, **options),
        expected,
    )


@pytest.mark.parametrize(
    ("estimator", "value", "gradient"),
    [("k1", "reverse", "none"), ("k2", None, "reverse"), ("k3", "reverse", "forward")]
    + [(name, "reverse", "reverse") for name in ("k3_plus", "k3_ratio")],
)
def test_the_expected_value_and_gradient_of_each_kl_estimator(estimator, value, gradient):
    logits = tensor([0.9, 0.1]).double().log().requires_grad_()
    policy = logits.log_softmax(0)
    reference = tensor([0.5, 0.5]).double().log()
    exact = {
        "reverse": policy.exp() @ (policy - reference),
        "forward": reference.exp() @ (reference - policy),
        "none": 0 * policy.sum(),
    }
    close(torch.stack([exact["reverse"], exact["forward"]]), [0.3681, 0.5108])
    expected = (
        policy.exp().detach()
        @ alg.kl_estimate(policy[None], reference[None], full(1, 2), estimator)[0]
    )
    assert value is None or expected.isclose(exact[value])
    close(
        *(
            torch.autograd.grad(y, logits, retain_graph=True)[0]
            for y in (expected, exact[gradient])
        ),
        1e-9,
    )


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3", "k3_plus", "k3_ratio"])
def test_huge_log_ratios_give_finite_kl_and_gradients(estimator):
    logprobs = tensor([[200.0, -200, 200, -200]], requires_grad=True)
    zeros = torch.zeros(1, 4)
    loss = alg.kl_estimate(logprobs, zeros, tensor([[1, 1, 0, 0]]), estimator, zeros).sum()
    assert loss.isfinite()
    assert torch.autograd.grad(loss, logprobs)[0].isfinite().all()


@pytest.mark.parametrize("name", LOSSES)
def test_huge_log_ratios_and_padded_nans_give_a_finite_loss_and_gradient(name):
    loss, gradient = loss_and_gradient(
        name, [200.0, -200, 100, 100], [-1.0, -1, -1, NAN], [1, 1, 1, 0]
    )
    assert loss.isfinite()
    assert gradient.isfinite().all()


def test_the_adaptive_coefficient_moves_by_a_bounded_error():
    actual = [alg.adapt_kl_coef(0.1, kl, 6.0, 100, 1000) for kl in (0, 6, 6.6, 60)]
    assert actual == pytest.approx([0.098, 0.1, 0.101, 0.102])


def test_drift_is_never_negative():
    close(
        alg.approx_kl(tensor([[math.log(1.5)]]), torch.zeros(1, 1), full(1, 1)),
        [[0.5 - math.log(1.5)]],
    )


def test_clip_fractions_count_only_what_is_clipped():
    ratio = tensor([[1.5, 0.5, 0.5, 1.5, 5.0, 5.0]])
    advantages = tensor([[1.0, 1, -1, -1, -1, -1]])
    loss = alg.clip_loss(ratio, advantages, tensor([[1, 1, 1, 1, 1, 0]]), dual_clip=3.0)
    close(loss.values, [[-1.2, -0.5, 0.8, 1.5, 3, 0]])
    assert loss.metrics["clip_fraction"].tolist() == [[1, 0, 1, 0, 0, 0]]
    assert loss.metrics["dual_clip_fraction"].tolist() == [[0, 0, 0, 0, 1, 0]]


def test_the_value_clip_fraction_is_exact_at_any_old_value():
    old = torch.randn(1, 500, generator=torch.Generator().manual_seed(0))
    assert alg.value_loss(old + 1, old, old + 2, full(1, 500), 0.2).metrics["clip_fraction"].all()
    assert (
        not alg.value_loss(old + 0.1, old, old + 2, full(1, 500), 0.2)
        .metrics["clip_fraction"]
        .any()
    )


def test_an_empty_batch_has_a_zero_loss_that_is_on_the_graph():
    losses = torch.full((2, 2), NAN, requires_grad=True)
    for mode in ("token_mean", "seq_mean_token_mean", "masked_mean_ratio"):
        assert not torch.autograd.grad(alg.aggregate(losses, ~full(2, 2), mode, 4), losses)[0].any()


def test_group_advantages():
    totals = tensor([1.0, 0, 0, 0])
    groups = torch.zeros(4)
    close(alg.group_advantages(totals, groups), [1.5, -0.5, -0.5, -0.5])
    close(alg.group_advantages(totals, groups, normalize=False), [0.75, -0.25, -0.25, -0.25])
    close(alg.leave_one_out_advantages(totals, groups), [1, -1 / 3, -1 / 3, -1 / 3])


def test_a_groups_deviation_is_over_responses_not_over_the_token_grid():
    batch = alg.Batch.of(
        full(2, 4), groups=torch.zeros(2), rewards=tensor([[0.0, 0, 0, 1], [0, 0, 0, 0]])
    )
    close(ADVANTAGES["group"]()(batch)[:, 0], [0.5 / 0.7071, -0.5 / 0.7071])


def test_rounding_and_missing_scores_never_become_advantages():
    assert not alg.group_advantages(tensor([0.35] * 8), torch.zeros(8)).any()
    assert alg.group_advantages(tensor([0.35] * 7 + [0]), torch.zeros(8)).abs().max() < 2.5
    scored = tensor([True, False, False])
    assert not alg.group_advantages(tensor([1, NAN, NAN]), torch.zeros(3), scored=scored).any()
    assert not alg.leave_one_out_advantages(tensor([1, NAN, NAN]), torch.zeros(3), scored).any()


@pytest.mark.parametrize(
    ("gaps", "kept"), [([0.1, 0.2, 0.3, 1], [1, 1, 0, 0]), ([0.05, 0.25, 0.26], [1, 1, 0])]
)
def test_m2po_keeps_the_longest_prefix_within_the_threshold(gaps, kept):
    gaps = tensor([gaps])
    assert alg.m2po_keep(gaps, 0 * gaps, 1 + 0 * gaps, full(*gaps.shape)).tolist() == [kept]


@pytest.mark.parametrize(
    ("ratio", "advantage", "gradient"),
    [(1.9, 1.0, 0), (1.21, 1.0, -1.21), (3, -1.0, 3), (0.01, -1.0, 0)],
)
def test_m2po_never_clips_and_drops_only_what_moved_with_its_advantage(ratio, advantage, gradient):
    close(loss_and_gradient("m2po", [math.log(ratio)], [advantage])[1], [gradient])


@pytest.mark.parametrize("name", ["sapo", "dppo"])
def test_on_policy_a_loss_has_the_plain_policy_gradient(name):
    _, gradient = loss_and_gradient(name, [0.0, 0.0], [2.0, -4.0])
    close(gradient, [-1, 2])


def test_m2po_leaves_padding_out_of_its_mean():
    close(loss_and_gradient("m2po", [0.0] * 4, [1.0] * 4, [1, 1, 0, 0])[0], -1)


def test_the_optimal_value_lies_between_the_mean_and_the_best():
    close(
        alg.optimal_value((torch.arange(8) < tensor([[0], [1], [4], [8]])).float()),
        [0, 0.2935, 0.7169, 1],
    )
    with pytest.raises(ValueError, match="positive beta"):
        alg.optimal_value(torch.ones(8), beta=0)


def test_apo_advantages_are_not_whitened():
    close(
        ADVANTAGES["optimal"]()(alg.Batch.of(full(3, 1), rewards=tensor([[1.0], [2], [3]]))),
        [[1], [2], [3]],
    )
