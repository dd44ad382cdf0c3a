"""The default critic, and the advantages that default PPO gets from it."""

import itertools
import random
from dataclasses import dataclass

import pytest
import torch

import rlhf
from rlhf.algorithms import GAE, Advantage
from rlhf.core.critic import RidgeCritic
from rlhf.core.estimation import real_returns, with_advantages
from rlhf.core.microbatches import TokenScores
from rlhf.core.ragged import RaggedBatch
from rlhf.models.actor_critic import STATE_WIDTH, PolicyNetwork, fold
from scripts.benchmark.optimum import BETA, PAY, Task
from tests.core.test_loop import Parts, files  # noqa: F401

HERE = __name__
FIRST_TOKEN = ["reward.function=tests.helpers.rank_worker:first_token", "rollout.prompts=24"]


@pytest.fixture(scope="module")
def world():
    return rlhf.World("cpu")


def rollout_of(world, widths, scores):
    """Responses that are paid at their ends."""
    batch = RaggedBatch.of(list(range(len(widths))), widths, world)
    rewards = torch.zeros(sum(widths))
    rewards[torch.tensor(widths).cumsum(0) - 1] = torch.tensor(scores).float()
    return batch.with_tokens(mask=torch.ones_like(rewards).bool(), rewards=rewards)


def valued(critic, batch, states):
    returns = real_returns(GAE(), batch)
    return returns, critic.value(batch, dict(enumerate(states)), returns)


def early_choice(world, seed, scale=1.0, sign=1.0, longest=12):
    """A rollout whose score shows only in each response's second state."""
    torch.manual_seed(seed)
    widths = torch.randint(4, longest + 1, (48,)).tolist()
    states = [scale * torch.randn(width, 6) for width in widths]
    return rollout_of(world, widths, [sign * rows[1, 0] / scale + 5 for rows in states]), states


def fitted(world, **options):
    critic = RidgeCritic()
    for seed in range(4):
        critic = valued(critic, *early_choice(world, seed, **options))[1].refitted
    return critic


def explained(returns, values):
    return 1 - (returns - values).var() / returns.var()


@pytest.mark.parametrize("scale", [0.1, 1.0, 1000.0])
def test_it_carries_an_early_choice_forward_at_any_scale_of_the_states(world, scale):
    returns, result = valued(fitted(world, scale=scale), *early_choice(world, 9, scale))
    assert explained(returns, result.values) > 0.75  # The first positions cannot know.


def test_a_value_does_not_see_later_states(world):
    batch, states = early_choice(world, 9)
    critic = fitted(world)
    _, before = valued(critic, batch, states)
    # A swap keeps the rollout's statistics, which only shift all the predictions alike.
    states[0][2], states[1][2] = states[1][2].clone(), states[0][2].clone()
    change = valued(critic, batch, states)[1].predictions - before.predictions
    assert (change[:2] - change[-1]).abs().max() < 1e-5 < (change[2] - change[-1]).abs()


def test_it_is_not_used_until_it_has_done_well_on_a_rollout_that_it_was_not_fitted_to(world):
    critic, spreads = RidgeCritic(), []
    for seed in range(3):
        batch, states = early_choice(world, seed)
        _, result = valued(critic, batch, states)
        spreads.append(result.values[: len(states[0])].std().item())
        critic = result.refitted
    assert max(spreads[:2]) < 1e-5
    assert spreads[2] > 0.01


def test_the_mean_of_the_others_is_used_while_it_is_worse_than_that(world):
    batch, states = early_choice(world, 9, sign=-1.0)
    returns, result = valued(fitted(world), batch, states)
    assert explained(returns, result.predictions) < -1
    width = len(states[0])
    torch.testing.assert_close(result.values[:width], returns[width:].mean().expand(width))


