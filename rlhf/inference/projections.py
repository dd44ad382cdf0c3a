"""Give the sampler one product for queries, keys and values, and one for a gated layer's halves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.kernels.cpu.linear import is_supported, prepacked_forward
from rlhf.kernels.cuda.self_check import SelfCheck, random_tensors
from rlhf.models.layouts.siblings import SharedProduct, sibling_names
from rlhf.utils.devices import is_gpu

# Joining weights copies them. A model with more is slow for their size, and not for its launches.
_MAX_COPIED_BYTES = 2**30

Product = Callable[[Tensor], Tensor]


@contextmanager
def fused_projections(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Replace the sibling projections of a model that has its weights, until the block ends."""
    groups = [(module, sibling_names(module)) for module in model.modules()]
    groups = [(module, names) for module, names in groups if _can_fuse(module, names)]
    weights = [getattr(module, name).weight for module, names in groups for name in names]
    if not groups or not _is_allowed(device, weights[0].dtype):
        yield
        return
    is_small = sum(weight.nbytes for weight in weights) <= _MAX_COPIED_BYTES
    with ExitStack() as restore:
        for module, names in groups:
            layers = [getattr(module, name) for name in names]
            # A layer that the CPU's kernels serve is copied in any case.
            siblings = _Siblings(layers, joins_weights=is_small or all(map(is_supported, layers)))
            product = SharedProduct(siblings.project)
            for index, name in enumerate(names):
                setattr(module, name, _Projection(product, index, layers[index]))
                restore.callback(setattr, module, name, layers[index])
        yield


def _is_allowed(device: torch.device, dtype: torch.dtype) -> bool:
    return not is_gpu(device) or PRODUCT_CHECK.passes(device, dtype)


def _can_fuse(module: nn.Module, names: Sequence[str]) -> bool:
    """Whether the layers are plain, with inputs of one size and no adapter but plain LoRA."""
    layers = [getattr(module, name) for name in names]
    if not layers or any(type(layer) is not nn.Linear for layer in layers):
        return False
    if len({(layer.in_features, layer.weight.dtype) for layer in layers}) > 1:
        return False
    return all(len(getattr(layer, "adapter", ())) in (0, 2) for layer in layers)


class _Siblings:
    """Linear layers, with their adapters, that are given the same input."""

    def __init__(self, layers: Sequence[Any], joins_weights: bool) -> None:
        self._sizes = [layer.out_features for layer in layers]
        self._adapter = _joined_adapter(layers)
        if joins_weights:
            self._products = [_joined_product(layers)]
        else:
            self._products = [_product(layer) for layer in layers]

    def project(self, inputs: Tensor) -> Sequence[Tensor]:
        """Return each layer's output."""
        parts = [product(inputs) for product in self._products]
        if len(parts) > 1 and self._adapter is None:
            return parts
        output = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        if self._adapter is not None:
            down, up = self._adapter
            output.view(-1, len(up)).addmm_(F.linear(inputs, down).flatten(0, -2), up.T)
        return output.split(self._sizes, -1)


class _Projection(nn.Module):
    """Stands in for one of the layers, with the attributes that a model may look at."""

    def __init__(self, product: SharedProduct, index: int, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self._product = product
        self._index = index

    def forward(self, inputs: Tensor) -> Tensor:
        return self._product.output(self._index, inputs)


def _product(layer: nn.Linear) -> Product:
    if is_supported(layer):
        return prepacked_forward(layer)
    return partial(F.linear, weight=layer.weight, bias=layer.bias)


def _joined_product(layers: Sequence[nn.Linear]) -> Product:
    biases = None
    if any(layer.bias is not None for layer in layers):
        biases = torch.cat([_bias_or_zeros(layer) for layer in layers])
    return _product(_linear_layer(torch.cat([layer.weight for layer in layers]), biases))


def _bias_or_zeros(layer: nn.Linear) -> Tensor:
    return layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias


def _joined_adapter(layers: Sequence[Any]) -> tuple[Tensor, Tensor] | None:
    """Return factors (ranks, in) and (outs, ranks) that hold all the layers' adapters, if any."""
    if not any(hasattr(layer, "adapter") for layer in layers):
        return None
    downs = []
    ups = []
    for layer in layers:
        rank_zero = (layer.weight[:0], layer.weight[:, :0])
        down, up = getattr(layer, "adapter", rank_zero)
        downs.append(down)
        ups.append(up)
    return torch.cat(downs), torch.block_diag(*ups)


def _linear_layer(weight: Tensor, bias: Tensor | None) -> Any:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def _compare_products(
    device: torch.device, dtype: torch.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    random = random_tensors(device, dtype)
    inputs = random(5, 1, 64)
    layers = [_linear_layer(random(size, 64), random(size)) for size in (64, 16, 16)]
    plain = [layer(inputs) for layer in layers]
    for index in (0, 2):
        layers[index].adapter = (random(4, 64), random(layers[index].out_features, 4))
        down, up = layers[index].adapter
        plain[index] += inputs @ down.T @ up.T
    return list(_Siblings(layers, joins_weights=True).project(inputs)), plain


PRODUCT_CHECK = SelfCheck("The sampler's fused projections", _compare_products)
