"""Models that would train without an error, and wrongly, are refused."""

import pytest

from rlhf.errors import UserError
from rlhf.models.capabilities import enable_fast_paths
from tests.helpers.families import make_family


def test_a_model_that_looks_ahead_can_only_be_a_reward_model():
    for role in ("policy", "critic"):
        with pytest.raises(UserError, match="not a causal language model"):
            enable_fast_paths(make_family("bert"), role)
    assert not enable_fast_paths(make_family("bert"), "reward model").packing


def test_a_model_that_rescales_its_weights_is_refused():
    with pytest.raises(UserError, match="rescales its own weights"):
        enable_fast_paths(make_family("rwkv"), "reward model")


def test_a_policy_whose_cache_disagrees_with_its_forward_pass_is_refused():
    def shift_cached_steps(head, inputs, logits):
        return logits.roll(1, -1) if logits.shape[1] == 1 else logits

    model = make_family("phi3_longrope")
    assert not enable_fast_paths(model, "policy").padded_decoding
    model.lm_head.register_forward_hook(shift_cached_steps)
    with pytest.raises(UserError, match="its cache gives other logits"):
        enable_fast_paths(model, "policy")
