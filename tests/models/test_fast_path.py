"""Packed scoring against plain transformers, one unpadded sequence at a time."""

import logging

import pytest
import torch

from rlhf.models.actor_critic import PolicyNetwork, ValueHead
from rlhf.models.capabilities import enable_fast_paths
from rlhf.models.head import Entropy
from rlhf.models.layouts.microbatch import Microbatch
from rlhf.models.layouts.packing import Pack
from rlhf.models.layouts.padding import PaddedRows
from tests.helpers import tiny
from tests.helpers.models import CPU, FAMILIES, both_paths, plain_scores, random_episodes
from tests.helpers.running import relative_error


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_gradients_match_an_unpadded_forward_pass(family):
    plain, policy = both_paths(family)
    ours = policy.model
    can_pack = policy.capabilities.packing
    assert policy.capabilities.decode_engine == (family in tiny.FAST)
    assert policy.capabilities.chunked_head
    policy.value_head = head = ValueHead(32)
    policy.critic_trains_trunk = True
    torch.nn.init.normal_(head.weight, std=0.2)
    episodes = random_episodes()
    for part in (episodes, episodes[:1]):
        layout_class = Pack if can_pack else PaddedRows
        scores = policy(Microbatch(part, CPU, layout_class), entropy=Entropy.TRAIN)
        (
            scores.logprobs.sum() + 0.3 * scores.entropy.sum() + scores.values.square().sum()
        ).backward()
        for row, episode in enumerate(part):
            logprobs, entropy, hidden = plain_scores(plain, episode, 0.5)
            (logprobs.sum() + 0.3 * entropy.sum() + head(hidden).square().sum()).backward()
            for found, expected in zip(scores[:3], (logprobs, entropy, head(hidden)), strict=True):
                torch.testing.assert_close(
                    found[row, : episode.length], expected, rtol=1e-5, atol=2e-5
                )
                assert not found[row, episode.length :].any()
    gradients = [
        {name: weight.grad for name, weight in model.named_parameters()} for model in (ours, plain)
    ]
    assert relative_error(*gradients) < 1e-5


def test_a_model_that_the_fast_path_cannot_serve_says_so(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rlhf"), "propagate", True)
    both_paths("bloom")
    assert "plain path in padded batches" in caplog.text
    assert "its attention cannot be replaced" in caplog.text


def test_the_probe_catches_a_change_to_the_logits_that_no_config_key_declares():
    model = tiny.make_model()
    model.register_forward_hook(
        lambda _, __, output: setattr(output, "logits", output.logits * 1.01)
    )
    capabilities = enable_fast_paths(model, "policy")
    assert not capabilities.packing
    assert not capabilities.chunked_head
    assert not capabilities.decode_engine
    episode = random_episodes()[2]
    found = PolicyNetwork(model, capabilities, 0.5, 7)(
        Microbatch([episode], CPU, PaddedRows)
    ).logprobs[0]
    torch.testing.assert_close(found, plain_scores(model, episode, 0.5)[0])
