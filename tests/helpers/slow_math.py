"""Every formula again, on one unpadded response at a time, in Python floats.

This imports nothing of the package.

A loss takes 0-dimensional float64 tensors, so that autograd gives its gradient too.
"""

import itertools
import math
from statistics import fmean, stdev, variance


def whiten(rows):
    flat = [x for row in rows for x in row]
    return [[(x - fmean(flat)) / math.sqrt(variance(flat) + 1e-8) for x in row] for row in rows]


def gae(rewards, values, gamma, lam):
    """As the sum of discounted TD errors, not as a recursion."""
    errors = [
        r + gamma * after - before
        for r, before, after in zip(rewards, values, [*values[1:], 0], strict=True)
    ]
    return [
        sum((gamma * lam) ** k * e for k, e in enumerate(errors[t:])) for t in range(len(errors))
    ]


def advantages(name, rewards, values, groups, baselines):
    """With each estimator's default options, but for GAE's lambda."""
    totals = [sum(row) for row in rewards]
    peers = [
        [total for total, other in zip(totals, groups, strict=True) if other == group]
        for group in groups
    ]
    to_go = [[sum(row[t:]) for t in range(len(row))] for row in rewards]

    def on_tokens(of_response):
        return [[of_response(i)] * len(row) for i, row in enumerate(rewards)]

    return {
        "gae": lambda: whiten([gae(r, v, 1.0, 0.95) for r, v in zip(rewards, values, strict=True)]),
        "group": lambda: on_tokens(
            lambda i: (totals[i] - fmean(peers[i])) / (stdev(peers[i]) + 1e-6)
        ),
        "gdpo": lambda: on_tokens(gdpo([], [], totals, groups).__getitem__),
        "leave_one_out": lambda: on_tokens(
            lambda i: totals[i] - (sum(peers[i]) - totals[i]) / (len(peers[i]) - 1)
        ),
        "whitened_return": lambda: whiten(to_go),
        "whitened_group": lambda: whiten(on_tokens(lambda i: totals[i] - fmean(peers[i]))),
        "zero": lambda: on_tokens(lambda i: 0.0),
        "greedy_baseline": lambda: [
            [x - b for x in row] for row, b in zip(to_go, baselines, strict=True)
        ],
        "optimal": lambda: on_tokens(lambda i: totals[i] - baselines[i]),
    }[name]()


def gdpo(terms, weights, shaping, groups):
    """`terms[k][i]` is the score that term k gave response i, or None."""

    def in_group(values, i):
        pairs = zip(values, groups, strict=True)
        return [value for value, group in pairs if group == groups[i] and value is not None]

    def standardized(value, peers):
        if value is None or len(peers) < 2:
            return 0
        return (value - fmean(peers)) / (stdev(peers) + 1e-4)

    sums = []
    for i in range(len(groups)):
        total = shaping[i] - fmean(in_group(shaping, i))
        for term, weight in zip(terms, weights, strict=True):
            total += weight * standardized(term[i], in_group(term, i))
        sums.append(total)
    return [standardized(total, sums) for total in sums]


def masked_weights(row, level, floor, cap):
    ratios = [math.exp(t.old) / math.exp(t.sampler) for t in row]
    weights = {
        "token": ratios,
        "product": [math.prod(ratios)] * len(row),
        "geometric": [math.prod(ratios) ** (1 / len(row))] * len(row),
    }[level]
    return [weight if floor <= weight <= cap else 0 for weight in weights]


def aggregate(losses, mode, max_length):
    sums = [sum(row) for row in losses]
    means = [sum(row) / len(row) for row in losses]
    return {
        "token_mean": sum(sums) / sum(map(len, losses)),
        "seq_mean_token_mean": sum(means) / len(losses),
        "seq_mean_token_sum": sum(sums) / len(losses),
        "seq_mean_token_sum_norm": sum(sums) / (len(losses) * max_length),
        "masked_mean_ratio": sum(mean * max_length for mean in means) / (len(losses) * max_length),
    }[mode]


