"""How per-token losses become one number."""

import torch
from torch import Tensor

from rlhf.algorithms.masked import select


def aggregation_weights(
    mask: Tensor, mode: str, max_length: int | None = None, episode_shares: Tensor | None = None
) -> Tensor:
    """Float64 weights (B, T) whose product with the per-token losses sums to the loss.

    `mask` covers a whole optimiser step, so any split of the rows gives parts that add up to the same loss.
    `max_length` is the configured longest response, never the padded width; the last two modes need it.
    Where rows are single steps, `episode_shares` (B,) are their episodes' lengths over the limit, and otherwise 0.
    """
    valid = mask.double()
    lengths = valid.sum(-1, keepdim=True)
    responses = (lengths > 0).sum().clamp(min=1)
    match mode, max_length:
        case "token_mean", _:
            return valid / lengths.sum().clamp(min=1)
        case "seq_mean_token_mean", _:
            return valid / lengths.clamp(min=1) / responses
        case "seq_mean_token_sum", _:
            return valid / responses
        case "seq_mean_token_sum_norm", int(limit):
            return valid / (responses * limit)
        case "masked_mean_ratio", int():
            # Each row has as many slots as the limit, so limit / length over all slots is 1 / length over all rows.
            shares = (
                lengths
                if episode_shares is None
                else torch.where(episode_shares > 0, episode_shares, lengths.T).T
            )
            return select(valid / shares, mask) / len(mask)
    raise ValueError(f"Unknown aggregation {mode!r}, or it needs max_length.")


def weighted_sum(losses: Tensor, weights: Tensor) -> Tensor:
    """Zero, and still attached to the graph, when no token has a weight."""
    losses = select(losses, weights != 0)
    return torch.sum(losses * weights.to(losses.dtype))


def aggregate(
    losses: Tensor, mask: Tensor, mode: str = "token_mean", max_length: int | None = None
) -> Tensor:
    """The loss of one whole optimiser step from its per-token losses (B, T)."""
    return weighted_sum(losses, aggregation_weights(mask, mode, max_length))
