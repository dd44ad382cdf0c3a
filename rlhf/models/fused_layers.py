"""Norms, rotary embeddings and casts in fewer operators, for training and for sampling.

A layer is recognised by its parts, and changed only if a probe shows that it computes what we
take it to. The probes need none of the model's weights.
"""

import inspect
import types
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.func import functional_call
from transformers import PreTrainedModel

from rlhf.kernels.cuda.rotary import rotate_together
from rlhf.kernels.cuda.self_check import (
    SelfCheck,
    are_fast_paths_allowed,
    random_tensors,
    with_gradients,
)
from rlhf.models.layouts.attention import IMPLEMENTATION
from rlhf.models.layouts.siblings import join_trained_projections, sibling_names

_ROTARY = "apply_rotary_pos_emb"
_CPU = torch.device("cpu")


def fuse_operators(model: nn.Module, device: torch.device, matmul_dtype: torch.dtype) -> None:
    """Change the layers of a model that will run on `device`. Only its rounding changes."""
    if not are_fast_paths_allowed():
        return
    for module in model.modules():
        _fuse_norm(module, device)
        _fuse_rotary(module, device, matmul_dtype)
        if isinstance(module, PreTrainedModel):
            # To look for padding, which we never have, the host would wait in each pass.
            module.warn_if_padding_and_no_attention_mask = _do_nothing
        if matmul_dtype == torch.float32:
            continue
        join_trained_projections(module)
        if sibling_names(module):
            module.register_forward_pre_hook(_cast_input_once, with_kwargs=True)
        if isinstance(module, LoraLayer):
            # It would widen its input to float32, only for autocast to round it again.
            module.cast_input_dtype_enabled = False


def _do_nothing(*_: object) -> None:
    pass


def _cast_input_once(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Autocast would cast the input for each projection, and keep each copy for the gradient."""
    if args:
        return (_autocast(args[0]), *args[1:]), kwargs
    if "hidden_states" in kwargs:
        return args, kwargs | {"hidden_states": _autocast(kwargs["hidden_states"])}
    return args, kwargs


def _autocast(states: Tensor) -> Tensor:
    return states.to(product_dtype(states))


def product_dtype(states: Tensor) -> torch.dtype:
    """Return the dtype in which a matrix product would take these states."""
    if torch.is_autocast_enabled(states.device.type):
        return torch.get_autocast_dtype(states.device.type)
    return states.dtype


def _fuse_norm(module: Any, device: torch.device) -> None:
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: weight.shape for name, weight in module.named_parameters(recurse=False)}
    if not isinstance(epsilon, float) or list(shapes) != ["weight"] or len(shapes["weight"]) != 1:
        return
    if len(inspect.signature(module.forward).parameters) != 1:
        return
    width = shapes["weight"][0]
    weight = torch.linspace(0.5, 2, width, device=_CPU)
    # The probe goes from tiny to huge, so that another epsilon or a clamp shows.
    magnitudes = torch.tensor([1e-3, 1.0, 1e3], device=_CPU)[None, :, None]
    probe = torch.linspace(-1, 2, width, device=_CPU) * magnitudes
    stock = partial(functional_call, module, {"weight": weight}, probe)
    for offset in (0.0, 1.0):  # Gemma stores the difference of each weight from 1
        is_equal = _gives(stock, _plain_rms_norm(probe, weight + offset, epsilon))
        if is_equal and NORM_CHECK.passes(device, torch.float32, width):
            module.forward = partial(_rms_norm, module, epsilon, offset)
            return


def _rms_norm(module: Any, epsilon: float, offset: float, inputs: Tensor) -> Tensor:
    weight = module.weight.float()
    if offset:
        weight = weight + offset
    output = F.rms_norm(inputs.float(), weight.shape, weight, epsilon)
    return output.to(torch.promote_types(inputs.dtype, module.weight.dtype))


def _plain_rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return inputs * (inputs.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def _compare_norms(
    device: torch.device, dtype: torch.dtype, width: int
) -> tuple[list[Tensor], list[Tensor]]:
    def fused(inputs: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(inputs, weight.shape, weight, 1e-6)

    random = random_tensors(device, dtype)
    tensors = (random(1, 70, width), random(width))
    plain = partial(_plain_rms_norm, epsilon=1e-6)
    return with_gradients(fused, *tensors), with_gradients(plain, *tensors)


def _fuse_rotary(module: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Give an attention layer a copy of its own `forward` that calls our rotary function.

    Replacing the function in transformers would change every other model in the process too.
    """
    if getattr(getattr(module, "config", None), "_attn_implementation", None) != IMPLEMENTATION:
        return
    forward = inspect.unwrap(type(module).forward)
    stock = forward.__globals__.get(_ROTARY)
    if stock is None or _ROTARY not in forward.__code__.co_names or not _rotates_halves(stock):
        return
    if not ROTARY_CHECK.passes(device, dtype):
        return
    namespace = forward.__globals__ | {_ROTARY: partial(_rotary, stock)}
    copy = types.FunctionType(
        forward.__code__, namespace, None, forward.__defaults__, forward.__closure__
    )
    copy.__kwdefaults__ = forward.__kwdefaults__
    module.forward = partial(copy, module)


def _rotary(stock: Callable[..., Any], *args: Tensor, **kwargs: Any) -> Any:
    """Take the usual call, in which whole heads turn, and leave any other to `stock`."""
    if kwargs or len(args) != 4:
        return stock(*args, **kwargs)
    query, key, cos, sin = args
    if cos.shape[1:] != query.shape[2:] or cos.shape[1:] != key.shape[2:] or cos.requires_grad:
        return stock(*args)
    return rotate_together(query, key, cos, sin, product_dtype(query))


def _plain_rotary(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = states.chunk(2, -1)
    return states * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


@cache
def _rotates_halves(stock: Callable[..., Any]) -> bool:
    random = random_tensors(_CPU, torch.float32)
    query, key = random(2, 2, 3, 5, 8)
    cos, sin = random(2, 2, 5, 8)
    expected = _plain_rotary(torch.cat([query, key], 1), cos, sin)
    return _gives(lambda: torch.cat(stock(query, key, cos, sin), 1), expected)


def _compare_rotaries(
    device: torch.device, dtype: torch.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    cos, sin = random_tensors(device, torch.float32)(2, 1, 70, 64)

    def fused(states: Tensor) -> Tensor:
        return torch.cat(rotate_together(states[:, :4], states[:, 4:], cos, sin, dtype), 1)

    states = random_tensors(device, dtype)(1, 70, 6, 64).transpose(1, 2)
    plain = partial(_plain_rotary, cos=cos, sin=sin)
    return with_gradients(fused, states), with_gradients(plain, states)


@torch.no_grad()
def _gives(stock: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        actual = stock()
        return actual.shape == expected.shape and actual.allclose(expected, rtol=1e-4, atol=1e-5)
    except Exception:  # model code may fail in any way on an input that it did not expect
        return False


NORM_CHECK = SelfCheck("The fused norm", _compare_norms)
ROTARY_CHECK = SelfCheck("The fused rotary embedding", _compare_rotaries)
