"""The order in which training meets the rows."""

from types import SimpleNamespace

import pytest
import torch

from rlhf.config.schema import DataConfig
from rlhf.data.sets import EncodedSet
from rlhf.data.splits import Source
from rlhf.data.tables import Row
from rlhf.utils.seeding import derive_seed


def mixture_of(sizes):
    def encode(rows, data):
        return [SimpleNamespace(size=1, columns={}, identity=[[0]]) for _ in rows]

    sources = [Source([Row({}, "a row")] * size, DataConfig()) for size in sizes]
    return EncodedSet(sources, encode, "prompts", None, "")


def test_each_epoch_is_the_permutation_that_stored_runs_were_trained_in():
    rows = mixture_of([7])
    for epoch in (2, 0, 1):
        generator = torch.Generator().manual_seed(derive_seed(5, "prompts", epoch))
        expected = torch.randperm(7, generator=generator).tolist()
        assert [rows.index_at(7 * epoch + offset, 5) for offset in range(7)] == expected


@pytest.mark.parametrize("num_sources", [2, 9, 50])
def test_a_source_is_shuffled_once_an_epoch_however_many_there_are(monkeypatch, num_sources):
    sizes = [20 + source for source in range(num_sources)]
    rows = mixture_of(sizes)
    shuffled_sizes = []
    randperm = torch.randperm

    def counting_randperm(size, generator):
        shuffled_sizes.append(size)
        return randperm(size, generator=generator)

    monkeypatch.setattr(torch, "randperm", counting_randperm)
    indices = [rows.index_at(position, 0) for position in range(20 * num_sources)]
    assert len(set(indices)) == len(indices)
    assert sorted(shuffled_sizes) == sizes
