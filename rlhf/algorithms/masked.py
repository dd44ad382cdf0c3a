"""Statistics over the valid entries of a padded tensor."""

import torch
from torch import Tensor


def select(values: Tensor, mask: Tensor) -> Tensor:
    """Set the masked entries to zero. Unlike a product, this also drops a NaN and its gradient.

    Args:
        values: A tensor of any shape that broadcasts with `mask`.
        mask: True or 1 at the entries to keep.

    Returns:
        A tensor of the broadcast shape, in at least float32.

    Examples:
        >>> select(torch.tensor([2.0, torch.nan]), torch.tensor([True, False]))
        tensor([2., 0.])
    """
    dtype = torch.promote_types(values.dtype, torch.float32)
    return torch.where(mask.bool(), values.to(dtype), 0.0)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Compute the mean of the valid entries.

    Args:
        values: A tensor of any shape.
        mask: True at the valid entries, with the shape of `values`.

    Returns:
        A scalar, which is 0 if no entry is valid.

    Examples:
        >>> masked_mean(torch.tensor([1.0, 3.0, 99.0]), torch.tensor([True, True, False]))
        tensor(2.)
    """
    return select(values, mask).sum() / mask.sum().clamp(min=1)


def masked_var(values: Tensor, mask: Tensor) -> Tensor:
    """Compute the sample variance of the valid entries.

    Args:
        values: A tensor of any shape.
        mask: True at the valid entries, with the shape of `values`.

    Returns:
        A scalar, which is 0 if fewer than two entries are valid.

    Examples:
        >>> masked_var(torch.tensor([1.0, 3.0, 99.0]), torch.tensor([True, True, False]))
        tensor(2.)
    """
    deviations = select(values - masked_mean(values, mask), mask)
    degrees_of_freedom = (mask.sum() - 1).clamp(min=1)
    return deviations.square().sum() / degrees_of_freedom


def whiten(values: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
    """Shift the valid entries to a mean of 0, and scale them to a variance of 1.

    Args:
        values: A tensor of any shape.
        mask: True at the valid entries, with the shape of `values`.
        keep_mean: If true, the entries are scaled about their mean, which stays.

    Returns:
        A tensor with the shape of `values`, which is 0 at the masked entries.

    Examples:
        >>> whiten(torch.tensor([2.0, 4.0, 6.0]), torch.ones(3))
        tensor([-1.,  0.,  1.])
    """
    values = select(values, mask)
    # In float32, the rounding of the mean of equal entries would be scaled up into a signal.
    exact = values.double()
    mean = masked_mean(exact, mask)
    whitened = (exact - mean) * torch.rsqrt(masked_var(exact, mask) + 1e-8)
    if keep_mean:
        whitened = whitened + mean
    return select(whitened, mask).to(values.dtype)


def explained_variance(predictions: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """Compute the share of the targets' variance that the predictions explain.

    Args:
        predictions: A tensor of any shape, such as a critic's values.
        targets: The true values, with the same shape.
        mask: True at the valid entries, with the same shape.

    Returns:
        A scalar. It is 1 for perfect predictions, and 0 for constant ones or constant targets.

    Examples:
        >>> explained_variance(torch.tensor([0.0, 1.0]), torch.tensor([0.0, 2.0]), torch.ones(2))
        tensor(0.7500)
    """
    variance = masked_var(targets, mask)
    unexplained = masked_var(targets - predictions, mask)
    return torch.where(variance > 1e-12, 1 - unexplained / variance, 0.0)


def group_totals(values: Tensor, groups: Tensor) -> Tensor:
    """Replace each entry by the sum over its group.

    Args:
        values: One number for each response, (B,).
        groups: The id of each response's group, (B,). The ids may be in any order.

    Returns:
        The sums, (B,).

    Examples:
        >>> group_totals(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([7, 3, 7]))
        tensor([5., 2., 5.])
    """
    _, group_index = groups.unique(return_inverse=True)
    sums = torch.zeros_like(values).index_add(0, group_index, values)
    return sums[group_index]