def test_the_first_advantages_give_the_exact_gradient_in_expectation(world):
    """A policy guesses in 1 token with chance p, and else reasons for 9. Enumerate 3 responses."""
    p, gradient = 0.3, 0.0
    for guesses in itertools.product([True, False], repeat=3):
        widths = [1 if guess else 9 for guess in guesses]
        batch = rollout_of(world, widths, [0.2 if guess else 1.0 for guess in guesses])
        _, result = valued(RidgeCritic(), batch, [torch.randn(width, 2) for width in widths])
        batch = with_advantages(GAE(whiten=False), batch.with_tokens(old_values=result.values))
        chance = p ** sum(guesses) * (1 - p) ** (3 - sum(guesses))
        for guess, row in zip(guesses, batch["advantages"].split(widths), strict=True):
            gradient += chance * (guess - p) * row[0].item() / 3
    assert gradient == pytest.approx(p * (1 - p) * (0.2 - 1.0))


def test_long_reasoning_beats_a_short_guess_that_scores_less(world):
    batch = rollout_of(world, [100, 3], [1.0, 0.2])
    _, result = valued(RidgeCritic(), batch, [torch.randn(100, 4), torch.randn(3, 4)])
    for values in (result.values, torch.zeros(103)):  # The second is a new head's.
        advantages = with_advantages(GAE(), batch.with_tokens(old_values=values))["advantages"]
        assert advantages[0] > 0 > advantages[100]


def test_longer_responses_than_before_keep_what_it_has_learnt(world):
    returns, result = valued(fitted(world), *early_choice(world, 9, longest=40))
    assert explained(returns, result.values) > 0.75


def test_long_responses_whose_states_hardly_change_keep_it_finite_and_small(world):
    critic = RidgeCritic()
    for _ in range(2):
        states = [torch.randn(1, 4).expand(2048, 4) for _ in range(2)]
        _, result = valued(critic, rollout_of(world, [2048] * 2, [0.0, 1.0]), states)
        critic = result.refitted
    assert result.values.isfinite().all()
    assert len(critic.cross) < 100


def test_states_that_are_not_finite_teach_it_nothing(world):
    critic = fitted(world)
    batch, states = early_choice(world, 9)
    states[3][0, 0] = torch.inf
    _, result = valued(critic, batch, states)
    assert result.refitted is critic
    assert result.values.isfinite().all()


def test_a_wide_state_is_folded_and_no_column_is_lost():
    folded = fold(torch.eye(STATE_WIDTH + 9), STATE_WIDTH)
    assert folded.shape[1] == STATE_WIDTH
    assert folded.count_nonzero(1).eq(1).all()


class Paying:
    """A reward whose rule a test changes between steps."""

    def __init__(self, files, **options):  # noqa: F811
        self.rule = lambda ids: ids[0] % 2
        self.parts = Parts(
            files, lambda completion_ids: [*map(self.rule, completion_ids)], **options
        )
        self.updater = self.parts.updater()

    def step(self, advantage=None):
        experience = self.parts.experience(advantage, self.parts.rollout(samples=8))
        return experience.batch, self.updater.update(experience)


@pytest.mark.parametrize(("score", "lam"), [(1.0, 1.0), (-1.0, 1.0), (0.1, 0.95)])
def test_a_constant_reward_pushes_no_token_even_after_the_critic_has_learnt(files, score, lam):  # noqa: F811
    run = Paying(files)
    run.parts.kl.coef = 0.0
    assert [run.step()[1] for _ in range(4)][-1]["critic/explained_variance"] > 0.1
    run.rule = lambda ids: score
    batch, _ = run.step(GAE(lam=lam))
    assert len(set(batch.local.widths)) > 1
    assert not batch["advantages"].any()


@pytest.mark.parametrize("value_head", [True, "gradient"])
def test_whitening_does_not_scale_up_what_is_left_of_equal_scores(files, value_head):  # noqa: F811
    run = Paying(files, value_head=value_head)
    assert run.step()[0]["advantages"].std() == pytest.approx(1, abs=1e-3)
    run.rule = lambda ids: 1.0
    assert 0 < run.step()[0]["advantages"].std() < 0.1


