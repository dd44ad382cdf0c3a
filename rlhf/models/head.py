"""From hidden states to log-probabilities, a few rows at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlhf.kernels.cpu.head import sliced_logprobs
from rlhf.kernels.cpu.linear import is_sped_up


def output_logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """(N, vocabulary) from (N, hidden), with the scaling and soft cap that some families apply after the head."""
    logits = model.get_output_embeddings()(hidden)
    scale, cap = _scale_and_cap(model)
    if scale != 1.0:
        logits = logits * scale
    return torch.tanh(logits / cap) * cap if cap else logits


def _scale_and_cap(model: PreTrainedModel) -> tuple[float, float | None]:
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1.0) / (
        getattr(config, "logits_scaling", None) or 1.0
    )
    return scale, getattr(config, "final_logit_softcapping", None)


def output_logprobs(
    model: PreTrainedModel,
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    chunk: int,
    entropy_gradient: bool | None,
) -> tuple[Tensor, Tensor]:
    """`chunked_logprobs` under the model's own head."""
    head, (scale, cap) = model.get_output_embeddings(), _scale_and_cap(model)
    if is_sped_up(head) and head.bias is None and not cap:
        return sliced_logprobs(head.weight, hidden, targets, temperature / scale, entropy_gradient)
    return chunked_logprobs(
        partial(output_logits, model), hidden, targets, temperature, chunk, entropy_gradient
    )


def tempered_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """The log-softmax, in at least float32."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (logits if temperature == 1.0 else logits / temperature).log_softmax(-1)


def chunked_logprobs(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    chunk: int,
    entropy_gradient: bool | None,
) -> tuple[Tensor, Tensor]:
    """The log-probabilities of `targets` (N,) and the entropies (N,), from `hidden` (N, hidden).

    Logits exist for `chunk` rows at a time, and are computed again in the backward pass instead of being kept.
    With `entropy_gradient` None the entropies are not computed, and are 0.
    """

    def score(rows: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = tempered_logprobs(head(rows), temperature)
        picked = logprobs.gather(-1, chosen[:, None])[:, 0]
        if entropy_gradient is None:
            return picked, torch.zeros_like(picked)
        with torch.set_grad_enabled(entropy_gradient and torch.is_grad_enabled()):
            return picked, -logprobs.exp().mul(logprobs).sum(-1)

    parts = [
        checkpoint(score, rows, chosen, use_reentrant=False, preserve_rng_state=False)
        for rows, chosen in zip(hidden.split(chunk), targets.split(chunk), strict=True)
    ]
    return torch.cat([picked for picked, _ in parts]), torch.cat([entropy for _, entropy in parts])
