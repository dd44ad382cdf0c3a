"""Which rank does which rows. Every rank works this out alike, from the rows' costs."""


def even_share(count: int, rank: int, num_ranks: int) -> slice:
    """Return a rank's consecutive part of `count` items. The parts differ by at most one item."""
    # Rounding up gives the odd items to the first ranks.
    start = -(-count * rank // num_ranks)
    end = -(-count * (rank + 1) // num_ranks)
    return slice(start, end)


def deal_to_ranks(costs: dict[int, int], num_ranks: int) -> list[list[int]]:
    """Give each rank consecutive rows of about the same total cost, if all ranks hold all rows."""
    # Lay the rows end to end, cut them into equal parts, and give each row to the part that holds
    # its midpoint.
    total = sum(costs.values())
    shares: list[list[int]] = [[] for _ in range(num_ranks)]
    start = 0
    for row, cost in costs.items():
        midpoint = start + cost / 2
        rank = min(int(midpoint * num_ranks / total), num_ranks - 1)
        shares[rank].append(row)
        start += cost
    return shares


def rebalance(costs_by_rank: list[list[int]]) -> list[list[int]]:
    """Return the rank that is to run each row, given the costs of the rows that each rank holds.

    A row stays where it is unless its rank has more than the mean, and moving it evens that out.
    """
    loads = [sum(costs) for costs in costs_by_rank]
    mean = sum(loads) / len(loads)
    destinations = [[rank] * len(costs) for rank, costs in enumerate(costs_by_rank)]
    givers = [rank for rank, load in enumerate(loads) if load > mean]
    for giver in sorted(givers, key=loads.__getitem__, reverse=True):
        taker = giver
        for index, cost in enumerate(costs_by_rank[giver]):
            if loads[giver] - cost / 2 < mean:
                continue
            # Neighbouring rows share a prompt, so they go to the same rank until that is full.
            if taker == giver or loads[taker] + cost / 2 > mean:
                taker = loads.index(min(loads))
            if loads[taker] + cost < loads[giver]:
                destinations[giver][index] = taker
                loads[giver] -= cost
                loads[taker] += cost
    return destinations
