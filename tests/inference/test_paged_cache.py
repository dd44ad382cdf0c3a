"""Pages, kept turns and padded shapes change no sample."""

import random

import pytest

from rlhf.inference import engine
from rlhf.inference.cache import PagedCache, PagePool
from rlhf.inference.engine import GraphedSteps
from rlhf.inference.sampling import Response
from rlhf.inference.scheduler import RunningBatch
from tests.helpers.models import both_paths, sample, sampler_for, tokens_of


@pytest.fixture(params=["transposed", "gathered"])
def cache_kind(request, monkeypatch):
    """The CPU's own cache, and the one that a GPU uses."""
    if request.param == "gathered":
        monkeypatch.setattr(engine, "CpuCache", PagedCache)


class NextTurns:
    """Answers each turn with two tokens, until a conversation has had three turns."""

    def __init__(self, first_turns):
        self.turns = [[turn] for turn in first_turns]

    def poll(self, wait):
        ready = []
        for turns in self.turns:
            last = turns[-1]
            if last.ending is not None and len(turns) < 3:
                turns.append(
                    Response([*last.prompt, *last.tokens, 4, 9], last.seed + 100, last.limit)
                )
                ready.append(turns[-1])
        return ready


def converse(sampler, count=6, limit=4):
    first_turns = [Response([1, 6, 7, 8, 9 + seed // 2 % 7], seed, limit) for seed in range(count)]
    conversations = NextTurns(first_turns)
    sampler.sample(first_turns, 1.0, lambda done: True, conversations)
    return [turn for turns in conversations.turns for turn in turns]


def assert_same_responses(actual, expected):
    assert tokens_of(actual) == tokens_of(expected)
    for response, other in zip(actual, expected, strict=True):
        assert response.logprobs == pytest.approx(other.logprobs, abs=2e-5)


def record_prefills(sampler):
    """Return a list that gains the number of tokens of each pass over prompts."""
    counts = []

    def record(_, args, kwargs):
        if hasattr(kwargs["layout"], "paths"):
            counts.append(kwargs["input_ids"].numel())

    sampler.model.model.base_model.register_forward_pre_hook(record, with_kwargs=True)
    return counts


@pytest.mark.parametrize("seed", range(4))
def test_small_pages_that_are_shared_and_reused_give_the_same_samples(cache_kind, seed):
    rng = random.Random(seed)
    _, policy = both_paths(rng.choice(["llama", "gemma2"]))
    stems = [[rng.randrange(3, 16) for _ in range(rng.randint(1, 14))] for _ in range(4)]
    prompts = [rng.choice(stems) for _ in range(12)]
    sampler = sampler_for(policy, max_rows=rng.randint(2, 6))
    sampler.page_size = rng.randint(1, 5)
    sampler.burst = rng.choice([1, 5])
    expected = sample(sampler_for(policy, max_rows=12), prompts=prompts)
    assert_same_responses(sample(sampler, prompts=prompts), expected)


def record_evictions(monkeypatch):
    """Return a list that gains the rows of each burst, and the rows that were evicted for it."""
    bursts, make_room = [], RunningBatch.make_room

    def recording(batch, num_steps):
        before = len(batch.slots)
        make_room(batch, num_steps)
        bursts.append((len(batch.slots), before - len(batch.slots)))

    monkeypatch.setattr(RunningBatch, "make_room", recording)
    return bursts


def test_a_cache_so_small_that_it_evicts_gives_the_same_samples(monkeypatch):
    bursts = record_evictions(monkeypatch)
    policies = [both_paths(family)[1] for family in ("llama", "gemma2")]
    num_evicting = 0
    for seed in range(8):
        if seed == 4:
            monkeypatch.setattr(engine, "CpuCache", PagedCache)  # as on a GPU
        rng = random.Random(seed)
        stems = [[rng.randrange(3, 16) for _ in range(rng.randint(1, 5))] for _ in range(4)]
        prompts = [rng.choice(stems) for _ in range(20)]
        small, large = (sampler_for(policies[seed % 2], 20, 16, eos=(2, 3)) for _ in range(2))
        small.page_size, small.burst = rng.randint(1, 2), rng.choice([1, 3, 5])
        small.cache_tokens = rng.choice([30, 45, 60])
        expected = sample(large, 2.0, prompts)
        assert not any(evicted for _, evicted in bursts)
        assert_same_responses(sample(small, 2.0, prompts), expected)
        num_evicting += any(evicted for _, evicted in bursts)
        bursts.clear()
    assert num_evicting >= 5


def test_turns_are_evicted_too(monkeypatch):
    bursts = record_evictions(monkeypatch)
    small, large = (sampler_for(both_paths("llama")[1], 12, 40, eos=(2, 3, 4)) for _ in range(2))
    small.page_size, small.burst, small.cache_tokens = 1, 3, 0
    assert_same_responses(converse(small, 24, 12), converse(large, 24, 12))
    assert any(evicted for _, evicted in bursts)


@pytest.mark.parametrize("eos", [(), (2, 3, 4, 5)])
def test_more_rows_join_than_fit_at_full_length_but_only_if_they_end_early(monkeypatch, eos):
    bursts = record_evictions(monkeypatch)
    sampler = sampler_for(both_paths("llama")[1], 24, 30, eos)
    sampler.page_size, sampler.cache_rows = 2, 4
    sample(sampler, 2.0, [[1, 6]] * (40 if eos else 10))
    assert max(bursts)[0] > 8 if eos else set(bursts) == {(4, 0), (2, 0)}


def test_the_responses_to_one_prompt_hold_it_once(monkeypatch):
    sizes = []

    def make_cache(like, size):
        sizes.append(size)
        return PagedCache(like, size)

    monkeypatch.setattr(engine, "CpuCache", make_cache)
    sampler = sampler_for(both_paths("llama")[1], max_rows=8, max_new_tokens=4, eos=())
    sampler.page_size = 4
    sample(sampler, prompts=[[7] * 40] * 8)
    assert sizes[0].num_pages == 10 + 8


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize("max_rows", [2, 6])
def test_a_later_turn_is_what_a_fresh_prompt_gives(cache_kind, family, max_rows):
    _, policy = both_paths(family)
    sampler = sampler_for(policy, max_rows, max_new_tokens=16)
    sampler.page_size = 4
    sampler.burst = 3
    turns = converse(sampler)
    fresh = [Response(turn.prompt, turn.seed, turn.limit) for turn in turns]
    sampler_for(policy, 18, max_new_tokens=16).sample(fresh, 1.0, lambda done: True)
    assert len(turns) == 18
    assert_same_responses(turns, fresh)


def test_a_later_turn_computes_only_its_new_tokens():
    sampler = sampler_for(both_paths("llama")[1], 6, max_new_tokens=16, eos=())
    prefills = record_prefills(sampler)
    converse(sampler)
    # The last sampled token and the two of the answer are new.
    assert sum(prefills[1:]) == 12 * 3


def test_the_turn_that_was_kept_longest_gives_up_its_pages_first():
    pool = PagePool(num_pages=2, page_size=4)
    for token in (7, 8):
        pages = []
        pool.grow(pages, 3)
        pool.keep([token] * 3, pages)
    pool.grow([], 4)
    assert pool.find_kept([7] * 5) is None
    assert pool.find_kept([8] * 5).pages == [2]
    assert pool.find_kept([9, 8, 8, 8]) is None


class RecordingGraphs:
    """Calls each function, and notes which graph a GPU would replay."""

    def __init__(self):
        self.keys = set()

    def run(self, key, function, *inputs):
        self.keys.add(key)
        return function(*inputs)

    def clear(self):
        pass


def test_graphs_need_few_shapes_and_their_padding_changes_no_sample(cache_kind):
    _, policy = both_paths("llama")
    prompts = [[1, 6, 7]] * 50
    sampler = sampler_for(policy, 40, max_new_tokens=20)
    graphs = RecordingGraphs()
    sampler.steps = GraphedSteps(graphs)
    sampler.page_size = 4
    sampler.burst = 2
    expected = sample(sampler_for(policy, 50, max_new_tokens=20), 2.0, prompts)
    assert_same_responses(sample(sampler, 2.0, prompts), expected)
    assert {rows for rows, _ in graphs.keys} == {16, 32, 40}
    assert {pages for _, pages in graphs.keys} <= {1, 2, 4, 6}
