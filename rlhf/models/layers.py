"""A model's repeated blocks, which are the units of sharding and of activation checkpointing."""

from functools import partial

from torch import nn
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


def checkpoint_activations(model: PreTrainedModel, role: str) -> None:
    """Have each block compute its activations again in the backward pass, and not keep them."""
    layers = transformer_layers(model)
    if not layers:
        raise UserError(
            f"Cannot find the {role}'s layers. Set model.activation_checkpointing=false."
        )
    # The switch of transformers works only in training mode, which would turn dropout on.
    for layer in layers:
        layer.forward = partial(
            checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
        )
