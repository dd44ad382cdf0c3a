"""GDPO, against its formula and from a run's rewards."""

import random
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from rlhf.algorithms import Batch, aggregate
from rlhf.algorithms.gdpo import GDPO
from rlhf.algorithms.losses import Clip
from tests.algorithms.test_properties import Case
from tests.core.test_algorithm_runs import LEARN
from tests.helpers import slow_math, tiny
from tests.helpers.rank_worker import roughen_sampler
from tests.helpers.running import experience_from, experience_of

GROUPS = ["algorithm=gdpo", "rollout.samples=4", "eval.every=0"]


def term(name, function, weight=1.0):
    key = f"+reward.terms.{name}"
    return [f"{key}.function={function}", f"{key}.weight={weight}"]


def patchy(completion_ids):
    """A reward that does not apply to some responses of a group."""
    return [None if ids[0] % 3 == 0 else 10.0 * ids[0] for ids in completion_ids]


def loud_noise(completion_ids):
    """A reward of a large scale that cannot be learnt."""
    return [random.Random(str(ids)).gauss(0, 1000) for ids in completion_ids]


@pytest.mark.parametrize("seed", range(4))
def test_the_advantage_and_the_gradient_of_its_loss_match_the_definition(seed):
    case = Case(seed)
    rng = random.Random(seed)
    weights = [2.0, -0.5, 1.0]
    terms = [
        [rng.gauss(0, scale) if rng.random() < 0.6 else None for _ in range(12)]
        for scale in (1e-3, 1, 100)
    ]
    term_scores = torch.zeros(12, 1, 3, dtype=torch.float64)
    term_weights = torch.zeros_like(term_scores)
    rewards = case.batch.rewards.clone()  # these stand for penalties and KL shaping
    for k, scores in enumerate(terms):
        for i, score in enumerate(scores):
            if score is not None:
                term_scores[i, 0, k] = score
                term_weights[i, 0, k] = weights[k]
                rewards[i, 0] += weights[k] * score
    batch = replace(case.batch, rewards=rewards, term_scores=term_scores, term_weights=term_weights)

    shaping = [sum(row) for row in case.rows["rewards"]]
    expected = slow_math.gdpo(terms, weights, shaping, case.groups)
    case.rows["advantages"] = [[a] * n for a, n in zip(expected, case.lengths, strict=True)]
    batch = replace(batch, advantages=GDPO()(batch))
    case.assert_grid(batch.advantages, case.rows["advantages"])
    loss = aggregate(Clip()(case.logprobs, batch).values, case.mask)
    case.assert_loss(loss, slow_math.clip_loss(case.tokens(), 0.2, 0.2, 3.0))


def test_a_runs_terms_replaced_scores_penalties_and_kl_reach_the_advantage(runs):
    options = [
        *term("varied", "tests.helpers.tiny:varied", 3.0),
        *term("patchy", f"{__name__}:patchy", -1.0),
        *term("logged", "builtin:length", 0),
        "reward.unfinished_score=-2",
        "reward.overlong_buffer=4",
        "kl.placement=reward",
        "kl.estimator=k1",
    ]
    with runs.trainer(*GROUPS, *options) as trainer:
        roughen_sampler(trainer)  # so that the KL is not 0
        episodes = trainer.source.collect(0).samples
        experience = experience_from(trainer, episodes, 0.3)
        batch = experience.batch.gather_padded()
    responses = [episode.tokens[episode.start :] for episode in episodes]
    varied_scores = tiny.varied(responses)
    patchy_scores = patchy(responses)
    cases = set()
    for i, episode in enumerate(episodes):
        cases.add((episode.finished, patchy_scores[i] is None))
        if episode.finished:
            continue
        if patchy_scores[i] is None:
            varied_scores[i] = -2 / 3
        else:
            varied_scores[i] = -0.5
            patchy_scores[i] = 0.5
    assert len(cases) == 4
    kls = (batch.old_logprobs - batch.ref_logprobs).sum(-1).tolist()
    shaping = [-max(len(ids) - 6, 0) / 4 - 0.3 * kl for ids, kl in zip(responses, kls, strict=True)]
    groups = [episode.group for episode in episodes]
    expected = slow_math.gdpo([varied_scores, patchy_scores], [3, -1], shaping, groups)
    assert batch.advantages[:, 0].tolist() == pytest.approx(expected, abs=1e-4)


def test_what_an_environment_pays_is_a_term(runs):
    options = ["env.name=tests.helpers.rank_worker:Opening", "env.max_turn_tokens=2"]
    with runs.trainer(*GROUPS, *options) as trainer:
        episodes, batch = experience_of(trainer)
    paid = [sum(reward for _, reward in episode.score.turn_rewards) for episode in episodes]
    scores = [episode.reward - amount for episode, amount in zip(episodes, paid, strict=True)]
    groups = [episode.group for episode in episodes]
    expected = slow_math.gdpo([paid, scores], [1, 1], [0] * len(groups), groups)
    assert batch.advantages[:, 0].tolist() == pytest.approx(expected, abs=1e-4)


def test_an_unscored_response_changes_no_other_advantage():
    scores = torch.tensor([1.0, 0.0, 4.0, 99.0])[:, None, None]
    batch = Batch.of(
        torch.ones(4, 1),
        groups=torch.zeros(4, dtype=torch.long),
        scored=torch.tensor([True, True, True, False]),
        rewards=scores[:, 0],
        term_scores=scores,
        term_weights=torch.ones_like(scores),
    )
    without_it = GDPO()(batch.take([0, 1, 2]))
    assert GDPO()(batch).tolist() == [*without_it.tolist(), [0]]


@pytest.mark.slow
def test_a_small_term_is_learnt_beside_a_loud_one_that_drowns_it_for_grpo(runs):
    options = [
        *LEARN[1:],
        *term("a", "tests.helpers.tiny:share_of_a"),
        *term("noise", f"{__name__}:loud_noise", 0.3),
        "rollout.prompts=8",
        "rollout.samples=4",
    ]
    assert fmean(runs.train("algorithm=gdpo", *options).column("reward/a")[-2:]) > 0.6
    assert fmean(runs.train("algorithm=grpo", *options).column("reward/a")[-2:]) < 0.3


@pytest.mark.parametrize("option", ["reward.normalize=true", "reward.clip=1"])
def test_shaping_that_changes_only_the_sum_is_refused(runs, option):
    assert "change only their sum" in runs.refusal(*GROUPS, option)