def clipped(ratio, advantage, low, high, dual=None):
    loss = max(-advantage * ratio, -advantage * ratio.clamp(1 - low, 1 + high))
    return min(loss, -dual * advantage + 0 * ratio) if dual and advantage < 0 else loss


def value_loss(value, old, target, clip, delta=None):
    def cost(error):
        return (
            error**2 / 2
            if delta is None or abs(error) < delta
            else delta * (abs(error) - delta / 2)
        )

    return max(cost(value - target), cost(old + (value - old).clamp(-clip, clip) - target))


def kl(name, gap):
    return {"k1": gap, "k2": gap**2 / 2, "k3": math.e**-gap - 1 + gap}[name]


def clip_loss(rows, clip_low, clip_high, dual_clip, ratio_cap=None):
    """Here and below, `rows` holds each response's tokens, as records of their numbers."""
    kept = [t for row in rows for t in row if ratio_cap is None or (t.lp - t.old).exp() < ratio_cap]
    return sum(
        clipped((t.lp - t.old).exp(), t.advantage, clip_low, clip_high, dual_clip) for t in kept
    ) / len(kept)


def gspo_loss(rows, clip_low, clip_high):
    """In the paper's sequence form, with the gradient through the geometric mean itself."""
    ratios = [(sum(t.lp - t.old for t in row) / len(row)).exp() for row in rows]
    return sum(
        clipped(r, row[0].advantage, clip_low, clip_high)
        for r, row in zip(ratios, rows, strict=True)
    ) / len(rows)


def cispo_loss(rows, clip_high):
    tokens = [t for row in rows for t in row]
    return sum(
        -min(math.exp(t.lp.item() - t.old), 1 + clip_high) * t.advantage * t.lp for t in tokens
    ) / len(tokens)


def sapo_loss(rows, tau_positive, tau_negative):
    def token_loss(t):
        tau = tau_positive if t.advantage > 0 else tau_negative
        ratio = (t.lp - t.old).exp()
        return -t.advantage * 4 / tau / (1 + (tau * (1 - ratio)).exp())

    return sum(sum(map(token_loss, row)) / len(row) for row in rows) / len(rows)


def dppo_loss(rows, delta, max_ratio):
    tokens = [t for row in rows for t in row]
    total = 0
    for t in tokens:
        probability = math.exp(t.lp.item())
        old_probability = math.exp(t.old)
        if t.advantage > 0 and probability > old_probability + delta:
            continue
        if t.advantage <= 0 and probability < old_probability - delta:
            continue
        total -= min(probability / old_probability, max_ratio) * t.advantage * t.lp
    return total / len(tokens)


def m2po_loss(rows, tau):
    tokens = [t for row in rows for t in row]
    gaps = [t.lp.item() - t.sampler for t in tokens]
    constrained = {i for i, t in enumerate(tokens) if t.advantage * gaps[i] > 0}
    kept = set(range(len(tokens)))
    while constrained and fmean(gaps[i] ** 2 for i in constrained) > tau:
        worst = max(constrained, key=lambda i: gaps[i] ** 2)
        constrained.remove(worst)
        kept.remove(worst)
    return sum(-(tokens[i].lp - tokens[i].sampler).exp() * tokens[i].advantage for i in kept) / len(
        tokens
    )


def apo_loss(rows, beta):
    return sum(
        (beta * sum(t.lp - t.ref for t in row) - row[0].advantage) ** 2 for row in rows
    ) / len(rows)


def rebel_loss(rows, eta):
    """Over every pair, one by one."""
    pairs = [(a, b) for a, b in itertools.combinations(rows, 2) if a[0].group == b[0].group]

    def moved(row):
        return sum(t.lp - t.old for t in row)

    return sum(
        (moved(a) - moved(b) - eta * (a[0].advantage - b[0].advantage)) ** 2 for a, b in pairs
    ) / len(pairs)
