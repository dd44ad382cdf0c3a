"""Linear layers that are given the same input, and so can share one product.

The model's own code still calls each of them. The first call computes for all.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ATTENTION_NAMES = ("q_proj", "k_proj", "v_proj")
_GATE_NAMES = ("gate_proj", "up_proj")


def sibling_names(module: nn.Module) -> tuple[str, ...]:
    """Return the names of the module's linear layers that share their input, if it has any."""
    children = {name for name, _ in module.named_children()}
    return next((names for names in (_ATTENTION_NAMES, _GATE_NAMES) if children >= set(names)), ())


class SharedProduct:
    """Hands out the outputs of `project`, and calls it again whenever the input is another."""

    def __init__(self, project: Callable[[Tensor], Sequence[Tensor]]) -> None:
        self._project = project
        self._inputs: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def output(self, index: int, inputs: Tensor) -> Tensor:
        """Return what one of the layers makes of the input."""
        if inputs is not self._inputs or index not in self._unread:
            self._unread = dict(enumerate(self._project(inputs)))
            self._inputs = inputs
        output = self._unread.pop(index)
        if not self._unread:
            self._inputs = None
        return output


def join_trained_projections(module: nn.Module) -> None:
    """Give an attention layer that learns one product for its queries, keys and values.

    A gated layer is left alone, since joining its two large gradients would cost more.
    """
    if sibling_names(module) != _ATTENTION_NAMES:
        return
    layers = [getattr(module, name) for name in _ATTENTION_NAMES]
    if not all(type(layer) is nn.Linear and layer.weight.requires_grad for layer in layers):
        return
    if len({(layer.in_features, layer.bias is None) for layer in layers}) > 1:
        return
    product = SharedProduct(partial(_project, layers))
    for index, layer in enumerate(layers):
        layer.forward = partial(product.output, index)


def _project(layers: Sequence[nn.Linear], inputs: Tensor) -> Sequence[Tensor]:
    if not torch.is_grad_enabled():  # autocast then keeps each weight's cast for the next pass
        return [F.linear(inputs, layer.weight, layer.bias) for layer in layers]
    weight = torch.cat([layer.weight for layer in layers])
    bias = None
    if layers[0].bias is not None:
        bias = torch.cat([layer.bias for layer in layers])
    return F.linear(inputs, weight, bias).split([layer.out_features for layer in layers], -1)
