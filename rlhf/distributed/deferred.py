"""Parameters that wait on the meta device until it is known which rows of them a rank keeps."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rlhf.distributed.tensors import local_rows, sharded_like

# Returns a range of a parameter's rows, on the host and in any floating-point dtype.
RowReader = Callable[[slice], Tensor]

# The readers belong to the parameter's module, so they follow it into a copy or a LoRA layer.
_READERS = "_deferred_readers"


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
