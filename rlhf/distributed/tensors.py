"""Tensors that are sharded over the ranks, or whose reading waits until they are."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

# Returns a range of a parameter's rows, on the host and in any floating-point dtype.
RowReader = Callable[[slice], Tensor]

# The readers belong to the parameter's module, so they follow it into a copy or a LoRA layer.
_READERS = "_deferred_readers"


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


def defer(module: nn.Module, name: str, read: RowReader) -> None:
    """Say where one of a module's own parameters, which is on the meta device, comes from."""
    vars(module).setdefault(_READERS, {})[name] = read


@torch.no_grad()
def read_deferred(model: nn.Module, device: torch.device) -> None:
    """Put this rank's part of every deferred parameter on the device, in the parameter's dtype."""
    loaded: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, read in vars(module).pop(_READERS, {}).items():
            parameter = getattr(module, name)
            if parameter in loaded:  # it is tied to an earlier one
                continue
            # The copy lets go of the mapped file, or of the whole tensor that the rows came from.
            rows = read(local_rows(parameter)).to(
                device, parameter.dtype, copy=True, memory_format=torch.contiguous_format
            )
            if isinstance(parameter, DTensor):
                rows = sharded_like(rows, parameter)
            loaded[parameter] = nn.Parameter(rows, parameter.requires_grad)
    if not loaded:
        return
    state = {
        name: loaded[parameter]
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter in loaded
    }
    model.load_state_dict(state, strict=False, assign=True)
