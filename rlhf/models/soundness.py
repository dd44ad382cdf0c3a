"""Refuse a model on which training would run, and be wrong."""

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.trunks import headless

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
