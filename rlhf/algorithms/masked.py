"""Statistics over the valid entries of a padded tensor."""

import torch
from torch import Tensor


def select(values: Tensor, mask: Tensor) -> Tensor:
    """`values` in at least float32, zero where `mask` is off. Unlike a product, this drops a NaN and its gradient."""
    return torch.where(
        mask.bool(), values.to(torch.promote_types(values.dtype, torch.float32)), 0.0
    )


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the valid entries; 0 when there are none."""
    return select(values, mask).sum() / mask.sum().clamp(min=1)


def masked_var(values: Tensor, mask: Tensor) -> Tensor:
    """The sample variance of the valid entries; 0 when there are fewer than two."""
    return select(values - masked_mean(values, mask), mask).square().sum() / (mask.sum() - 1).clamp(
        min=1
    )


def whiten(values: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
    """Scale the valid entries to variance 1, and centre them unless `keep_mean`."""
    values = select(values, mask)
    # In float32 the rounding of the mean of equal entries would be scaled up into a signal.
    exact = values.double()
    mean = masked_mean(exact, mask)
    whitened = (exact - mean) * torch.rsqrt(masked_var(exact, mask) + 1e-8)
    return select(whitened + mean if keep_mean else whitened, mask).to(values.dtype)


def explained_variance(predictions: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """1 for perfect predictions, 0 for a constant or when the targets do not vary."""
    variance = masked_var(targets, mask)
    return torch.where(
        variance > 1e-12, 1 - masked_var(targets - predictions, mask) / variance, 0.0
    )


def group_totals(values: Tensor, groups: Tensor) -> Tensor:
    """For each entry of `values` (B,), the sum over all entries with the same id in `groups` (B,)."""
    _, index = groups.unique(return_inverse=True)
    return torch.zeros_like(values).index_add(0, index, values)[index]
