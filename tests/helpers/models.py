"""Tiny policies and samplers, and the stock forward pass to compare them with."""

import copy
import random

import torch

from rlhf.data.episode import Episode
from rlhf.inference.engine import DecodeEngine
from rlhf.inference.plain_samplers import GenerateSampler
from rlhf.inference.sampler_model import LiveWeights, SamplerModel
from rlhf.inference.sampling import Response, StopRule
from rlhf.models.actor_critic import PolicyNetwork
from rlhf.models.capabilities import enable_fast_paths
from rlhf.models.precision import Precision
from rlhf.models.structure import set_text_attention
from rlhf.models.weights import ModelWeights
from tests.helpers import tiny

CPU = torch.device("cpu")
FP32 = Precision(CPU)
FAMILIES = [*tiny.FAST, *tiny.PLAIN]


def random_episodes(seed=0):
    """Return ragged responses to three prompts that share a start and hold EOS and pad ids."""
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
    """Return a stock model, and a policy over a copy that takes whichever fast paths it can."""
    plain = tiny.make_model(family, **changes)
    ours = copy.deepcopy(plain)
    return plain, PolicyNetwork(
        ours, enable_fast_paths(ours, "policy"), temperature=0.5, head_chunk_size=7
    )


def sampler_for(policy, max_rows=4, max_new_tokens=12, eos=(tiny.EOS,), **stop):
    weights = ModelWeights(policy.model)
    stream = LiveWeights(weights, FP32).stream
    model = SamplerModel(weights.new_skeleton(), stream, FP32)
    rule = StopRule(max_new_tokens, frozenset(eos), **stop)
    if policy.capabilities.decode_engine:
        return DecodeEngine(model, rule, max_rows, 30)
    set_text_attention(model.model, policy.capabilities.stock_attention)
    return GenerateSampler(model, rule, max_rows)


def sample(sampler, temperature=0.7, prompts=None):
    prompts = prompts or [episode.tokens[: episode.start] for episode in random_episodes()]
    responses = [Response(prompt, seed) for seed, prompt in enumerate(prompts)]
    sampler.sample(responses, temperature, lambda done: True)
    return responses


def tokens_of(responses):
    return [response.tokens for response in responses]
