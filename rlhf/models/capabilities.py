"""Switch a model to our attention function, if that is shown to give its own results."""

import logging

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from rlhf.errors import first_line
from rlhf.models.attention import IMPLEMENTATION, Layer, Layout
from rlhf.models.head import output_logits
from rlhf.models.packing import Pack

logger = logging.getLogger(__name__)

_PROBE = [[3, 1, 4, 1, 5, 2, 6, 5, 3, 5], [3, 1, 4, 1, 5, 2, 6, 5, 2, 7], [2, 7, 1, 6]]


def is_fast(model: PreTrainedModel) -> bool:
    return bool(model.config._attn_implementation == IMPLEMENTATION)


def hidden_states(
    model: PreTrainedModel, tokens: Tensor, positions: Tensor, layout: Layout
) -> Tensor:
    """The trunk's output (batch, tokens, hidden) on the fast path."""
    return model.base_model(
        input_ids=tokens, position_ids=positions, use_cache=False, layout=layout
    ).last_hidden_state


def enable_fast_path(model: PreTrainedModel, role: str) -> None:
    """`model` must be in float32. If the fast path cannot serve it, it stays plain and the log says why."""
    config = model.config.get_text_config()
    # transformers' default attention leaves out the soft cap.
    plain = (
        "eager"
        if getattr(config, "attn_logit_softcapping", None)
        else model.config._attn_implementation
    )
    try:
        reason = _declared_obstacle(config) or _probed_obstacle(model)
    except (
        Exception
    ) as error:  # model code may fail in any way on an input that it was not written for
        reason = first_line(error)
    if reason:
        model.set_attn_implementation(plain)
        logger.warning(
            "The %s (%s) takes the plain path, which is exact but slower: %s.",
            role,
            config.model_type,
            reason,
        )


def _declared_obstacle(config: PretrainedConfig) -> str | None:
    """What a short probe would miss."""
    if other := set(getattr(config, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
    }:
        return f"it has layers of type {', '.join(sorted(other))}"
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        return "its rotary embedding depends on the longest sequence in the batch"
    if getattr(config, "attn_temperature_tuning", False) or getattr(config, "index_topk", None):
        return "its attention changes with the length of the sequence"
    return None


class _WatchedPack(Pack):
    layers: list[Layer]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.layers.append(layer)
        return super().attend(layer, query, key, value)


@torch.no_grad()
def _probed_obstacle(model: PreTrainedModel) -> str | None:
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    has_head = model.get_output_embeddings() is not None
    model.set_attn_implementation("eager")
    outputs = [
        (model if has_head else model.base_model)(torch.tensor([row]), use_cache=False)
        for row in _PROBE
    ]
    expected = torch.cat(
        [output.logits[0] if has_head else output.last_hidden_state[0] for output in outputs]
    )

    model.set_attn_implementation(IMPLEMENTATION)
    pack = _WatchedPack(_PROBE, torch.device("cpu"))
    pack.layers = []
    hidden = hidden_states(model, pack.tokens, pack.positions, pack)[
        0, [i for path in pack.paths for i in path]
    ]
    found = output_logits(model, hidden) if has_head else hidden

    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    wanted = [
        (index, window if kind == "sliding_attention" else None) for index, kind in enumerate(kinds)
    ]
    if [(layer.index, layer.window) for layer in pack.layers] != wanted:
        return "its attention layers are not those that its config declares"
    if not (found - expected).abs().max() <= 1e-4 * expected.abs().max():
        return "its output changes when sequences are packed"
    return None
