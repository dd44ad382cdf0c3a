"""Which rank gets which rows."""

import random

import pytest

from rlhf.core.collators import fill_packs
from rlhf.distributed.sharing import deal_to_ranks, even_share, rebalance


def loads_after(costs_by_rank):
    loads = [0] * len(costs_by_rank)
    for costs, destinations in zip(costs_by_rank, rebalance(costs_by_rank), strict=True):
        for cost, rank in zip(costs, destinations, strict=True):
            loads[rank] += cost
    return loads


def random_costs(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(0, 30) for _ in range(rng.randint(1, 9))]
    return [[rng.randint(1, 100) for _ in range(size)] for size in sizes]


@pytest.mark.parametrize(("count", "ranks"), [(0, 3), (1, 4), (10, 3), (64, 8)])
def test_even_shares_hold_every_item_once_and_in_order(count, ranks):
    shares = [list(range(count)[even_share(count, rank, ranks)]) for rank in range(ranks)]
    assert [item for share in shares for item in share] == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_ranks_get_about_equal_tokens_however_the_lengths_fall():
    lengths = [400, 390, *[20] * 40]
    shares = deal_to_ranks(dict(enumerate(lengths)), 2)
    first, second = (sum(lengths[row] for row in share) for share in shares)
    assert abs(first - second) <= 20
    assert shares[0] + shares[1] == list(range(len(lengths)))


def test_rebalancing_leaves_no_rank_more_than_a_row_above_the_mean():
    for seed in range(200):
        costs_by_rank = random_costs(seed)
        loads = loads_after(costs_by_rank)
        assert max(loads) <= sum(loads) / len(loads) + 100
        assert max(loads) <= max(map(sum, costs_by_rank))


def test_rows_stay_where_they_are_unless_moving_them_helps():
    assert rebalance([[50, 52], [101], [30, 30, 39]]) == [[0, 0], [1], [2, 2, 2]]
    assert rebalance([[16_000], [20, 20]]) == [[0], [1, 1]]
    assert rebalance([[20, 16_000, 20], [20]]) == [[1, 0, 1], [1]]


def test_packs_take_each_part_once_and_pass_their_budget_only_for_a_single_part():
    for seed in range(50):
        sizes = random_costs(seed)
        packs = fill_packs(sizes, budget=90)
        for member, parts in enumerate(sizes):
            assert [pack[member] for pack in packs if member in pack] == list(range(len(parts)))
        for pack in packs:
            used = sum(sizes[member][part] for member, part in pack.items())
            assert used <= 90 or len(pack) == 1
