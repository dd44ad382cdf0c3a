"""Probe a model against stock transformers, to find which fast paths give its own results."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel

from rlhf.errors import UserError, first_line
from rlhf.models.head import output_logits
from rlhf.models.layouts.attention import IMPLEMENTATION, AttentionSpec
from rlhf.models.layouts.inputs import ModelInput, hidden_states
from rlhf.models.layouts.packing import Pack
from rlhf.models.layouts.padding import PaddedDecoder, PaddedRows
from rlhf.models.layouts.recurrent import (
    continues_from_state,
    find_mixers,
    mixers_run_on,
    route_mixers_through_packs,
)
from rlhf.models.structure import headless, language_model, set_text_attention

logger = logging.getLogger(__name__)

# Two sequences that share a prefix, and one that does not.
_PROBE = [[3, 1, 4, 1, 5, 2, 6, 5, 3, 5], [3, 1, 4, 1, 5, 2, 6, 5, 2, 7], [2, 7, 1, 6]]
_ENGINE_TYPES = {"full_attention", "sliding_attention"}
_ATTENTION_TYPES = _ENGINE_TYPES | {"hybrid", "hybrid_sliding"}
_MIXER_TYPES = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
# Layers of these types treat a token the same wherever in a row it lies.
_MOVABLE_TYPES = _ATTENTION_TYPES | _MIXER_TYPES | {"dummy", "mlp", "moe"}

_PROBES = ([3, 1, 4, 1, 5, 2], [3, 1, 4, 6, 2, 7])
_SHARED_TOKENS = 3
_NEW_TOKENS = 3
# This is far above rounding, since a model that exceeds it has no slower path to fall back on.
_TOLERANCE = 3e-3


@torch.no_grad()
def check_soundness(model: PreTrainedModel, role: str, needs_generate: bool) -> None:
    """Probe a float32 model on the CPU that cannot be packed, and so has shown nothing yet.

    With `needs_generate`, only its own `generate` could sample from it.
    """
    name = f"The {role} ({model.config.model_type})"
    if getattr(model.config, "rescale_every", 0):
        raise UserError(
            f"{name} rescales its own weights as it runs, so an export would be wrong. Name "
            "another model."
        )
    # A reward model reads only finished text, so it may look ahead.
    if role != "reward model" and not _is_causal(model):
        raise UserError(
            f"{name} is not a causal language model: its output at a token changes with the "
            "tokens after it. Name a decoder."
        )
    if role == "policy" and needs_generate and not _generates_as_scored(model):
        raise UserError(
            f"{name} cannot be trained: in this release of transformers, its cache gives other "
            "logits than its forward pass. Name another model."
        )


def _is_causal(model: PreTrainedModel) -> bool:
    """`AutoModelForCausalLM` also loads encoders such as BERT, which would see their targets."""
    trunk = headless(model)
    first, second = (
        trunk(input_ids=torch.tensor([tokens]), use_cache=False)[0][0, :_SHARED_TOKENS]
        for tokens in _PROBES
    )
    return _agrees(first, second)


def _generates_as_scored(model: PreTrainedModel) -> bool:
    prompts = torch.tensor(_PROBES)
    settings = GenerationConfig(
        max_new_tokens=_NEW_TOKENS,
        min_new_tokens=_NEW_TOKENS,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    mask = torch.ones_like(prompts)
    output = model.generate(
        input_ids=prompts, attention_mask=mask, generation_config=settings, synced_gpus=False
    )
    scored = model(input_ids=output.sequences[:, :-1], use_cache=False).logits
    return _agrees(torch.stack(output.logits, 1), scored[:, -_NEW_TOKENS:])


def _agrees(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max())


@dataclass(frozen=True)
class Capabilities:
    """The fast paths that a model can take.

    Attributes:
        packing: It runs through our layouts, so many sequences can share a row and their prefixes.
        chunked_head: Its logits are `output_logits` of its last hidden states, so they can be
            computed a few tokens at a time. Otherwise its own forward pass makes them all.
        decode_engine: Our decode loop and cache can sample from it.
        padding: Sequences can be the rows of a padded batch. Without this or packing, a microbatch
            is a single sequence.
        padded_decoding: Its own cache can continue prompts of unequal length together. Without
            this or our engine, `generate` samples from prompts of one length at a time.
        is_recurrent: It has recurrent or convolutional layers, which read a pack in order.
        stock_attention: The attention of transformers that gives its right results.
    """

    packing: bool
    chunked_head: bool
    decode_engine: bool
    padding: bool = False
    padded_decoding: bool = False
    is_recurrent: bool = False
    stock_attention: str = "eager"


def enable_fast_paths(
    model: PreTrainedModel,
    role: str,
    further_probe: Callable[[PreTrainedModel], str | None] | None = None,
) -> Capabilities:
    """Probe a float32 model on the CPU, and switch it to our layouts if that changes nothing.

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
    can_pack = obstacle is None
    is_recurrent = bool(find_mixers(language_model(model)))
    if can_pack and not is_recurrent and _layer_types(config) <= _ENGINE_TYPES:
        return Capabilities(packing=True, chunked_head=True, decode_engine=True, padding=True)

    set_text_attention(model, stock_attention)
    capabilities = Capabilities(
        packing=can_pack,
        chunked_head=can_pack or _run_probe(_head_obstacle, model) is None,
        decode_engine=False,
        padding=can_pack or _run_probe(_padding_obstacle, model) is None,
        padded_decoding=_run_probe(_padded_decoding_obstacle, model) is None,
        is_recurrent=is_recurrent,
        stock_attention=stock_attention,
    )
    if can_pack:
        set_text_attention(model, IMPLEMENTATION)
    else:
        check_soundness(model, role, needs_generate=not capabilities.padded_decoding)
        logger.warning(
            "The %s (%s) takes the plain path%s, which is exact but slower: %s.",
            role,
            config.model_type,
            " in padded batches" if capabilities.padding else ", one episode at a time",
            obstacle,
        )
    return capabilities


