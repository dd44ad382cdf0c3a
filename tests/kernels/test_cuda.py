"""Each fast path on a CUDA device against the CPU. Without a GPU, the simulated one runs these."""

import logging
import random

import pytest
import torch

from rlhf.data.episode import Episode
from rlhf.inference import cache, projections, sampling
from rlhf.kernels.cuda import head as fused_head
from rlhf.kernels.cuda import rotary
from rlhf.kernels.cuda.attention import HAS_PAGED_FLASH
from rlhf.models import fused_layers, head, precision
from rlhf.models.layouts import varlen
from tests.helpers import tiny
from tests.helpers.models import CPU, random_episodes, sample, tokens_of
from tests.helpers.on_cuda import CUDA, PlacedPolicy
from tests.helpers.running import relative_error
from tests.inference.test_paged_cache import assert_same_responses, converse

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

BF16 = torch.bfloat16
CHECKS = [
    varlen.KERNEL_CHECK,
    cache.KERNEL_CHECK,
    head.FUSED_HEAD_CHECK,
    fused_layers.NORM_CHECK,
    fused_layers.ROTARY_CHECK,
    projections.PRODUCT_CHECK,
    sampling.DRAW_CHECK,
    precision.PRODUCT_CHECK,
]


@pytest.fixture(autouse=True)
def expected_failures(caplog, monkeypatch):
    """A test fails if a fast path steps aside, unless it adds the path's name to this list."""
    monkeypatch.setattr(logging.getLogger("rlhf"), "propagate", True)
    names = []
    yield names
    messages = [record.getMessage() for record in caplog.get_records("call")]
    failures = [message for message in messages if "failed its check" in message]
    if not HAS_PAGED_FLASH:
        failures = [message for message in failures if "paged cache" not in message]
    assert {message.partition(" failed")[0] for message in failures} == set(names), failures


@pytest.fixture
def bf16():
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("the card has no bf16")


@pytest.fixture
def unchecked(monkeypatch):
    """Have every check run again, and forget its verdict after the test."""
    for check in CHECKS:
        monkeypatch.setattr(check, "_verdicts", {})


def assert_trains_like_the_cpu(model, dtype, tolerance, lora=False):
    episodes = random_episodes()
    placed = PlacedPolicy(model, CUDA, dtype, lora)
    logprobs, gradients = placed.scores_and_gradients(episodes)
    expected = PlacedPolicy(model, CPU, lora=lora).scores_and_gradients(episodes)
    assert (logprobs - expected[0]).norm() < tolerance * expected[0].norm()
    assert relative_error(gradients, expected[1]) < 3 * tolerance
    return placed


def assert_samples_from_the_cpus_policy(model, responses, lora=False):
    """Rounding may tip a token, so each response is scored rather than compared."""
    episodes = [
        Episode(r.prompt + r.tokens, [False] * len(r.prompt) + [True] * len(r.tokens), r.logprobs)
        for r in responses
    ]
    with torch.no_grad():
        expected = PlacedPolicy(model, CPU, lora=lora).scores(episodes).logprobs
    for response, row in zip(responses, expected.tolist(), strict=True):
        assert response.logprobs == pytest.approx(row[: len(response.tokens)], abs=0.15)


def long_prompts():
    """Prompts that fill pages, and whose responses go on into a new one."""
    rng = random.Random(0)
    stems = [[rng.randrange(3, 16) for _ in range(length)] for length in (253, 256, 515, 3)]
    return stems + stems[:3]


@pytest.mark.parametrize("family", tiny.FAST)
def test_float32_scores_gradients_and_samples_are_the_cpus(family):
    model = tiny.make_model(family)
    placed = assert_trains_like_the_cpu(model, torch.float32, 1e-5)
    expected = sample(PlacedPolicy(model, CPU).sampler(12, 5))
    assert_same_responses(sample(placed.sampler(12, 5)), expected)


@pytest.mark.parametrize(
    ("family", "lora"), [("qwen2", True), ("qwen3", False), ("mistral", False), ("gemma2", False)]
)
def test_bf16_trains_and_samples_like_the_cpu(bf16, family, lora):
    model = tiny.make_model(family, max_position_embeddings=1024)
    placed = assert_trains_like_the_cpu(model, BF16, 0.03, lora)
    responses = sample(placed.sampler(5, 6, eos=()), prompts=long_prompts())
    assert_samples_from_the_cpus_policy(model, responses, lora)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_pack_of_one_token_has_a_gradient(bf16, dtype):
    """A rank with no work left runs such a pack."""
    episodes = [Episode([5, 6], [False, True], [0.0])]
    model = tiny.make_model()
    _, gradients = PlacedPolicy(model, CUDA, dtype).scores_and_gradients(episodes)
    _, expected = PlacedPolicy(model, CPU).scores_and_gradients(episodes)
    assert relative_error(gradients, expected) < 0.05


