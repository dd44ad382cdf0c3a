"""A reward for each token is never moved to the last one in silence."""

import pytest


def for_each_token(completion_ids):
    return [[0.1] * len(ids) for ids in completion_ids]


@pytest.mark.parametrize("option", ["reward.normalize=true", "reward.clip=5"])
def test_rescaling_a_reward_for_each_token_is_refused(runs, option):
    output = runs.refusal(f"reward.function={__name__}:for_each_token", option, "eval.every=0")
    assert "reward.normalize=false and reward.clip=null" in output