def test_one_step_brings_the_values_to_the_reward_however_large_the_activations(files):  # noqa: F811
    run = Paying(files)
    run.parts.kl.coef = 0.0
    run.parts.policy.model.model.norm.weight.data *= 100
    run.rule = lambda ids: 0.1
    losses = [run.step()[1]["critic/loss"] for _ in range(2)]
    assert losses == pytest.approx([0.1**2 / 2, 0])


def test_random_values_explain_nothing_at_any_lambda(files, monkeypatch):  # noqa: F811
    run, coin = Paying(files, value_head="gradient"), random.Random(0)
    run.rule = lambda ids: coin.random()

    def random_values(episodes, with_logprobs):
        values = torch.cat([torch.full([e.response_width], coin.random()) for e in episodes])
        return TokenScores(values, values, [])

    monkeypatch.setattr(run.parts.policy, "score", random_values)
    assert run.step(GAE(lam=0.3))[1]["critic/explained_variance"] < 0.05


def test_it_takes_one_pass_and_learns_only_when_the_update_is_made(files, monkeypatch):  # noqa: F811
    parts, passes = Parts(files), []
    rollout, updater, forward = parts.rollout(), parts.updater(), PolicyNetwork.forward

    def counting(network, *arguments, **options):
        passes.append(network is parts.policy.actor.module)
        return forward(network, *arguments, **options)

    monkeypatch.setattr(PolicyNetwork, "forward", counting)
    experience = parts.experience(rollout=rollout)
    assert (sum(passes), parts.policy.ridge.weight) == (1, 0)
    updater.update(experience)
    assert (sum(passes), parts.policy.ridge.weight) == (2, 1)
    assert set(parts.policy.parameters) == {"policy"}


@pytest.mark.slow
def test_a_resume_is_exact_and_warm_up_moves_only_the_critic(runs):
    options = [*FIRST_TOKEN, "critic.warmup_steps=2", "eval.every=0"]
    whole = runs.train(*options, "run.steps=4")
    assert whole.column("update/steps") == [0, 0, 1, 1]
    assert whole.column("critic/explained_variance")[-1] > 0.05
    runs.train(*options, "run.steps=3", name="resumed")
    runs.train(*options, "run.steps=4", name="resumed").assert_identical(whole)
    assert "critic.fit was ridge" in runs.refusal(*options, "critic.lr=1", name="resumed")


@dataclass
class OwnTargets(Advantage):
    needs_critic = True

    def __call__(self, batch):
        return batch.rewards - batch.old_values

    def returns(self, batch):
        return batch.rewards


@pytest.mark.parametrize(
    ("key", "fit"),
    [
        ("critic.kind=shared", "ridge"),
        ("algorithm.advantage.lam=0.5", "ridge"),
        ("critic.fit=gradient", "gradient"),
        ("critic.clip=0.2", "gradient"),
        ("critic.huber_delta=1", "gradient"),
        ("algorithm.advantage.critic_lam=0.9", "gradient"),
        (f"algorithm.advantage.name={HERE}:OwnTargets", "gradient"),
    ],
)
def test_a_key_that_needs_a_gradient_gets_one(runs, key, fit):
    with runs.trainer(key, "eval.every=0", name="run") as trainer:
        assert (trainer.policy.ridge is None) == (fit == "gradient")
        assert trainer.context.config.critic.fit == fit


def test_the_best_policy_has_all_of_the_share_and_the_reference_none(tmp_path):
    task = Task(tmp_path, length=1)
    assert task.score(task.reference).share == 0
    best = type(task.reference).from_pretrained(tmp_path / "model")
    best.lm_head.bias = torch.nn.Parameter(PAY / BETA)
    assert task.score(best).share == pytest.approx(1, abs=1e-4)


@pytest.mark.slow
def test_default_ppo_nears_the_known_optimum(tmp_path):
    task = Task(tmp_path, length=8)
    result = task.train("ppo", **{"run.steps": 40})
    assert task.score(result.model).share > 0.6  # A new head at a lambda of 0.95 reaches 0.37.
    assert result.metrics[-1]["critic/explained_variance"] > 0.5
