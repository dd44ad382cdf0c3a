"""Find the parts of a Hugging Face model, however its family nests them."""

from torch import nn
from transformers import PreTrainedModel

from rlhf.models.multimodal import is_multimodal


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
