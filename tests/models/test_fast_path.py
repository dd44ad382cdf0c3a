"""Packed scoring and our decode loop against plain transformers, one unpadded sequence at a time."""

import copy
import logging
import random

import pytest
import torch

from rlhf.config.schema import Config
from rlhf.data.episode import Episode
from rlhf.distributed.world import World
from rlhf.inference.engine import FastSampler, decode_step
from rlhf.inference.generate_sampler import PlainSampler
from rlhf.inference.sampling import Response, StopRule
from rlhf.models.capabilities import enable_fast_path, is_fast
from rlhf.models.flex import FlexPack
from rlhf.models.head import chunked_logprobs, tempered_logprobs
from rlhf.inference.sampler_model import InferenceCopy
from rlhf.models.microbatch import Microbatch
from rlhf.models.actor_critic import Policy, ValueHead
from rlhf.models.packing import Pack, split_by_tokens
from tests.helpers import tiny
from tests.helpers.running import relative_error

CPU = torch.device("cpu")
FAMILIES = [*tiny.FAST, *tiny.PLAIN]


def random_episodes(seed=0):
    """Three prompts behind one system prompt, with EOS and pad ids inside them, and ragged responses."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(tiny.VOCABULARY) for _ in range(count)]

    system = [tiny.BOS, tiny.EOS, tiny.PAD, *tokens(7)]
    prompts = [system + tokens(count) for count in (1, 9, 4)]
    pairs = [(prompt, tokens(count)) for prompt in prompts for count in (1, rng.randint(2, 8), 14)]
    pairs += [pairs[-1], ([5], tokens(3))]
    return [Episode(p + r, [False] * len(p) + [True] * len(r), [0.0] * len(r)) for p, r in pairs]


def plain_scores(model, episode, temperature):
    output = model(torch.tensor([episode.tokens]), output_hidden_states=True)
    logprobs = (output.logits[0, episode.start - 1 : -1] / temperature).log_softmax(-1)
    picked = logprobs[range(episode.length), episode.tokens[episode.start :]]
    return (
        picked,
        -(logprobs.exp() * logprobs).sum(-1),
        output.hidden_states[-1][0, episode.start - 1 : -1],
    )


def both_paths(family, **changes):
    plain = tiny.make_model(family, **changes)
    ours = copy.deepcopy(plain)
    enable_fast_path(ours, "policy")
    return plain, ours


def sampler_for(model, max_rows=4, max_new_tokens=12, eos=(tiny.EOS,), compiled=None, **stop):
    weights = InferenceCopy(model, World(Config(hardware="cpu")), static=compiled is not None)
    rule = StopRule(max_new_tokens, frozenset(eos), **stop)
    if is_fast(model):
        return FastSampler(weights, rule, CPU, max_rows, 30, compiled)
    return PlainSampler(weights, rule, CPU, max_rows)


def sample(sampler, temperature=0.7, prompts=None):
    prompts = prompts or [episode.tokens[: episode.start] for episode in random_episodes()]
    responses = [Response(prompt, seed) for seed, prompt in enumerate(prompts)]
    sampler.sample(responses, temperature, lambda done: True)
    return responses


def tokens_of(responses):
    return [response.tokens for response in responses]


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_gradients_match_an_unpadded_forward_pass(family):
    plain, ours = both_paths(family)
    assert is_fast(ours) == (family in tiny.FAST)
    head = ValueHead(32)
    torch.nn.init.normal_(head.weight, std=0.2)
    policy, episodes = Policy(ours, 0.5, 7, head, critic_trains_trunk=True), random_episodes()
    for part in [episodes] if is_fast(ours) else [[episode] for episode in episodes]:
        scores = policy(Microbatch(part, CPU), entropy_gradient=True)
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


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sampler_draws_from_the_tempered_softmax_of_a_plain_pass(family):
    plain, ours = both_paths(family)
    responses = sample(sampler_for(ours, max_new_tokens=5, eos=(tiny.EOS, 7, 9)))
    assert {response.ending for response in responses} == {"eos", "length"}
    for response in responses:
        with torch.no_grad():
            logits = plain(torch.tensor([response.prompt + response.tokens])).logits[
                0, len(response.prompt) - 1 : -1
            ]
        probabilities = (logits.double() / 0.7).softmax(-1)
        below = probabilities.cumsum(-1) <= response.uniforms(12)[: len(logits), None]
        assert response.tokens == below.sum(-1).tolist()
        expected = probabilities[range(len(logits)), response.tokens].log()
        assert response.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


def test_a_model_that_the_fast_path_cannot_serve_says_so(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rlhf"), "propagate", True)
    both_paths("lfm2")
    assert "plain path" in caplog.text
    assert "conv" in caplog.text


def test_the_probe_catches_a_change_to_the_logits_that_no_config_key_declares():
    model = tiny.make_model()
    model.register_forward_hook(
        lambda _, __, output: setattr(output, "logits", output.logits * 1.01)
    )
    enable_fast_path(model, "policy")
    assert not is_fast(model)


@pytest.mark.parametrize(("max_rows", "burst"), [(1, 1), (2, 5), (64, 1), (64, 16)])
def test_samples_do_not_depend_on_the_batch_or_on_how_often_the_host_looks(max_rows, burst):
    _, model = both_paths("gpt2")
    sampler = sampler_for(model, max_rows)
    sampler.burst = burst
    assert tokens_of(sample(sampler)) == tokens_of(sample(sampler_for(model)))


def test_each_prompt_is_computed_once_and_the_batch_refills_and_shrinks():
    _, model = both_paths("llama")
    sampler, shapes = sampler_for(model, max_rows=3), []
    embedding = sampler.weights.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape)))
    responses = sample(sampler, 1.0, [[1, 6, 7, 8, 9]] * 10)
    rows = [rows for rows, _ in shapes[1:]]
    assert shapes == [(1, 5)] + [(count, 1) for count in rows]
    assert sum(rows) == sum(len(response.tokens) - 1 for response in responses)
    assert rows == sorted(rows, reverse=True)
    assert (rows[0], rows[-1]) == (3, 1)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_static_step_is_one_graph_that_follows_new_weights(family):
    _, model = both_paths(family)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    static = sampler_for(
        model, compiled=torch.compile(decode_step, backend=backend, fullgraph=True, dynamic=False)
    )
    before = tokens_of(sample(static))
    assert before == tokens_of(sample(sampler_for(model)))
    with torch.no_grad():
        model.get_output_embeddings().weight.mul_(-1)
    assert before != tokens_of(sample(static)) == tokens_of(sample(sampler_for(model)))
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@torch.no_grad()
def test_flex_attention_gives_the_same_scores(family):
    policy, episodes = Policy(both_paths(family)[1], 1.0, 16), random_episodes()
    found, expected = (
        policy(Microbatch(episodes, CPU, kind)).logprobs for kind in (FlexPack, Pack)
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_stop_string_ends_the_response_with_the_token_that_completes_it(family):
    _, model = both_paths(family)
    decode = tiny.make_tokenizer().decode
    free = sample(sampler_for(model, eos=()), 1.0)
    string = decode(free[0].tokens[3:5])
    for whole, cut in zip(
        free, sample(sampler_for(model, eos=(), strings=[string], decode=decode), 1.0), strict=True
    ):
        length = next((n for n in range(1, 13) if string in decode(whole.tokens[:n])), None)
        assert (cut.tokens, cut.ending) == (whole.tokens[:length], "stop" if length else "length")


def test_sampled_kl_agrees_with_the_enumerated_kl():
    sizes = {"vocab_size": 8}
    (policy, ours), reference = both_paths("llama", **sizes), tiny.make_model(seed=1, **sizes)

    @torch.no_grad()
    def logprobs(model, responses):
        tokens = torch.tensor([[1, 4, *response] for response in responses])
        return (
            model(tokens)
            .logits[:, 1:-1]
            .log_softmax(-1)
            .gather(-1, tokens[:, 2:, None])
            .sum((1, 2))
        )

    every = torch.cartesian_prod(*[torch.arange(8)] * 3).tolist()
    exact = (
        logprobs(policy, every).exp() * (logprobs(policy, every) - logprobs(reference, every))
    ).sum()
    responses = sample(sampler_for(ours, 512, 3, eos=()), 1.0, [[1, 4]] * 3000)
    estimates = torch.tensor([sum(r.logprobs) for r in responses]) - logprobs(
        reference, tokens_of(responses)
    )
    assert exact > 0.5
    assert abs(estimates.mean() - exact) < 4 * estimates.std() / 3000**0.5


@pytest.mark.parametrize("seed", range(20))
def test_a_pack_holds_every_sequence_within_the_budget(seed):
    rng = random.Random(seed)
    stems = [[rng.randrange(2) for _ in range(rng.randint(1, 12))] for _ in range(3)]
    sequences = [
        rng.choice(stems) + [rng.randrange(2) for _ in range(rng.randint(0, 12))] for _ in range(30)
    ]
    budget = rng.randint(10, 120)
    runs = split_by_tokens(sequences, sorted(range(30), key=sequences.__getitem__), budget)
    assert sorted(row for run in runs for row in run) == list(range(30))
    for run in runs:
        pack = Pack([sequences[row] for row in run], CPU)
        assert len(run) == 1 or pack.tokens.numel() <= budget
        for row, path in zip(run, pack.paths, strict=True):
            assert pack.tokens[0, path].tolist() == sequences[row]
            assert pack.positions[0, path].tolist() == list(range(len(path)))


def test_a_pack_holds_the_system_prompt_and_each_prompt_once():
    system, prompts = [1] * 20, [[2] * 10, [3] * 10]
    pack = Pack([system + prompt + [token] * 5 for prompt in prompts for token in (4, 5, 6)], CPU)
    assert pack.tokens.numel() == 20 + 2 * 10 + 6 * 5


def test_the_head_never_makes_or_keeps_more_than_a_chunk_of_logits():
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 32_000), torch.randn(50, 8, requires_grad=True)
    targets, rows, kept = torch.randint(32_000, (50,)), [], []
    hook = head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: kept.append(tensor.shape) or tensor, lambda t: t
    ):
        picked, entropy = chunked_logprobs(head, hidden, targets, 0.7, 16, entropy_gradient=True)
    found = torch.autograd.grad(picked.sum() + entropy.sum(), [hidden, head.weight])
    hook.remove()
    assert max(rows) == 16
    assert not any(32_000 in shape for shape in kept)
    dense = torch.distributions.Categorical(logits=head(hidden).double() / 0.7)
    torch.testing.assert_close(picked, dense.log_prob(targets).float())
    torch.testing.assert_close(entropy, dense.entropy().float(), rtol=1e-5, atol=1e-5)
    expected = torch.autograd.grad(
        dense.log_prob(targets).sum() + dense.entropy().sum(), [hidden, head.weight]
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_bf16_logits_give_float32_logprobs():
    logits = (torch.randn(4, 5000, generator=torch.Generator().manual_seed(0)) * 4).bfloat16()
    found = tempered_logprobs(logits, 0.7)
    assert found.dtype == torch.float32
    assert (found - (logits.double() / 0.7).log_softmax(-1)).abs().max() < 1e-5
