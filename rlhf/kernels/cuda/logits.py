"""Our Triton kernels as operators, each of which reads logits (N, vocabulary) once.

Each works on `logits * scale`. Triton comes with torch's CUDA builds, and is imported at the first
launch, inside a self-check. As operators, the kernels also have shapes for the planner.
"""

import math
from typing import Any

import torch
from torch import Tensor

_LARGEST_BLOCK = 4096


def launch_options(vocabulary: int) -> dict[str, int]:
    """Return the constants that a kernel is compiled with. None depends on the number of rows."""
    block = min(_power_of_two(vocabulary), _LARGEST_BLOCK)
    blocks = _power_of_two(math.ceil(vocabulary / block))
    return {"VOCABULARY": vocabulary, "BLOCK": block, "BLOCKS": blocks}


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 1).bit_length()


def _launch(name: str, logits: Tensor, *arguments: Any, by_block: bool = False) -> None:
    from rlhf.kernels.cuda import triton_kernels

    kernel = getattr(triton_kernels, name)
    options = launch_options(logits.shape[1])
    grid = (len(logits), math.ceil(logits.shape[1] / options["BLOCK"]) if by_block else 1)
    constants = {key: value for key, value in options.items() if key in kernel.arg_names}
    dense = [each.contiguous() if isinstance(each, Tensor) else each for each in arguments]
    kernel[grid](logits.contiguous(), *dense, **constants, num_warps=8)


def _empty_scores(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(len(logits), 4, dtype=torch.float32)


def _empty_gradient(logits: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape, dtype=dtype)


def _empty_draws(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens = logits.new_empty(len(logits), dtype=torch.long)
    return tokens, torch.empty_like(tokens, dtype=torch.float32)


@torch.library.custom_op("rlhf::score", mutates_args=())
def score(logits: Tensor, targets: Tensor, scale: float) -> Tensor:
    """Return (N, 4): a target's log-probability, the entropy, and two numbers for the gradient."""
    scores = _empty_scores(logits)
    _launch("score", logits, targets, scores, scale)
    return scores


@torch.library.custom_op("rlhf::score_backward", mutates_args=())
def score_backward(
    logits: Tensor,
    dtype: torch.dtype,
    targets: Tensor,
    scores: Tensor,
    slopes: Tensor,
    scale: float,
) -> Tensor:
    """Return the logits' gradient in `dtype`, from those (N, 2) of the first two `scores`."""
    gradient = _empty_gradient(logits, dtype)
    _launch("score_backward", logits, targets, scores, slopes, gradient, scale, by_block=True)
    return gradient


@torch.library.custom_op("rlhf::draw", mutates_args=())
def draw(logits: Tensor, uniforms: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the tokens (N,) at the quantiles `uniforms` (N,), and their log-probabilities (N,)."""
    tokens, logprobs = _empty_draws(logits)
    _launch("draw", logits, uniforms, tokens, logprobs, scale)
    return tokens, logprobs


score.register_fake(_empty_scores)
score_backward.register_fake(_empty_gradient)
draw.register_fake(_empty_draws)
