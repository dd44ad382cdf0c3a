"""A ragged batch that is spread over ranks, against the padded batch in one place."""

import random
from dataclasses import dataclass, replace
from unittest.mock import patch

import pytest
import torch

from rlhf.algorithms import Batch
from rlhf.algorithms.advantages import GAE
from rlhf.algorithms.losses import Clip
from rlhf.algorithms.m2po import M2PO
from rlhf.algorithms.masked import select
from rlhf.algorithms.registry import ADVANTAGES, LOSSES
from rlhf.algorithms.regression import REBEL
from rlhf.core.estimation import with_advantages, with_prepared
from rlhf.core.ragged import RaggedBatch, RaggedRows
from rlhf.data.episode import Episode, Score
from tests.helpers.running import experience_from
from tests.helpers.thread_world import on_ranks

PER_TOKEN = ("rewards", "old_values", "old_logprobs", "sampler_logprobs", "advantages")
PER_ROW = ("groups", "scored", "baselines", "term_scores", "term_weights")
BUILT_IN = [advantage() for advantage in ADVANTAGES.values()]
BUILT_IN += [GAE(gamma=0.9, whiten_rewards=True, critic_lam=1.0, length_alpha=0.3)]
PREPARING = [Clip(ratio_cap=1.2), REBEL(eta=0.5), M2PO(), M2PO(tau=0.3), M2PO(tau=1e-9)]


