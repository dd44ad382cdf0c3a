"""The parts of the GPU's path that are plain torch, run on the CPU against a stock model."""

import copy

import pytest
import torch

from rlhf.kernels.cuda.self_check import SelfCheck
from rlhf.models.fused_layers import fuse_operators
from rlhf.models.head import output_logits
from rlhf.models.layouts.inputs import hidden_states
from rlhf.models.layouts.packing import Pack
from rlhf.models.structure import checkpoint_activations
from tests.helpers.models import CPU, both_paths, random_episodes
from tests.helpers.running import relative_error


class SpanPack(Pack):
    """Attends through the indices that a GPU's kernel is given."""

    def attend(self, layer, query, key, value):
        return self.varlen.attend_by_span(layer, query, key, value)


def logits_and_gradients(model, pack_class):
    pack = pack_class([episode.tokens for episode in random_episodes()], CPU)
    logits = output_logits(model, hidden_states(model, pack.as_input()))
    logits.sin().sum().backward()
    return logits, {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma2"])
def test_gathered_keys_and_fused_layers_change_no_logit_or_gradient(family, monkeypatch):
    monkeypatch.setattr(SelfCheck, "passes", lambda *setting: True)
    stock = both_paths(family)[1].model
    fused = copy.deepcopy(stock)
    # The CPU's autocast stays off, so the products are those of bf16, but in float32.
    fuse_operators(fused, CPU, torch.bfloat16)
    changed = {name for name, module in fused.named_modules() if "forward" in vars(module)}
    assert {name.rpartition(".")[2] for name in changed} >= {"self_attn", "k_proj", "norm"}
    checkpoint_activations(fused, "policy")
    logits, gradients = logits_and_gradients(fused, SpanPack)
    expected_logits, expected_gradients = logits_and_gradients(stock, Pack)
    torch.testing.assert_close(logits, expected_logits, rtol=1e-5, atol=2e-5)
    assert relative_error(gradients, expected_gradients) < 1e-5
