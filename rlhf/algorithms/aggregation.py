"""How the losses of tokens become one number."""

import torch
from torch import Tensor

from rlhf.algorithms.masked import select


def aggregation_weights(
    mask: Tensor, mode: str, max_length: int | None = None, episode_shares: Tensor | None = None
) -> Tensor:
    """Compute each token's weight in the loss of one optimiser step.

    The weights are made for the whole step, so any split of its rows into microbatches gives parts
    that add up to the same loss.

    Args:
        mask: True at the tokens to train on, (B, T).
        mode: One of `token_mean`, `seq_mean_token_mean`, `seq_mean_token_sum`,
            `seq_mean_token_sum_norm` and `masked_mean_ratio`.
        max_length: The configured limit on a response's length, which is not the padded width.
            The last two modes need it.
        episode_shares: For `masked_mean_ratio`, (B,). If a row is one step of an episode, this is
            the episode's length divided by its limit. Otherwise it is 0.

    Returns:
        The weights in float64, (B, T).

    Examples:
        >>> aggregation_weights(torch.tensor([[1, 1], [1, 0]]), "seq_mean_token_mean").tolist()
        [[0.25, 0.25], [0.5, 0.0]]
    """
    weights = response_weights(mask.sum(-1), mode, max_length, episode_shares)
    return select(weights[:, None], mask)


def response_weights(
    lengths: Tensor, mode: str, max_length: int | None = None, episode_shares: Tensor | None = None
) -> Tensor:
    """Compute the weight that `aggregation_weights` gives to each of a response's tokens.

    Args:
        lengths: The number of tokens to train on in each response, (B,).
        mode: As in `aggregation_weights`.
        max_length: As in `aggregation_weights`.
        episode_shares: As in `aggregation_weights`.

    Returns:
        The weights in float64, (B,).

    Examples:
        >>> response_weights(torch.tensor([2, 1]), "seq_mean_token_mean").tolist()
        [0.25, 0.5]
    """
    lengths = lengths.double()
    is_trained = (lengths > 0).double()
    responses = is_trained.sum().clamp(min=1)
    if mode == "token_mean":
        return is_trained / lengths.sum().clamp(min=1)
    if mode == "seq_mean_token_mean":
        return is_trained / lengths.clamp(min=1) / responses
    if mode == "seq_mean_token_sum":
        return is_trained / responses
    if mode == "seq_mean_token_sum_norm" and max_length is not None:
        return is_trained / (responses * max_length)
    if mode == "masked_mean_ratio" and max_length is not None:
        # This mode weights a token by max_length / length, and averages over max_length slots in
        # each row, so max_length cancels.
        divisors = lengths
        if episode_shares is not None:
            divisors = torch.where(episode_shares > 0, episode_shares, lengths)
        return select(1 / divisors, is_trained) / len(lengths)
    raise ValueError(f"Unknown aggregation {mode!r}, or it needs max_length.")


def weighted_sum(losses: Tensor, weights: Tensor) -> Tensor:
    """Add up the losses by their weights. A loss of weight 0 is dropped, even if it is NaN.

    Args:
        losses: The loss of each token, (B, T).
        weights: These rows of what `aggregation_weights` returned, (B, T).

    Returns:
        A scalar. If no token has a weight, it is 0 and still has a gradient.

    Examples:
        >>> weighted_sum(torch.tensor([[4.0, torch.nan]]), torch.tensor([[0.5, 0.0]]))
        tensor(2.)
    """
    losses = select(losses, weights != 0)
    return torch.sum(losses * weights.to(losses.dtype))


def aggregate(
    losses: Tensor, mask: Tensor, mode: str = "token_mean", max_length: int | None = None
) -> Tensor:
    """Compute the loss of one whole optimiser step.

    Args:
        losses: The loss of each token, (B, T).
        mask: True at the tokens to train on, (B, T).
        mode: One of the modes of `aggregation_weights`.
        max_length: The configured limit on a response's length, if the mode needs it.

    Returns:
        A scalar.

    Examples:
        >>> aggregate(torch.tensor([[1.0, 1.0], [4.0, 0.0]]), torch.tensor([[1, 1], [1, 0]]))
        tensor(2.)
    """
    return weighted_sum(losses, aggregation_weights(mask, mode, max_length))
