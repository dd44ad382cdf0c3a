"""Tests of what the host asks of the device. They run only on the simulated one."""

import pytest
import torch

from rlhf.data.episode import Episode
from rlhf.inference.engine import EagerSteps
from tests.helpers import tiny
from tests.helpers.models import sample
from tests.helpers.on_cuda import CUDA, PlacedPolicy
from tests.simulated_cuda.counters import counting


@pytest.fixture(scope="module")
def deep_model():
    sizes = {"num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2}
    return tiny.make_model("qwen2", **sizes)


def episodes_of(count):
    prompt = [1, *range(3, 15)]
    responses = [[3 + index % 12, 3 + index // 12, 7, 8] for index in range(count)]
    return [Episode(prompt + tokens, [False] * 13 + [True] * 4, [0.0] * 4) for tokens in responses]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_pass_never_waits_and_its_launches_do_not_grow_with_its_segments(dtype):
    placed = PlacedPolicy(tiny.make_model("qwen2"), CUDA, dtype)

    def count_pass(num_episodes):
        placed.policy.zero_grad()
        with counting() as counts:
            placed.scores(episodes_of(num_episodes)).logprobs.sum().backward()
        return counts

    count_pass(2)  # the checks run here
    few = count_pass(2)
    assert few == count_pass(24)
    assert not few.syncs


def count_decoding(placed, num_steps, use_graphs):
    """Return the launches and syncs that so many more decode steps cost."""
    totals = []
    for num_tokens in (2, 2, 2 + num_steps):  # the checks run in the first
        sampler = placed.sampler(2, num_tokens, eos=())
        if not use_graphs:
            sampler.steps = EagerSteps()
        with counting() as counts:
            sample(sampler, prompts=[[1, 6, 7]])
        totals.append((counts.launches.total(), counts.syncs.total()))
    return [longer - shorter for shorter, longer in zip(*totals[1:], strict=True)]


def test_a_decode_step_of_24_layers_with_lora_takes_at_most_800_launches(deep_model):
    placed = PlacedPolicy(deep_model, CUDA, torch.bfloat16, lora=True)
    launches, syncs = count_decoding(placed, 1, use_graphs=False)
    assert 24 < launches <= 800
    assert syncs == 0


def test_a_decode_step_through_a_graph_takes_at_most_20_launches():
    placed = PlacedPolicy(tiny.make_model("qwen2"), CUDA, torch.bfloat16, lora=True)
    launches, syncs = count_decoding(placed, 16, use_graphs=True)
    assert launches / 16 <= 20
    assert syncs == 1


def test_the_device_refuses_what_cuda_refuses():
    on_device = torch.ones(2, device=CUDA)
    with pytest.raises(RuntimeError, match="same device"):
        on_device + torch.ones(2)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    on_device.add_(1)
    with pytest.raises(RuntimeError, match="capturing"):
        on_device.tolist()
    graph.capture_end()
    assert on_device.tolist() == [1, 1]
    graph.replay()
    assert on_device.tolist() == [2, 2]
