"""Operations on many tensors in one launch."""

import torch
from torch import Tensor


def scale_all(tensors: list[Tensor], factor: float) -> None:
    """Multiply each tensor by `factor`, in place."""
    torch._foreach_mul_(tensors, factor)
