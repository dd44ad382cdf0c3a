"""Score tokens as a model with LongRoPE, such as Phi-3, samples them.

Such a model has one set of rotary frequencies for sequences that fit its original context, and
another for longer ones. While it samples, it changes over at that length. A single pass over the
finished sequence would use the second set for the early tokens too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from rlhf.models.structure import language_model

# When they change over, these families read the sequence again. Others keep a stale cache.
_REREADING_FAMILIES = ("phi3", "phi4_multimodal", "phimoe")
_PER_TOKEN_ARGUMENTS = ("input_ids", "inputs_embeds", "position_ids", "attention_mask")


def original_context(config: PretrainedConfig) -> int | None:
    """Return the length beyond which the frequencies change, or None if they never do."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return rope["original_max_position_embeddings"]


def exact_context(config: PretrainedConfig) -> int | None:
    """Return the most tokens that a model can take and sample exactly, if its config says."""
    text_config = config.get_text_config()
    if original_context(config) and text_config.model_type not in _REREADING_FAMILIES:
        return original_context(config)
    return getattr(text_config, "max_position_embeddings", None)


@contextmanager
def rereading_whole(model: PreTrainedModel) -> Iterator[None]:
    """Make `generate` read the whole sequence again when the frequencies change.

    Phi-4-multimodal, and before transformers 5.20 the other families too, drop their cache there
    and then read only the last token.
    """
    context = original_context(model.config)
    if context is None or model.config.get_text_config().model_type not in _REREADING_FAMILIES:
        yield
        return
    prepare = model.prepare_inputs_for_generation

    @wraps(prepare)
    def prepare_whole(input_ids: torch.Tensor, **kwargs: Any) -> dict[str, Any]:
        if input_ids.shape[1] == context + 1:
            kwargs["next_sequence_length"] = None
        return prepare(input_ids, **kwargs)

    model.prepare_inputs_for_generation = prepare_whole
    try:
        yield
    finally:
        del model.prepare_inputs_for_generation


def score_as_sampled(model: PreTrainedModel) -> None:
    """Make each position's output what the model gives when the sequence ends there."""
    if original_context(model.config):
        language_model(model).register_forward_hook(_redo_early_tokens, with_kwargs=True)


def _redo_early_tokens(trunk: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
    if kwargs.get("use_cache") or kwargs.get("cache") is not None:
        return output  # the model is sampling
    hidden = output.last_hidden_state
    context = original_context(trunk.config)
    assert context is not None
    # A short sequence redoes a single token, since all ranks must run a sharded layer as often.
    length = context if hidden.shape[1] > context else 1
    early_args = [tokens[:, :length] for tokens in args]
    early_kwargs = dict(kwargs)
    for name in _PER_TOKEN_ARGUMENTS:
        if kwargs.get(name) is not None:
            early_kwargs[name] = kwargs[name][:, :length]
    early = trunk.forward(*early_args, **early_kwargs).last_hidden_state
    output.last_hidden_state = torch.cat([early, hidden[:, length:]], dim=1)
    return output
