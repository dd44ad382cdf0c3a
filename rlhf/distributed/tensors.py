"""Functions that treat a sharded tensor and a plain one alike."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


@torch.no_grad()
def full_tensor(tensor: Tensor) -> Tensor:
    """Return all of a tensor, detached. If it is sharded, every rank must call this."""
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    return tensor.detach()


def local_shard(tensor: Tensor) -> Tensor:
    """Return the part of a tensor that this rank holds."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_rows(tensor: Tensor) -> slice:
    """Return the rows of a tensor that this rank holds. FSDP2 cuts only the first dimension."""
    if not isinstance(tensor, DTensor):
        return slice(None)
    # The last dimension of a mesh is the one that shards. The last ranks may get fewer rows.
    mesh = tensor.device_mesh
    rows_per_rank = math.ceil(tensor.shape[0] / mesh.size(mesh.ndim - 1))
    start = min(mesh.get_local_rank(mesh.ndim - 1) * rows_per_rank, tensor.shape[0])
    return slice(start, min(start + rows_per_rank, tensor.shape[0]))


def sharded_like(rows: Tensor, like: DTensor) -> Tensor:
    """Return the tensor of which this rank holds `rows`, which stay on their device."""
    sharded = DTensor.from_local(
        rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    return sharded.to(rows.device)


def placed_like(full: Tensor, like: Tensor) -> Tensor:
    """Put `full`, which every rank has, on the device of `like`, and shard it in the same way."""
    if isinstance(like, DTensor):
        return distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None)
    return full.to(like.device)


def total_norm(gradients: Iterable[Tensor]) -> Tensor:
    """Return the norm of all the gradients together. If sharded, every rank must call this."""
    return full_tensor(torch.nn.utils.get_total_norm(gradients))
