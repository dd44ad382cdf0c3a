"""The CPU's own linear layers, fused layers and sliced head against the stock ones."""

import copy

import pytest
import torch

from rlhf.inference import engine
from rlhf.inference.cache import PagedCache
from rlhf.kernels.cpu import attention, head, linear
from rlhf.models.head import Entropy
from rlhf.models.layouts.attention import AttentionSpec
from rlhf.models.layouts.microbatch import Microbatch
from rlhf.models.layouts.packing import Pack
from tests.helpers import tiny
from tests.helpers.models import (
    CPU,
    FP32,
    both_paths,
    plain_scores,
    random_episodes,
    sample,
    sampler_for,
    tokens_of,
)
from tests.helpers.running import experience_from, record_gradients, relative_error

pytestmark = pytest.mark.skipif(
    not linear.is_available(), reason="oneDNN does not serve this processor"
)


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(linear, "_MIN_WEIGHTS", 1)
    monkeypatch.setattr(head, "_SLICE", 5)


@pytest.fixture(params=[True, False], ids=["intel", "amd"])
def _on_either_vendor(request, monkeypatch):
    monkeypatch.setattr(linear, "_IS_INTEL", request.param)


def with_kernels(model):
    FP32.prepare(model)
    return model


def replaced(model):
    return {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if "forward" in vars(module)
    }


@pytest.mark.parametrize("entropy_gradient", [True, False])
@pytest.mark.parametrize("family", tiny.FAST)
def test_scores_and_gradients_match_the_stock_layers(family, entropy_gradient):
    plain, policy = both_paths(family, tie_word_embeddings=entropy_gradient)
    ours = policy.model
    for name, weight in plain.named_parameters():
        if weight.ndim == 1:  # norms start at 1 and biases at 0, which would hide a missing term
            ours.get_parameter(name).data = weight.data.add_(
                torch.randn_like(weight), alpha=0.2
            ).clone()
    episodes = random_episodes()
    with_kernels(ours)
    scores = policy(
        Microbatch(episodes, CPU), entropy=Entropy.TRAIN if entropy_gradient else Entropy.MEASURE
    )
    (scores.logprobs.square().sum() + entropy_gradient * scores.entropy.sum()).backward()
    for row, episode in enumerate(episodes):
        logprobs, entropy, _ = plain_scores(plain, episode, 0.5)
        (logprobs.square().sum() + entropy_gradient * entropy.sum()).backward()
        torch.testing.assert_close(
            scores.logprobs[row, : episode.length], logprobs, rtol=1e-5, atol=3e-5
        )
        torch.testing.assert_close(
            scores.entropy[row, : episode.length], entropy, rtol=1e-5, atol=3e-5
        )
    gradients = [
        {name: weight.grad for name, weight in model.named_parameters()} for model in (ours, plain)
    ]
    assert not any(gradient.is_sparse for gradient in gradients[0].values())
    assert relative_error(*gradients) < 1e-5


@pytest.mark.usefixtures("_on_either_vendor")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_gradients_of_microbatches_add_up_in_place(family):
    def gradients(policy):
        for episode in random_episodes():
            policy(Microbatch([episode], CPU)).logprobs.square().sum().backward()
        return {name: weight.grad for name, weight in policy.named_parameters()}

    _, policy = both_paths(family, tie_word_embeddings=True)
    expected = gradients(copy.deepcopy(policy))
    with_kernels(policy.model)
    assert relative_error(gradients(policy), expected) < 1e-5


@pytest.mark.usefixtures("_on_either_vendor")
@pytest.mark.parametrize("kept_bytes", [0, 300, 2**20])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_the_sliced_head_matches_float64_however_many_logits_it_keeps(
    monkeypatch, kept_bytes, dtype, tolerance
):
    if not linear.is_available(dtype):
        pytest.skip("oneDNN has no bf16 on this processor")
    monkeypatch.setattr(head, "_KEPT_BYTES", kept_bytes)
    hidden = torch.randn(9, 8, requires_grad=True)
    weight = torch.randn(23, 8, requires_grad=True)
    targets = torch.randint(23, (9,))

    def with_gradients(logprobs, entropy):
        gradients = torch.autograd.grad(logprobs.square().sum() + entropy.sum(), (hidden, weight))
        return dict(enumerate([logprobs, entropy, *gradients]))

    exact = (hidden.double() @ weight.double().T).log_softmax(-1)
    expected = with_gradients(exact[range(9), targets], -(exact.exp() * exact).sum(-1))
    found = with_gradients(*head.sliced_logprobs(hidden, weight, targets, dtype, True, True))
    assert relative_error(found, expected) < tolerance


