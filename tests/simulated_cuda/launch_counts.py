"""Tests of what the host asks of the device. They run only on the simulated one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rlhf.data.episode import Episode
from rlhf.inference.engine import EagerSteps
from rlhf.kernels.cuda.graphs import GraphRunner
from rlhf.usercode.runner import Runner
from rlhf.utils import threads
from tests.helpers import tiny
from tests.helpers.models import sample
from tests.helpers.on_cuda import CUDA, PlacedPolicy
from tests.simulated_cuda.counters import counting, thread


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


def replays(runner, function, keys=(0,)):
    """Return how many graphs a rollout with these keys replays."""
    with counting() as counts:
        for key in keys:
            assert runner.run(key, function, torch.ones(2, device=CUDA)).tolist() == [2, 2]
    runner.clear()
    return counts.launches["graph replay"]


def test_no_graph_outlives_its_workspace():
    runner = GraphRunner(CUDA)
    # The first graph of a rollout is replayed once more, to check it.
    assert [replays(runner, lambda x: 2 * x, (0, 1, 0, 1)) for _ in range(3)] == [5, 5, 5]


def test_graphs_come_back_in_the_rollout_after_memory_ran_out():
    runner, errors = GraphRunner(CUDA), [torch.OutOfMemoryError("CUDA out of memory"), None]

    def double(x):
        if thread.capturing and errors and (error := errors.pop()):
            raise error  # The error's traceback then keeps the graph alive.
        return 2 * x

    assert [replays(runner, double, (0, 1, 0)) for _ in range(2)] == [2, 4]


@pytest.mark.parametrize("waits", [False, True])
def test_another_thread_captures_only_what_the_main_one_has_found_not_to_wait(waits):
    runner, captured = GraphRunner(CUDA), []

    def double(x):
        captured.append(thread.capturing is not None)
        return x * (x.sum().item() if waits else 2)

    with ThreadPoolExecutor(1) as other:
        assert other.submit(replays, runner, double).result() == 0
        replays(runner, double)
        assert other.submit(replays, runner, double).result() == (0 if waits else 2)
    assert any(captured) != waits


def test_the_head_reads_its_logits_once_in_each_direction():
    placed = PlacedPolicy(tiny.make_model("qwen2"), CUDA, torch.bfloat16)
    for _ in range(2):  # the checks run in the first
        with counting() as counts:
            scores = placed.scores(episodes_of(2))
            (scores.logprobs.sum() + scores.entropy.sum()).backward()
    assert (counts.launches["score"], counts.launches["score_backward"]) == (1, 1)
    assert not {"_log_softmax", "exp"} & counts.launches.keys()


def test_users_code_finds_its_ranks_card_in_any_thread(monkeypatch):
    async def card():
        return torch.cuda.current_device()

    monkeypatch.setattr(threads, "_card", 1)
    runner = Runner("reward", 10)
    assert runner.submit(torch.cuda.current_device).result() == threads.awaited(card()) == 1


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
