"""A pack holds every sequence, and what they share only once."""

import random

import pytest

from rlhf.models.layouts.packing import Pack, split_by_tokens
from tests.helpers.models import CPU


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