def _layer_types(config: PretrainedConfig) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


def _declared_obstacle(config: PretrainedConfig) -> str | None:
    """Look in the config for what a short probe would miss, when a sequence is moved in its row."""
    if other_types := _layer_types(config) - _MOVABLE_TYPES:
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
    trunk = language_model(model)
    mixers = find_mixers(trunk)
    if not mixers and _layer_types(model.config.get_text_config()) & _MIXER_TYPES:
        return "it has recurrent layers of a kind that cannot be packed"
    # A hybrid does not call itself compatible, even where its attention layers are.
    if not mixers and not model.is_backend_compatible():
        return "its attention cannot be replaced"
    set_text_attention(model, "eager")
    probe = _probe(model)
    expected = torch.cat([_stock_output(model, tokens) for tokens in probe])

    embedded = trunk.get_input_embeddings()(torch.tensor(probe[:1]))
    if not all(continues_from_state(mixer, embedded) for mixer in mixers):
        return "its recurrent layers cannot go on from the state after a prompt"
    route_mixers_through_packs(trunk)
    set_text_attention(model, IMPLEMENTATION)
    pack = _RecordingPack(probe)
    unpacked = [index for path in pack.paths for index in path]
    actual = hidden_states(model, pack.as_input())[0, unpacked]
    if model.get_output_embeddings() is not None:
        actual = output_logits(model, actual)

    windows = [(layer.index, layer.window) for layer in pack.layers]
    if windows != list(_declared_windows(model.config.get_text_config()).items()):
        return "its attention layers are not those that its config declares"
    if mixers_run_on(pack) != len(mixers):
        return "its recurrent layers cannot be told where a pack's sequences begin"
    if not is_close(actual, expected):
        return "its output changes when sequences are packed"
    return None


def _probe(model: PreTrainedModel) -> list[list[int]]:
    """Return the probe's sequences in ids that the model has."""
    size = model.config.get_text_config().vocab_size
    return [[token % size for token in tokens] for tokens in _PROBE]


def _padding_obstacle(model: PreTrainedModel) -> str | None:
    probe = _probe(model)
    rows = PaddedRows(probe, torch.device("cpu"))
    unpadded = [index for path in rows.paths for index in path]
    actual = _stock_outputs(model, rows.as_input()).flatten(0, 1)[unpadded]
    if not is_close(actual, torch.cat([_stock_output(model, tokens) for tokens in probe])):
        return "its output changes with the padding after a sequence"
    return None


def _padded_decoding_obstacle(model: PreTrainedModel) -> str | None:
    """Decode the last two tokens of each sequence, in rows that are copied and reordered."""
    if model.get_output_embeddings() is None:
        return "it has no head"
    if obstacle := _declared_obstacle(model.config.get_text_config()):
        return obstacle
    probe = _probe(model)
    rows = [2, 0, 2, 1]
    decoder = PaddedDecoder(model, [tokens[:-2] for tokens in probe], torch.device("cpu"))
    decoder.select(rows)
    actual = [decoder.logits]
    for position in (-2, -1):
        decoder.step(torch.tensor([probe[row][position] for row in rows]))
        actual.append(decoder.logits)
    expected = torch.stack([_stock_output(model, tokens)[-3:] for tokens in probe])
    if not is_close(torch.stack(actual, 1), expected[rows]):
        return "its output changes with the padding before a prompt"
    return None


def _head_obstacle(model: PreTrainedModel) -> str | None:
    probe = _probe(model)
    hidden = hidden_states(model, ModelInput(torch.tensor(probe[:1])))[0]
    if not is_close(output_logits(model, hidden), _stock_output(model, probe[0])):
        return "it changes its logits after the head"
    return None


def _stock_output(model: PreTrainedModel, tokens: list[int]) -> Tensor:
    """Return the logits for one sequence, or the hidden states if the model has no head."""
    return _stock_outputs(model, ModelInput(torch.tensor([tokens])))[0]


def _stock_outputs(model: PreTrainedModel, inputs: ModelInput) -> Tensor:
    if model.get_output_embeddings() is None:
        return hidden_states(model, inputs)
    return model(**inputs.as_kwargs()).logits


def _declared_windows(config: PretrainedConfig) -> dict[int, int | None]:
    """Return the window of each layer that has attention, by the layer's index."""
    window = getattr(config, "sliding_window", None) or None
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:
        return dict.fromkeys(range(config.num_hidden_layers), window)
    return {
        index: window if "sliding" in kind else None
        for index, kind in enumerate(layer_types)
        if kind in _ATTENTION_TYPES
    }


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Whether two outputs differ only by float32's rounding."""
    return bool((actual - expected).abs().max() <= 1e-4 * expected.abs().max())
