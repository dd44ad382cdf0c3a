"""The output head on a CPU, one slice of the vocabulary at a time, so that the logits stay in the processor's cache."""

from typing import Any

import torch
from torch import Tensor

from rlhf.kernels.cpu.linear import input_gradient, multiply, weight_gradient

_SLICE = 2048


def sliced_logprobs(
    weight: Tensor,
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    entropy_gradient: bool | None,
) -> tuple[Tensor, Tensor]:
    """`chunked_logprobs` for a head that is a plain product with `weight` (vocabulary, hidden)."""
    return _Head.apply(hidden / temperature, weight, targets, entropy_gradient)


def _place(targets: Tensor, start: int, width: int) -> tuple[Tensor, Tensor]:
    """Each target's column (N, 1) in a slice, and whether it lies in that slice."""
    columns = (targets - start)[:, None]
    return columns.clamp(0, width - 1), (columns >= 0) & (columns < width)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, entropy_gradient: bool | None
    ) -> tuple[Tensor, Tensor]:
        picked = hidden.new_zeros(len(hidden), 1)
        totals, entropies = hidden.new_zeros(2, -(-len(weight) // _SLICE), len(hidden), 1)
        for index, part in enumerate(weight.split(_SLICE)):
            logits = multiply(hidden, part.float())
            columns, inside = _place(targets, index * _SLICE, len(part))
            picked += logits.gather(1, columns) * inside
            within = logits.log_softmax(1)
            totals[index] = logits.amax(1, keepdim=True) - within.amax(1, keepdim=True)
            if entropy_gradient is not None:
                entropies[index] = within.exp().mul_(within).sum(1, keepdim=True).neg_()
        total = totals.logsumexp(0)
        # The entropy of the choice of a slice, plus the mean entropy within one.
        shares = totals - total
        entropy = (shares.exp() * (entropies - shares)).sum(0) * (entropy_gradient is not None)
        ctx.save_for_backward(hidden, weight, targets, total, entropy)
        ctx.entropy_gradient = entropy_gradient
        return (picked - total)[:, 0], entropy[:, 0].clone()

    @staticmethod
    def backward(ctx: Any, of_picked: Tensor, of_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, total, entropy = ctx.saved_tensors
        of_hidden = torch.zeros_like(hidden)
        # A gradient that earlier microbatches left is added to in place: it is the model's largest tensor.
        is_first = ctx.needs_input_grad[1] and weight.grad is None
        of_weight = torch.zeros_like(weight) if is_first else weight.grad
        for index, part in enumerate(weight.split(_SLICE)):
            logprobs = multiply(hidden, part).sub_(total)
            factor = of_picked[:, None]
            if ctx.entropy_gradient:
                factor = factor + of_entropy[:, None] * (logprobs + entropy)
            columns, inside = _place(targets, index * _SLICE, len(part))
            of_logits = (
                logprobs.exp_().mul_(-factor).scatter_add_(1, columns, of_picked[:, None] * inside)
            )
            of_hidden += input_gradient(of_logits, part)
            if of_weight is not None:
                of_weight[index * _SLICE :][:_SLICE] += weight_gradient(of_logits, hidden)
        return of_hidden, of_weight if is_first else None, None, None
