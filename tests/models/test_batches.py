"""Recurrent, convolutional and sink layers in batches, against one stock sequence at a time."""

import copy

import pytest
import torch
from transformers import Cache

from rlhf.config.schema import Config, ParallelConfig, RolloutConfig
from rlhf.core.microbatches import episode_runner
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.inference.local import local_sampler
from rlhf.inference.plain_samplers import PaddedSampler
from rlhf.inference.sampling import StopRule
from rlhf.kernels.cpu.delta import fuse_delta_steps
from rlhf.models.actor_critic import PolicyNetwork
from rlhf.models.capabilities import enable_fast_paths
from rlhf.models.layouts.microbatch import Microbatch
from rlhf.models.layouts.packing import Pack
from rlhf.models.layouts.padding import PaddedRows, split_by_length
from rlhf.models.layouts.recurrent import find_mixers
from rlhf.models.loading.loader import LoadedNetwork, ModelLoader
from rlhf.models.structure import checkpoint_activations
from rlhf.models.weights import ModelWeights
from tests.helpers import tiny
from tests.helpers.families import make_family, save_family
from tests.helpers.models import CPU, FP32, plain_scores, random_episodes, sample, tokens_of
from tests.helpers.running import relative_error

PACKED = ["qwen3_5_text", "lfm2", "nemotron_h"]
PADDED = ["gpt_oss", "mamba"]
SLOW_PACKED = ["qwen3_5_moe_text", "qwen3_next", "granitemoehybrid", "falcon_h1", "mamba2"]
FAMILIES = [
    *PACKED,
    *PADDED,
    *(pytest.param(family, marks=pytest.mark.slow) for family in [*SLOW_PACKED, "jamba"]),
]
# In older releases of transformers, the recurrent layers cannot be packed.
PACKS_HYBRIDS = hasattr(Cache, "get_conv_state")
needs_packed_hybrids = pytest.mark.skipif(not PACKS_HYBRIDS, reason="transformers is too old")


def stock_and_ours(family, **changes):
    stock = make_family(family, **changes)
    ours = copy.deepcopy(stock)
    return stock, PolicyNetwork(ours, enable_fast_paths(ours, "policy"), 0.5, head_chunk_size=7)


def sampler_of(policy, max_rows):
    sampled = LoadedNetwork(policy, policy, ModelWeights(policy.model), None, "")
    stop = StopRule(12, frozenset(range(0, 260, 9)))
    return local_sampler(sampled, FP32, stop, RolloutConfig(max_rows=max_rows), 4096)[0]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_gives_the_scores_and_gradients_of_single_sequences(family):
    stock, policy = stock_and_ours(family)
    assert policy.capabilities.packing == (PACKS_HYBRIDS and family in PACKED + SLOW_PACKED)
    assert policy.capabilities.padding
    assert policy.capabilities.chunked_head
    checkpoint_activations(policy.model, "policy")
    episodes = random_episodes()
    layout_class = Pack if policy.capabilities.packing else PaddedRows
    actual = policy(Microbatch(episodes, CPU, layout_class)).logprobs
    actual.sum().backward()
    for row, episode in enumerate(episodes):
        expected = plain_scores(stock, episode, 0.5)[0]
        expected.sum().backward()
        torch.testing.assert_close(actual[row, : episode.length], expected, rtol=1e-4, atol=1e-4)
    gradients = [
        {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        for model in (policy.model, stock)
    ]
    assert relative_error(*gradients) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_unequal_prompts_are_sampled_together_as_they_would_be_alone(family):
    stock, policy = stock_and_ours(family)
    sampler = sampler_of(policy, max_rows=16)
    assert isinstance(sampler, PaddedSampler)
    responses = sample(sampler)
    assert len({len(response.tokens) for response in responses}) > 2
    for response in responses:
        logits = stock(torch.tensor([response.prompt + response.tokens[:-1]])).logits[0]
        logprobs = (logits[len(response.prompt) - 1 :] / 0.7).log_softmax(-1)
        expected = logprobs[range(len(logprobs)), response.tokens]
        assert response.logprobs == pytest.approx(expected.tolist(), abs=2e-4)
    assert tokens_of(sample(sampler_of(policy, max_rows=4))) == tokens_of(responses)


@needs_packed_hybrids
@torch.no_grad()
def test_the_delta_step_is_replaced_only_where_it_gives_the_same_output():
    model = make_family("qwen3_5_text")
    first, second, _ = find_mixers(model)
    second.activation = "gelu"
    fuse_delta_steps(model)
    assert "forward" in vars(first)
    assert "forward" not in vars(second)


def test_a_hybrid_class_with_attention_alone_takes_every_fast_path():
    """This is the shape of granite-4.0-350m."""
    changes = {"layer_types": ["attention"] * 4, "num_local_experts": 0, "logits_scaling": 4}
    _, policy = stock_and_ours("granitemoehybrid", **changes)
    assert policy.capabilities.packing
    assert policy.capabilities.decode_engine


def test_layers_without_attention_keep_a_model_out_of_our_engine():
    _, policy = stock_and_ours("nemotron_h", layers_block_type=["mlp", "attention"] * 2)
    assert isinstance(sampler_of(policy, max_rows=4), PaddedSampler)


@needs_packed_hybrids
def test_a_multiplier_after_the_head_keeps_the_chunked_head():
    assert stock_and_ours("falcon_h1", lm_head_multiplier=0.04)[1].capabilities.packing


def test_the_probe_refuses_a_batch_to_a_model_that_reads_its_padding():
    model = make_family("gpt_oss")
    model.model.norm.register_forward_hook(lambda _, __, out: out * out.shape[1] ** 0.1)
    capabilities = enable_fast_paths(model, "critic")
    assert not capabilities.padding
    assert not capabilities.padded_decoding


def test_padded_batches_keep_to_the_budget_and_hold_similar_lengths():
    lengths = dict(enumerate([10, 50, 9, 10, 3, 8]))
    assert split_by_length(lengths, 30) == [[1], [0, 3, 2], [5], [4]]
    assert split_by_length(lengths, 0) == [[1], [0], [3], [2], [5], [4]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "critic"), [("qwen3_5", "qwen3_5"), ("llama", "gpt_oss"), ("lfm2", "mamba")]
)
def test_a_run_trains_on_what_it_sampled_whatever_the_split(runs, tmp_path, policy, critic):
    rows = [{"prompt": "a shared opening " + "b" * count} for count in range(1, 9)]
    options = [
        f"model.name={save_family(policy, tmp_path / 'policy')}",
        "critic.kind=separate",
        f"critic.name={save_family(critic, tmp_path / 'critic')}",
        f"data.path={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}",
        "reward.function=scripts.benchmark.workload:checksum_reward",
        "eval.every=0",
    ]
    run = runs.train(*options, "update.microbatch_tokens=512")
    assert max(run.column("policy/logprob_gap")) < 1e-4
    alone = runs.train(*options, "update.microbatch_tokens=16", "rollout.max_rows=1")
    assert alone.samples == run.samples
    assert alone.column("critic/loss") == pytest.approx(run.column("critic/loss"), rel=1e-3)


def test_context_parallelism_is_refused_for_recurrent_layers():
    _, policy = stock_and_ours("lfm2")
    config = Config(parallel=ParallelConfig(context=2))
    with pytest.raises(UserError, match="no recurrent layers"):
        episode_runner([policy.capabilities], ModelLoader.of(config, World("cpu")))
