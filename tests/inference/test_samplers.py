"""Our decode loop and the `generate` sampler against plain forward passes."""

import pytest
import torch

from tests.helpers import tiny
from tests.helpers.models import FAMILIES, both_paths, sample, sampler_for, tokens_of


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


@pytest.mark.parametrize(("max_rows", "burst"), [(1, 1), (2, 5), (64, 1), (64, 16)])
def test_samples_do_not_depend_on_the_batch_or_on_how_often_the_host_looks(max_rows, burst):
    _, model = both_paths("gpt2")
    sampler = sampler_for(model, max_rows)
    sampler.burst = burst
    assert tokens_of(sample(sampler)) == tokens_of(sample(sampler_for(model)))


def test_each_prompt_is_computed_once_and_the_batch_refills_and_shrinks():
    _, model = both_paths("llama")
    sampler, shapes = sampler_for(model, max_rows=3), []
    embedding = sampler.model.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape)))
    responses = sample(sampler, 1.0, [[1, 6, 7, 8, 9]] * 10)
    rows = [rows for rows, _ in shapes[1:]]
    assert shapes == [(1, 5)] + [(count, 1) for count in rows]
    assert sum(rows) == sum(len(response.tokens) - 1 for response in responses)
    assert rows == sorted(rows, reverse=True)
    assert (rows[0], rows[-1]) == (3, 1)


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