def test_large_weights_are_not_copied_for_the_sampler(bf16, monkeypatch):
    monkeypatch.setattr(projections, "_MAX_COPIED_BYTES", 0)
    model = tiny.make_model("qwen2")
    responses = sample(PlacedPolicy(model, CUDA, BF16, lora=True).sampler(12, 4))
    assert_samples_from_the_cpus_policy(model, responses, lora=True)


def test_experts_multiply_in_bf16(bf16, monkeypatch):
    # With every expert chosen, rounding cannot change the routing.
    model = tiny.make_model("mixtral", num_experts_per_tok=4)
    placed = assert_trains_like_the_cpu(model, BF16, 0.03)
    dtypes = set()
    grouped_mm = torch.nn.functional.grouped_mm

    def recording(inputs, weights, **options):
        if weights.is_cuda:
            dtypes.add(weights.dtype)
        return grouped_mm(inputs, weights, **options)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", recording)
    placed.scores(random_episodes())
    assert_samples_from_the_cpus_policy(model, sample(placed.sampler(12, 4)))
    assert dtypes == {BF16}


@pytest.mark.parametrize("shape", [(14, 2, 64, 64), (16, 8, 128, 128), (4, 4, 256, 256)])
def test_attention_passes_its_checks_at_the_shapes_of_real_models(bf16, shape):
    shape = varlen.HeadShape(*shape)
    assert varlen.KERNEL_CHECK.passes(CUDA, BF16, shape, False)
    assert cache.KERNEL_CHECK.passes(CUDA, BF16, shape, False) == HAS_PAGED_FLASH


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_the_head_and_the_sampling_kernel_pass_their_checks_at_a_real_vocabulary(bf16, dtype):
    assert head.FUSED_HEAD_CHECK.passes(CUDA, dtype, 49_152)
    assert sampling.DRAW_CHECK.passes(CUDA, dtype, 49_152)


def test_fp16_bans_tokens_and_multiplies_experts():
    model = tiny.make_model("mixtral", num_experts_per_tok=4)
    placed = assert_trains_like_the_cpu(model, torch.float16, 0.005)
    sampler = placed.sampler(12, 4)
    head.ban_tokens(sampler.model.model, [5])
    sampler.model.model.banned_tokens = sampler.model.model.banned_tokens.to(CUDA)
    assert all(5 not in tokens for tokens in tokens_of(sample(sampler)))


def test_a_conversation_goes_on_from_the_cache():
    model = tiny.make_model()
    turns = converse(PlacedPolicy(model).sampler(6, 16))
    assert_same_responses(turns, converse(PlacedPolicy(model, CPU).sampler(6, 16)))


def test_graphs_follow_new_weights():
    placed = PlacedPolicy(tiny.make_model())
    sampler = placed.sampler(12, 4)
    before = tokens_of(sample(sampler))
    with torch.no_grad():
        placed.policy.model.base_model.norm.weight.neg_()
    assert before != tokens_of(sample(sampler)) == tokens_of(sample(placed.sampler(12, 4)))


def test_a_model_that_waits_for_the_device_decodes_without_graphs(expected_failures):
    expected_failures.append("Decoding through CUDA graphs")
    scaling = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny.make_model(rope_parameters=scaling)
    expected = sample(PlacedPolicy(model, CPU).sampler(12, 4))
    assert_same_responses(sample(PlacedPolicy(model).sampler(12, 4)), expected)


def test_a_graph_that_replays_wrongly_steps_aside(monkeypatch, expected_failures):
    expected_failures.append("Decoding through CUDA graphs")
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    model = tiny.make_model()
    expected = sample(PlacedPolicy(model, CPU).sampler(12, 4))
    assert_same_responses(sample(PlacedPolicy(model).sampler(12, 4)), expected)


def test_kernels_that_are_wrong_or_missing_say_so_and_step_aside(
    bf16, unchecked, monkeypatch, expected_failures
):
    def spoil(owner, name):
        kernel = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: kernel(*args, **kwargs).flip(-1))

    def missing(*args, **kwargs):
        raise RuntimeError("no kernel image is available for execution on the device")

    monkeypatch.setattr(cache, "flash_attention", missing)
    monkeypatch.setattr(sampling, "draw", missing)
    spoil(varlen, "flash_attention")
    spoil(fused_head, "_product")
    spoil(rotary, "_rotate")
    spoil(torch.nn.functional, "rms_norm")
    spoil(torch, "block_diag")
    expected_failures += [check._name for check in CHECKS[:-1]]
    if not HAS_PAGED_FLASH:
        expected_failures.remove(cache.KERNEL_CHECK._name)
    model = tiny.make_model("qwen2")
    placed = assert_trains_like_the_cpu(model, BF16, 0.03, lora=True)
    assert_samples_from_the_cpus_policy(model, sample(placed.sampler(12, 4)), lora=True)
