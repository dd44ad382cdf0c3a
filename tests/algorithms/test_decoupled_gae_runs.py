"""Decoupled, length-adaptive GAE in whole runs."""

import pytest

from tests.core.test_algorithm_runs import LEARN, assert_learns
from tests.helpers.choosing import CARTPOLE

OPTIONS = ["algorithm.advantage.critic_lam=1.0", "algorithm.advantage.length_alpha=0.5"]


@pytest.mark.slow
def test_ppo_with_decoupled_gae_learns_to_say_a(runs):
    assert_learns(runs.train("algorithm=ppo", *LEARN, "rollout.prompts=32", *OPTIONS))


@pytest.mark.slow
def test_a_resume_is_bit_identical_and_keeps_its_lambdas(runs):
    options = [*OPTIONS, "update.minibatches=2", "eval.every=0"]
    runs.train(*options, "run.steps=1", name="run")
    assert "critic_lam was 1.0" in runs.refusal(*options[1:], name="run")
    runs.train(*options, name="run").assert_identical(runs.train(*options))


@pytest.mark.parametrize("option", OPTIONS)
def test_a_choice_policy_refuses_the_options_that_it_would_ignore(runs, option):
    runs.toy = CARTPOLE
    assert "takes neither critic_lam nor length_alpha" in runs.refusal(option)
