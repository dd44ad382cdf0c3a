"""The search for the largest microbatch, and the option that asks for it."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.config.loader import load_config
from rlhf.core.collators import EpisodeCollator, PaddedCollator
from rlhf.core.microbatches import MicrobatchRunner
from rlhf.core.sizing import MOST_TOKENS, largest_fitting
from rlhf.data.episode import Episode
from rlhf.errors import UserError
from rlhf.models.precision import Precision
from rlhf.utils.progress import Progress
from tests.helpers.models import CPU

# A step's peak is the highest of several moments, each with a fixed part and a part for each token.
MOMENTS = st.lists(st.tuples(st.integers(0, 10**4), st.integers(1, 10)), min_size=1, max_size=3)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(MOMENTS, st.integers(1, 2 * 10**5), st.integers(10, 20000))
def test_the_size_fits_and_no_trial_overshoots_far(moments, room, longest):
    def need(num_tokens):
        return max(fixed + per_token * num_tokens for fixed, per_token in moments)

    trials = []
    size = largest_fitting(lambda n: trials.append(n) or need(n), room, longest, MOST_TOKENS)
    assert need(size) <= room or size == 256
    assert size >= MOST_TOKENS or need(2 * size) > room
    assert all(need(trial) <= 2 * room for trial in trials[1:])
    assert len(trials) <= 8


@pytest.mark.slow
def test_auto_is_the_default_on_a_gpu_and_a_number_stays(monkeypatch):
    def tokens(*overrides):
        return load_config(["+recipe=gsm8k_ppo", *overrides]).update.microbatch_tokens

    monkeypatch.setenv("TOKENS", "300")
    assert tokens("hardware=gpu") == "auto"
    assert tokens("hardware=cpu", "update.microbatch_tokens=auto") == 1024
    assert tokens("hardware=gpu", "update.microbatch_tokens=2048") == 2048
    assert tokens("hardware=gpu", "update.microbatch_tokens=${oc.env:TOKENS}") == 300
    for value in ("most", "0", "1.5"):
        with pytest.raises(UserError, match=r"update\.microbatch_tokens"):
            tokens("hardware=gpu", f"update.microbatch_tokens={value}")


def test_a_model_that_cannot_batch_keeps_one_sequence_a_pass():
    runner = MicrobatchRunner(PaddedCollator(0, CPU), Precision(CPU), None)
    runner.set_token_budget(4096)
    episodes = [Episode([1, 2, 3], [False, True, True], [0.0, 0.0])] * 2
    assert runner.collator.split(episodes, [0, 1]) == [[0], [1]]


@pytest.mark.parametrize("count", [3, 5])
def test_sharded_ranks_cut_their_rows_into_equally_many_microbatches_of_one_size(count):
    rng = random.Random(0)
    lengths = [rng.randrange(20, 60) for _ in range(54)]
    episodes = [Episode([row] * (n + 1), [False] + [True] * n, []) for row, n in enumerate(lengths)]
    world = SimpleNamespace(gather=lambda own: [own, count], progress=Progress())

    def parts(evens_out):
        collator = EpisodeCollator(1000, CPU)
        runner = MicrobatchRunner(collator, Precision(CPU), world, evens_out=evens_out)
        return [each.rows for each in runner.microbatches(episodes, interruptible=False)]

    uneven, even = ([sum(lengths[row] for row in part) for part in parts(each)] for each in (0, 1))
    assert sorted(row for part in parts(True) for row in part) == list(range(54))
    assert len(even) == len(uneven) == count
    assert even == sorted(even, reverse=True)
    assert even[0] < 1.1 * sum(lengths) / count < max(uneven)
