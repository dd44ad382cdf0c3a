"""The parts of a checkpoint that has a vision tower beside its language model."""

from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PretrainedConfig,
    PreTrainedModel,
)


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