@pytest.mark.parametrize("window", [None, 20])
def test_attention_in_bf16_matches_float64_even_with_large_scores(window):
    prompt = list(range(70))
    sequences = [prompt + [100] * 80, prompt + [101] * 5, [102] * 65]
    layer = AttentionSpec(0, 1.0, window, None)
    # Scores near 100 would be off by up to a quarter in bf16.
    query, key, value = (torch.randn(1, heads, 220, 16) for heads in (4, 2, 2))
    key[..., 0] += 10
    query[..., 0] = 10
    grad_output = torch.randn(1, 220, 4, 16).bfloat16()

    def with_gradients(dtype):
        states = [each.bfloat16().to(dtype).requires_grad_() for each in (query, key, value)]
        output = Pack(sequences, CPU).attend(layer, *states)
        return [output, *torch.autograd.grad(output, states, grad_output.to(dtype))]

    assert attention.pays_in_bf16(query[:, :, :65], key)
    for found, expected in zip(*map(with_gradients, (torch.bfloat16, torch.float64)), strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.slow
def test_a_step_in_bf16_stays_near_that_in_float32(runs):
    if not linear.is_available(torch.bfloat16):
        pytest.skip("oneDNN has no bf16 on this processor")
    gradients = {}
    episodes = None
    for precision in ("bf16", "fp32"):
        with runs.trainer(f"model.precision={precision}", "kl.coef=0") as trainer:
            episodes = episodes or trainer.source.collect(0).samples
            recorded = record_gradients(trainer)
            experience = experience_from(trainer, episodes, 0.0)
            assert trainer.updater.update(experience)["policy/logprob_gap"] < 0.1
        gradients[precision] = recorded[0]
    assert 1e-4 < relative_error(gradients["bf16"], gradients["fp32"]) < 0.1


@pytest.mark.parametrize("page", [3, 64])
@pytest.mark.parametrize("family", tiny.FAST)
def test_the_transposed_cache_samples_what_the_plain_one_does(monkeypatch, family, page):
    sampler = sampler_for(both_paths(family)[1], max_rows=5)
    sampler.page_size = page
    found = sample(sampler)
    monkeypatch.setattr(engine, "CpuCache", PagedCache)
    for ours, theirs in zip(found, sample(sampler), strict=True):
        assert ours.tokens == theirs.tokens
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-5)


def test_only_layers_that_compute_the_same_are_fused():
    assert replaced(with_kernels(tiny.make_model(tie_word_embeddings=True))) > {
        "mlp",
        "norm",
        "embed_tokens",
        "lm_head",
    }
    assert not replaced(with_kernels(tiny.make_model("gemma2"))) & {"mlp", "embed_tokens"}
    assert not replaced(with_kernels(tiny.make_model(hidden_act="gelu"))) & {"mlp", "embed_tokens"}


@pytest.mark.parametrize("published_in_bf16", [True, False])
def test_a_frozen_model_is_held_in_bf16_only_if_that_loses_nothing(published_in_bf16):
    _, policy = both_paths("llama")
    model = policy.model
    for weight in model.requires_grad_(False).parameters():
        weight.data = weight.bfloat16().float() if published_in_bf16 else weight.data
    batch = Microbatch(random_episodes(), CPU)
    expected = policy(batch).logprobs
    assert (
        with_kernels(model).model.layers[0].mlp.down_proj.weight.dtype == torch.bfloat16
    ) == published_in_bf16
    torch.testing.assert_close(policy(batch).logprobs, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_a_private_operator_that_gives_a_wrong_answer_is_not_used(monkeypatch, family):
    _, model = both_paths(family)
    expected = tokens_of(sample(sampler_for(model)))
    monkeypatch.setattr(
        torch.ops.mkldnn, "_reorder_linear_weight", lambda weight, rows: weight * 2, raising=False
    )
    monkeypatch.setattr(linear, "is_available", linear.is_available.__wrapped__)
    assert not any(map(linear.is_sped_up, with_kernels(model.model).modules()))
    assert tokens_of(sample(sampler_for(model))) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "option", ["critic.kind=separate", "model.lora.rank=2", "model.activation_checkpointing=true"]
)
def test_a_whole_step_has_the_same_gradients(runs, monkeypatch, option):
    def gradients():
        with runs.trainer(
            option, "update.microbatch_tokens=30", "algorithm.entropy_coef=0.1"
        ) as trainer:
            recorded = record_gradients(trainer)
            trainer.step()
        return recorded[0]

    found = gradients()
    monkeypatch.setattr(linear, "is_available", lambda *_: False)
    assert relative_error(found, gradients()) < 1e-5
