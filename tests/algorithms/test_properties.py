"""Every advantage and loss against `slow_math`, on seeded batches with any padding and order."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from rlhf.algorithms import Batch, aggregate, aggregation_weights, gae, kl_estimate, value_loss
from rlhf.algorithms.aggregation import weighted_sum
from rlhf.algorithms.registry import ADVANTAGES, LOSSES
from rlhf.config.keys import OPTIONS
from tests.helpers import slow_math

SEEDS = range(8)
TOKEN_FIELDS = (
    "rewards",
    "old_values",
    "old_logprobs",
    "sampler_logprobs",
    "ref_logprobs",
    "advantages",
    "logprobs",
)


class Case:
    """Three groups of four ragged responses in a random order, with junk in the padding."""

    def __init__(self, seed, advantage_per_response=False):
        rng = random.Random(seed)
        self.lengths = [rng.randint(1, 7) for _ in range(12)]
        self.groups = rng.sample([3, 11, 40] * 4, 12)
        self.baselines = [rng.random() for _ in range(12)]
        self.rows = {
            name: [[rng.gauss(-1, 0.5) for _ in range(n)] for n in self.lengths]
            for name in TOKEN_FIELDS
        }
        advantages = [[x + 1 for x in row] for row in self.rows["advantages"]]
        self.rows["advantages"] = [
            [row[0]] * len(row) if advantage_per_response else row for row in advantages
        ]
        width = 7 + seed
        junk = [torch.nan, 100.0, -torch.inf][seed % 3]
        grids = {
            name: torch.tensor(
                [row + [junk] * (width - len(row)) for row in rows], dtype=torch.float64
            )
            for name, rows in self.rows.items()
        }
        self.logprobs = grids.pop("logprobs").requires_grad_()
        self.mask = torch.arange(width) < torch.tensor(self.lengths)[:, None]
        grids["rewards"][~self.mask] = 0  # as `token_rewards` leaves them
        baselines = torch.tensor(self.baselines, dtype=torch.float64)
        self.batch = Batch.of(
            self.mask, groups=torch.tensor(self.groups), baselines=baselines, **grids
        )

    def tokens(self):
        names = {
            "old": "old_logprobs",
            "sampler": "sampler_logprobs",
            "ref": "ref_logprobs",
            "advantage": "advantages",
        }
        return [
            [
                SimpleNamespace(
                    lp=self.logprobs[i, t],
                    group=group,
                    **{k: self.rows[v][i][t] for k, v in names.items()},
                )
                for t in range(length)
            ]
            for i, (length, group) in enumerate(zip(self.lengths, self.groups, strict=True))
        ]

    def assert_grid(self, actual, rows):
        assert actual[self.mask].tolist() == pytest.approx(
            [x for row in rows for x in row], abs=1e-9
        )
        assert not actual[~self.mask].any()

    def assert_loss(self, actual, expected):
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)
        gradients = [torch.autograd.grad(loss, self.logprobs)[0] for loss in (actual, expected)]
        assert gradients[1].any()
        torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ADVANTAGES)
def test_an_advantage_matches_its_definition(name, seed):
    case = Case(seed)
    expected = slow_math.advantages(
        name, case.rows["rewards"], case.rows["old_values"], case.groups, case.baselines
    )
    options = {"lam": 0.95} if name == "gae" else {}
    case.assert_grid(ADVANTAGES[name](**options)(case.batch), expected)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ADVANTAGES)
def test_equal_rewards_give_no_advantage(name, seed):
    mask = Case(seed).mask
    score = torch.full((12,), 0.35 + seed)
    is_last = torch.arange(mask.shape[1]) == mask.sum(-1, keepdim=True) - 1
    given = {
        "rewards": score[:, None] * is_last,
        "old_values": score[:, None] * mask,
        "baselines": score,
    }
    assert not ADVANTAGES[name]()(Batch.of(mask, groups=torch.arange(12) // 4, **given)).any()


@pytest.mark.parametrize("seed", SEEDS)
def test_gae_and_its_returns_match_the_sum_of_td_errors(seed):
    case = Case(seed)
    advantages, returns = gae(case.batch.rewards, case.batch.old_values, case.mask, 0.9, 0.7)
    pairs = zip(case.rows["rewards"], case.rows["old_values"], strict=True)
    case.assert_grid(
        advantages, [slow_math.gae(rewards, values, 0.9, 0.7) for rewards, values in pairs]
    )
    torch.testing.assert_close(returns[case.mask], (advantages + case.batch.old_values)[case.mask])


@pytest.mark.parametrize("seed", SEEDS)
def test_decoupled_gae_has_a_lambda_for_each_length_and_another_for_the_critic(seed):
    case = Case(seed)
    estimator = ADVANTAGES["gae"](gamma=0.9, whiten=False, critic_lam=1.0, length_alpha=0.4)
    advantages = []
    returns = []
    for rewards, values in zip(case.rows["rewards"], case.rows["old_values"], strict=True):
        lam = 1 - 1 / max(1, 0.4 * len(rewards))
        advantages.append(slow_math.gae(rewards, values, 0.9, lam))
        # At a lambda of 1, the targets are the discounted rewards and owe nothing to the critic.
        returns.append(slow_math.gae(rewards, [0] * len(rewards), 0.9, 1))
    case.assert_grid(estimator(case.batch), advantages)
    case.assert_grid(estimator.returns(case.batch), returns)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("name", "options", "mode"),
    [
        ("clip", {"clip_low": 0.2, "clip_high": 0.2, "dual_clip": None}, "token_mean"),
        ("clip", {"clip_low": 0.1, "clip_high": 0.28, "dual_clip": 1.5}, "token_mean"),
        (
            "clip",
            {"clip_low": 0.2, "clip_high": 0.2, "dual_clip": 3.0, "ratio_cap": 2.0},
            "token_mean",
        ),
        ("gspo", {"clip_low": 0.1, "clip_high": 0.2}, "seq_mean_token_mean"),
        ("cispo", {"clip_high": 0.2}, "token_mean"),
        ("sapo", {"tau_positive": 1.0, "tau_negative": 1.05}, "seq_mean_token_mean"),
        ("sapo", {"tau_positive": 5.0, "tau_negative": 0.5}, "seq_mean_token_mean"),
        ("dppo", {"delta": 0.2, "max_ratio": 20.0}, "token_mean"),
        ("dppo", {"delta": 0.1, "max_ratio": 1.5}, "token_mean"),
        ("m2po", {"tau": 0.04}, "token_mean"),
        ("apo", {"beta": 0.3}, "seq_mean_token_mean"),
        ("rebel", {"eta": 2.0}, "seq_mean_token_mean"),
    ],
)
def test_a_loss_and_its_gradient_match_the_definition_in_any_split(name, options, mode, seed):
    case = Case(seed, advantage_per_response=mode != "token_mean")
    loss = LOSSES[name](**options)
    batch = case.batch
    if loss.prepares:
        batch = replace(batch, prepared=loss.prepare(case.logprobs.detach(), batch))
    weights = aggregation_weights(case.mask, mode)
    actual = 0
    for rows in torch.arange(12).tensor_split(seed + 1):
        actual += weighted_sum(
            loss(case.logprobs[rows], batch.take(rows.tolist())).values, weights[rows]
        )
    case.assert_loss(actual, getattr(slow_math, f"{name}_loss")(case.tokens(), **options))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mode", OPTIONS["algorithm.aggregation"].metadata["choices"])
def test_an_aggregation_matches_its_definition(mode, seed):
    case = Case(seed)
    expected = slow_math.aggregate([[t.lp for t in row] for row in case.tokens()], mode, 9)
    case.assert_loss(aggregate(case.logprobs, case.mask, mode, 9), expected)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["k1", "k2", "k3"])
def test_a_kl_estimate_matches_its_definition(name, seed):
    case = Case(seed)
    expected = sum(slow_math.kl(name, t.lp - t.ref) for row in case.tokens() for t in row)
    case.assert_loss(
        kl_estimate(case.logprobs, case.batch.ref_logprobs, case.mask, name).sum(), expected
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("delta", [None, 0.4])
def test_the_value_loss_matches_its_definition(delta, seed):
    case = Case(seed)
    actual = value_loss(
        case.logprobs, case.batch.old_logprobs, case.batch.ref_logprobs, case.mask, 0.2, delta
    )
    expected = sum(
        slow_math.value_loss(t.lp, t.old, t.ref, 0.2, delta) for row in case.tokens() for t in row
    )
    case.assert_loss(actual.values.sum(), expected)
