"""A model's repeated blocks, which are the units of sharding and of activation checkpointing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlhf.errors import UserError


def transformer_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the blocks, or an empty list if the model has no list as long as its depth."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return list(module)
    return []


def checkpoint_activations(model: PreTrainedModel, role: str, offload: bool = False) -> None:
    """Have each block compute its activations again in the backward pass, and not keep them.

    Only a block's input is then kept, and with `offload` it is kept on the host.
    """
    layers = transformer_layers(model)
    if not layers:
        key = "parallel.offload_activations" if offload else "model.activation_checkpointing"
        raise UserError(f"Cannot find the {role}'s layers. Set {key}=false.")
    # The switch of transformers works only in training mode, which would turn dropout on.
    for layer in layers:
        layer.forward = partial(
            checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
        )
        if offload:
            layer.forward = partial(_saving_on_host, layer.forward)


def is_checkpointed(model: PreTrainedModel) -> bool:
    """Whether `checkpoint_activations` has been applied to the model."""
    wrappers = (checkpoint, _saving_on_host)
    layers = transformer_layers(model)
    return any(getattr(layer.forward, "func", None) in wrappers for layer in layers)


def _saving_on_host(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Both copies are queued on the device's stream, through pinned memory, so the host never waits.
    def to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
        return tensor.detach().to("cpu", non_blocking=tensor.is_cuda), tensor.device

    def to_device(saved: tuple[Tensor, torch.device]) -> Tensor:
        tensor, device = saved
        return tensor.to(device, non_blocking=True)

    with saved_tensors_hooks(to_host, to_device):
        return forward(*args, **kwargs)
