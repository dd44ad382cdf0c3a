"""Find out which of our fast paths give a model's own results."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from rlhf.errors import first_line
from rlhf.models.attention import IMPLEMENTATION, AttentionSpec
from rlhf.models.head import output_logits
from rlhf.models.inputs import ModelInput, hidden_states
from rlhf.models.multimodal import set_text_attention
from rlhf.models.packing import Pack

logger = logging.getLogger(__name__)

# Two sequences that share a prefix, and one that does not.
_PROBE = [[3, 1, 4, 1, 5, 2, 6, 5, 3, 5], [3, 1, 4, 1, 5, 2, 6, 5, 2, 7], [2, 7, 1, 6]]


@dataclass(frozen=True)
class Capabilities:
    """The fast paths that a model can take.

    Attributes:
        packing: It attends through our layouts, so many sequences can share a forward pass.
            Otherwise a microbatch is a single sequence.
        chunked_head: Its logits are `output_logits` of its last hidden states, so they can be
            computed a few tokens at a time. Otherwise its own forward pass makes them all.
        decode_engine: Our decode loop and cache can sample from it. Otherwise `generate` does.
    """

    packing: bool
    chunked_head: bool
    decode_engine: bool


def enable_fast_paths(
    model: PreTrainedModel,
    role: str,
    further_probe: Callable[[PreTrainedModel], str | None] | None = None,
) -> Capabilities:
    """Probe a float32 model on the CPU, and switch it to our attention if that changes nothing.

    If it cannot be packed, the log says why, and calls the model by its `role`. `further_probe`
    is run under our attention, and returns one more reason not to pack, or None.
    """
    config = model.config.get_text_config()
    stock_attention = config._attn_implementation
    if getattr(config, "attn_logit_softcapping", None):
        stock_attention = "eager"  # the default of transformers leaves out the soft cap

    obstacle = _declared_obstacle(config) or _run_probe(_packing_obstacle, model)
    if obstacle is None and further_probe is not None:
        obstacle = _run_probe(further_probe, model)
    if obstacle is None:
        return Capabilities(packing=True, chunked_head=True, decode_engine=True)
    set_text_attention(model, stock_attention)
    logger.warning(
        "The %s (%s) takes the plain path, which is exact but slower: %s.",
        role,
        config.model_type,
        obstacle,
    )
    chunked_head = _run_probe(_head_obstacle, model) is None
    return Capabilities(packing=False, chunked_head=chunked_head, decode_engine=False)


def _declared_obstacle(config: PretrainedConfig) -> str | None:
    """Look in the config for what a short probe would miss."""
    layer_types = set(getattr(config, "layer_types", None) or ())
    if other_types := layer_types - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {', '.join(sorted(other_types))}"
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        return "its rotary embedding depends on the longest sequence in the batch"
    if getattr(config, "attn_temperature_tuning", False) or getattr(config, "index_topk", None):
        return "its attention changes with the length of the sequence"
    return None


@torch.no_grad()
def _run_probe(
    probe: Callable[[PreTrainedModel], str | None], model: PreTrainedModel
) -> str | None:
    try:
        return probe(model)
    except Exception as error:  # model code may fail in any way on an input that it did not expect
        return first_line(error)


class _RecordingPack(Pack):
    """A pack that notes which layers attend through it."""

    def __init__(self, sequences: Sequence[list[int]]) -> None:
        super().__init__(sequences, torch.device("cpu"))
        self.layers: list[AttentionSpec] = []

    def attend(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.layers.append(layer)
        return super().attend(layer, query, key, value)


def _packing_obstacle(model: PreTrainedModel) -> str | None:
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    set_text_attention(model, "eager")
    expected = torch.cat([_stock_output(model, tokens) for tokens in _PROBE])

    set_text_attention(model, IMPLEMENTATION)
    pack = _RecordingPack(_PROBE)
    unpacked = [index for path in pack.paths for index in path]
    actual = hidden_states(model, pack.as_input())[0, unpacked]
    if model.get_output_embeddings() is not None:
        actual = output_logits(model, actual)

    windows = [(layer.index, layer.window) for layer in pack.layers]
    if windows != list(enumerate(_declared_windows(model.config.get_text_config()))):
        return "its attention layers are not those that its config declares"
    if not is_close(actual, expected):
        return "its output changes when sequences are packed"
    return None


def _head_obstacle(model: PreTrainedModel) -> str | None:
    hidden = hidden_states(model, ModelInput(torch.tensor(_PROBE[:1])))[0]
    if not is_close(output_logits(model, hidden), _stock_output(model, _PROBE[0])):
        return "it changes its logits after the head"
    return None


def _stock_output(model: PreTrainedModel, tokens: list[int]) -> Tensor:
    """Return the logits for one sequence, or the hidden states if the model has no head."""
    inputs = ModelInput(torch.tensor([tokens]))
    if model.get_output_embeddings() is None:
        return hidden_states(model, inputs)[0]
    return model(**inputs.as_kwargs()).logits[0]


def _declared_windows(config: PretrainedConfig) -> list[int | None]:
    window = getattr(config, "sliding_window", None) or None
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:
        return [window] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in layer_types]


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Whether two outputs differ only by float32's rounding."""
    return bool((actual - expected).abs().max() <= 1e-4 * expected.abs().max())
