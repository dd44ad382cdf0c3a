"""Find the parts of a transformers model: its trunk, its layers, and any vision tower."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PretrainedConfig,
    PreTrainedModel,
)

from rlhf.errors import UserError


def is_multimodal(config: PretrainedConfig) -> bool:
    """Whether a config is that of a language model which can also be shown images."""
    has_text_config = config.get_text_config() is not config
    return has_text_config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def freeze_encoders(model: PreTrainedModel) -> None:
    """Freeze all of a multimodal model but its language model and its head.

    Text sends no gradient to a vision tower, and an image's features are computed only once.
    """
    if not is_multimodal(model.config):
        return
    language = set(model.get_decoder().parameters())
    if (head := model.get_output_embeddings()) is not None:
        language.update(head.parameters())
    for weight in model.parameters():
        if weight not in language:
            weight.requires_grad_(False)


def set_text_attention(model: PreTrainedModel, implementation: str) -> None:
    """Choose the attention of the language model. A vision tower keeps its own."""
    if "text_config" in model.config.sub_configs:
        model.set_attn_implementation({"text_config": implementation})
    else:
        model.set_attn_implementation(implementation)


def headless(model: PreTrainedModel) -> PreTrainedModel:
    """Return the part that turns inputs into the last hidden states."""
    model = model.base_model
    if type(model).__name__.endswith("DecoderWrapper"):  # the decoder of a model such as BART
        return model.decoder
    if model.get_output_embeddings() is None:
        return model
    return trunk_beside_head(model)  # Llama 4 calls the whole model its base


def trunk_beside_head(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model that has the same parent as the output head."""
    head_path = path_of(model, model.get_output_embeddings())
    parent = model.get_submodule(head_path.rpartition(".")[0])
    return next(child for child in parent.children() if isinstance(child, PreTrainedModel))


def language_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return the trunk without the encoders of images or sound that a multimodal model has."""
    if is_multimodal(model.config):
        model = model.get_decoder()
    return headless(model)


def language_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return every module by its full path, except those of a multimodal model's encoders."""
    if not is_multimodal(model.config):
        return dict(model.named_modules())
    members = {*language_model(model).modules(), model.get_output_embeddings()}
    return {path: module for path, module in model.named_modules() if module in members}


def path_of(model: nn.Module, part: nn.Module) -> str:
    """Return the dotted path of one of the model's modules."""
    return next(path for path, module in model.named_modules() if module is part)


def has_tied_head(model: PreTrainedModel) -> bool:
    """Whether the output head and the embedding are one matrix."""
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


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
