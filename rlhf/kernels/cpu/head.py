"""The output head, one slice of the vocabulary at a time, so that the logits stay in the cache."""

import math
from typing import Any

import torch
from torch import Tensor

from rlhf.kernels.cpu.linear import add_weight_gradient, input_gradient, linear

_SLICE = 2048
# So many bytes of logits are kept for the backward pass, which computes the others again.
_KEPT_BYTES = 2**28
_LOG2_E = math.log2(math.e)


def sliced_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    dtype: torch.dtype,
    with_entropy: bool,
    entropy_has_gradient: bool,
) -> tuple[Tensor, Tensor]:
    """Score tokens under the logits `hidden @ weight.T`, in bounded memory.

    Args:
        hidden: (N, hidden) float32 states, already divided by the temperature.
        weight: (vocabulary, hidden).
        targets: (N,) token ids.
        dtype: That of the products. The softmax is in float32.
        with_entropy: Whether to compute the entropies. Otherwise they are 0.
        entropy_has_gradient: Whether the backward pass differentiates the entropies too.

    Returns:
        The targets' log-probabilities (N,) and the entropies (N,).
    """
    return _SlicedHead.apply(hidden, weight, targets, dtype, with_entropy, entropy_has_gradient)


def _locate(targets: Tensor, start: int, width: int) -> tuple[Tensor, Tensor]:
    """Return each target's column (N, 1) in a slice, and whether (N, 1) it lies in that slice."""
    columns = (targets - start)[:, None]
    is_inside = (columns >= 0) & (columns < width)
    return columns.clamp(0, width - 1), is_inside


def _exp(values: Tensor) -> Tensor:
    """torch's `exp2` takes half as long as its `exp`."""
    return (values * _LOG2_E).exp2_()


class _SlicedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        dtype: torch.dtype,
        with_entropy: bool,
        entropy_has_gradient: bool,
    ) -> tuple[Tensor, Tensor]:
        num_slices = math.ceil(len(weight) / _SLICE)
        target_logits = hidden.new_zeros(len(hidden), 1)
        slice_logsumexps = hidden.new_zeros(num_slices, len(hidden), 1)
        slice_entropies = torch.zeros_like(slice_logsumexps)
        hidden = hidden.to(dtype)
        ctx.kept_logits = {}
        for index, weight_slice in enumerate(weight.split(_SLICE)):
            logits = linear(hidden, weight_slice.to(dtype))
            if ctx.needs_input_grad[0] and (index + 1) * logits.nbytes <= _KEPT_BYTES:
                ctx.kept_logits[index] = logits
            logits = logits.float()
            columns, is_inside = _locate(targets, index * _SLICE, len(weight_slice))
            target_logits += logits.gather(1, columns).where(is_inside, 0.0)
            largest = logits.amax(1, keepdim=True)
            shifted = logits - largest
            weights = _exp(shifted)
            total = weights.sum(1, keepdim=True)
            slice_logsumexps[index] = largest + total.log()
            if with_entropy:
                mean = weights.mul_(shifted).sum(1, keepdim=True) / total
                slice_entropies[index] = total.log() - mean
        logsumexp = slice_logsumexps.logsumexp(0)

        entropy = torch.zeros_like(logsumexp)
        if with_entropy:
            # It is the entropy of the choice of a slice, plus the mean entropy within a slice.
            slice_logprobs = slice_logsumexps - logsumexp
            entropy = (slice_logprobs.exp() * (slice_entropies - slice_logprobs)).sum(0)
        ctx.save_for_backward(hidden, weight, targets, logsumexp, entropy)
        ctx.entropy_has_gradient = entropy_has_gradient
        return (target_logits - logsumexp)[:, 0], entropy[:, 0].clone()

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor, grad_entropy: Tensor) -> tuple[Any, ...]:
        hidden, weight, targets, logsumexp, entropy = ctx.saved_tensors
        grad_logprobs = grad_logprobs[:, None]
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        # This is the model's largest gradient, so what earlier microbatches left grows in place.
        is_first = ctx.needs_input_grad[1] and weight.grad is None
        grad_weight = torch.zeros_like(weight) if is_first else weight.grad
        for index, weight_slice in enumerate(weight.split(_SLICE)):
            start = index * _SLICE
            weight_slice = weight_slice.to(hidden.dtype)
            logits = ctx.kept_logits.pop(index, None)
            if logits is None:
                logits = linear(hidden, weight_slice)
            logprobs = logits.float().sub_(logsumexp)
            factor = grad_logprobs
            if ctx.entropy_has_gradient:
                factor = factor + grad_entropy[:, None] * (logprobs + entropy)
            grad_logits = _exp(logprobs).mul_(-factor)
            columns, is_inside = _locate(targets, start, len(weight_slice))
            grad_logits.scatter_add_(1, columns, grad_logprobs.where(is_inside, 0.0))
            grad_logits = grad_logits.to(hidden.dtype)
            grad_hidden += input_gradient(grad_logits, weight_slice)
            if grad_weight is not None:
                add_weight_gradient(grad_weight[start : start + _SLICE], grad_logits, hidden)
        return grad_hidden, grad_weight if is_first else None, None, None, None, None