def random_batch(seed):
    """Return a batch with observations, unscored rows and equal tokens, and its rows' widths."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    widths = [rng.choice([1, 2, 3, 9, 40]) for _ in range(rng.randint(2, 14))]
    inside = torch.arange(max(widths)) < torch.tensor(widths)[:, None]
    actions = inside & (torch.rand(inside.shape) < 0.8)
    scored = torch.rand(len(widths)) < 0.85
    fields = {name: select(torch.randint(-4, 5, inside.shape) / 8, actions) for name in PER_TOKEN}
    batch = Batch.of(
        actions & scored[:, None],
        groups=torch.arange(len(widths)) // 3,
        scored=scored,
        baselines=torch.randn(len(widths)),
        term_scores=torch.randn(len(widths), 1, 3),
        term_weights=torch.randint(-1, 3, (len(widths), 1, 3)) / 2,
        **fields,
    )
    return batch, widths


def scatter(batch, widths, world, seed):
    """Return a random share of the rows in a random order. A rank may get none."""
    rng = random.Random(seed)
    order = rng.sample(range(len(widths)), len(widths))
    rows = [row for row in order if rng.randrange(world.size) == world.rank]
    local = RaggedRows(rows, [widths[row] for row in rows], {})
    ragged = RaggedBatch(local, len(widths), max(widths), world)
    per_token = {name: getattr(batch, name) for name in ("mask", *PER_TOKEN)}
    ragged = ragged.with_tokens(**{k: ragged.keep_local_tokens(v) for k, v in per_token.items()})
    return ragged.with_rows(**{name: getattr(batch, name)[rows] for name in PER_ROW})


def on_scattered(seed, work):
    """Return the batch that `work` makes of a random one, gathered, beside that random one."""
    batch, widths = random_batch(seed)
    num_ranks = 1 + seed % 4
    results = on_ranks(num_ranks, lambda w: work(scatter(batch, widths, w, seed)).gather_padded())
    return results[-1], batch


@pytest.mark.parametrize("advantage", BUILT_IN, ids=repr)
def test_a_built_in_advantage_gives_its_padded_result_without_the_whole_batch(advantage):
    def estimate(ragged):
        # Without a way to exchange records, the rows cannot be gathered.
        with patch.object(ragged.world, "exchange", None):
            return with_advantages(advantage, ragged)

    for seed in range(8):
        found, batch = on_scattered(seed, estimate)
        torch.testing.assert_close(found.advantages, advantage(batch), rtol=1e-5, atol=1e-6)
        if advantage.needs_critic:
            torch.testing.assert_close(found.returns, advantage.returns(batch))


@pytest.mark.parametrize("loss", PREPARING, ids=repr)
def test_a_built_in_loss_prepares_its_padded_result_without_the_whole_batch(loss):
    def prepare(ragged):
        # Only a loss that reads single tokens is sent any, and those are not padded.
        exchange = ragged.world.exchange if loss.reads == "tokens" else None
        with patch.object(ragged.world, "exchange", exchange):
            return with_prepared(loss, ragged["old_values"], ragged, ragged["old_logprobs"])

    assert loss.reads != "everything"

    for seed in range(8):
        found, batch = on_scattered(seed, prepare)
        torch.testing.assert_close(found.prepared, loss.prepare(batch.old_values, batch))


def test_every_built_in_loss_that_prepares_is_tested():
    preparing = {loss for loss in LOSSES.values() if "prepare" in vars(loss)}
    assert preparing == {type(loss) for loss in PREPARING}


def assert_same_batch(found, expected):
    torch.testing.assert_close(vars(found), vars(expected), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(4))
def test_a_subclass_of_a_built_in_advantage_sees_the_whole_rollout_and_may_change_it(seed):
    seen = []

    @dataclass
    class Ranked(GAE):
        def __call__(self, batch):
            seen.append(replace(batch, mask=batch.mask.clone()))
            batch.mask[0] = False
            return batch.rewards.sum(-1).argsort(stable=True)[:, None].float()

    found, batch = on_scattered(seed, lambda ragged: with_advantages(Ranked(), ragged))
    assert len(seen) == 1 + seed
    assert_same_batch(seen[0], batch)
    torch.testing.assert_close(found.advantages, select(Ranked()(batch), batch.mask))
    assert not found.mask[0].any()


@pytest.mark.parametrize("shape", [(), (1,), (-1,), (1, 3)])
def test_a_users_prepare_sees_the_whole_minibatch_and_its_result_keeps_its_shape(shape):
    seen = []

    @dataclass
    class Counting(Clip):
        def prepare(self, logprobs, batch):
            seen.append((logprobs, batch))
            sizes = [len(logprobs), *(logprobs.shape[1] if n == -1 else n for n in shape)]
            return torch.arange(torch.Size(sizes).numel()).view(sizes)

    loss = Counting()
    found, batch = on_scattered(
        2, lambda ragged: with_prepared(loss, ragged["rewards"], ragged, ragged["old_logprobs"])
    )
    torch.testing.assert_close(seen[0][0], batch.rewards)
    assert_same_batch(seen[0][1], batch)
    torch.testing.assert_close(found.prepared, loss.prepare(batch.rewards, batch))


@pytest.mark.parametrize("seed", range(8))
def test_rows_keep_their_samples_and_places_when_they_are_taken_and_moved(seed):
    batch, widths = random_batch(seed)
    indices = random.Random(seed).sample(range(len(widths)), len(widths) // 2)

    def take_and_move(world):
        ragged = scatter(batch, widths, world, seed)
        samples = [ragged.local.indices[row] for row in ragged.rows_among(indices)]
        destinations = {row: sample % world.size for row, sample in enumerate(samples)}
        samples, moved = ragged.take(indices).move(samples, destinations)
        assert samples == [indices[place] for place in moved.local.indices]
        assert all(sample % world.size == world.rank for sample in samples)
        return moved.gather_padded()

    assert_same_batch(on_ranks(3, take_and_move)[0], batch.take(indices))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "m2po"])
def test_a_long_episode_pads_no_short_one_in_the_experience_or_the_update(runs, algorithm):
    def episode(group, length):
        tokens = [1, 6 + group % 10, *[7] * length]
        actions = [False, False, *[True] * length]
        return Episode(
            tokens, actions, [-2.0] * length, group=group, score=Score(float(length % 3))
        )

    episodes = [episode(0, 4000), *(episode(row // 2, 1 + row % 2) for row in range(1, 600))]
    options = [f"algorithm={algorithm}", "rollout.samples=2", "update.microbatch_tokens=8192"]
    options.append("kl.coef=0.1")
    with runs.trainer(*options) as trainer, patch.object(Batch, "of", wraps=Batch.of) as make_batch:
        experience = experience_from(trainer, episodes, 0.1)
        assert trainer.updater.update(experience)["update/steps"] > 0
    assert {len(values) for values in experience.batch.local.per_token.values()} == {4000 + 899}
    masks = [call.kwargs.get("mask", *call.args) for call in make_batch.call_args_list]
    assert max(mask.numel() for mask in masks) <= 16 * 8192 < 600 * 4000
