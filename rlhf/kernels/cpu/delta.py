"""The decoding step of Qwen3.5's gated delta rule, which changes its state in place.

The reference code of transformers makes five copies of the state for each token, and the state of
a batch is as large as the layer's weights.
"""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

_PARTS = {"conv1d", "norm", "out_proj", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}


def _unit_length(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _step(layer: Any, hidden: Tensor, window: Tensor, state: Tensor) -> Tensor:
    """Return the layer's output (rows, hidden) for one token in each row.

    `window` (rows, channels, kernel) and `state` (rows, heads, key dim, value dim) are updated.
    """
    rows, heads, key_dim, value_dim = state.shape
    window.copy_(torch.cat([window[..., 1:], layer.in_proj_qkv(hidden)[..., None]], -1))
    mixed = F.silu(torch.linalg.vecdot(window, layer.conv1d.weight[:, 0]))
    keys_and_queries, value = mixed.split([2 * layer.key_dim, layer.value_dim], -1)
    probes = _unit_length(keys_and_queries.view(rows, 2, -1, key_dim)).transpose(1, 2)
    probes = probes.repeat_interleave(heads // probes.shape[1], 1)
    query, key = probes.unbind(2)
    strength = layer.in_proj_b(hidden).sigmoid()[..., None]
    rate = layer.A_log.exp() * F.softplus(layer.in_proj_a(hidden) + layer.dt_bias)
    decay = (-rate).exp()[..., None]

    # One pass over the old state answers both the query and the key.
    old_output, old_value = (probes @ state).mul_(decay[..., None]).unbind(2)
    correction = (value.view(rows, heads, value_dim) - old_value) * strength
    state.mul_(decay[..., None]).addcmul_(key[..., None], correction[:, :, None])
    output = old_output + (query * key).sum(-1, keepdim=True) * correction

    gate = layer.in_proj_z(hidden).view(-1, value_dim)
    output = layer.norm(output.view(-1, value_dim) * key_dim**-0.5, gate)
    return layer.out_proj(output.view(rows, -1))


def _forward(layer: Any, hidden_states: Tensor, cache: Any = None, **kwargs: Any) -> Tensor:
    state = None if cache is None else cache.get_recurrent_state(layer.layer_idx)
    if state is None or hidden_states.shape[1] > 1:
        return type(layer).forward(layer, hidden_states, cache, **kwargs)
    cache.increase_count(layer.layer_idx, 0)
    window = cache.get_conv_state(layer.layer_idx)
    return _step(layer, hidden_states[:, 0], window, state)[:, None]


def fuse_delta_steps(model: PreTrainedModel) -> None:
    """Replace the decoding step in a model that only samples, if it is in float32 on the CPU.

    A layer is recognised by its parts, and replaced only if it gives the same output on a probe.
    """
    if model.device.type != "cpu" or torch.is_autocast_enabled("cpu"):
        return
    for layer in model.modules():
        has_parts = {name for name, _ in layer.named_children()} == _PARTS
        if has_parts and _gives_same_output(layer, DynamicCache(config=model.config)):
            layer.forward = functools.partial(_forward, layer)


def _gives_same_output(layer: Any, cache: DynamicCache) -> bool:
    own_forward = functools.partial(type(layer).forward, layer)
    hidden = torch.randn(2, 4, layer.hidden_size, generator=torch.Generator().manual_seed(0))
    own_forward(hidden[:, :2], cache)
    our_cache = copy.deepcopy(cache)
    tokens = hidden[:, 2:].split(1, 1)
    expected = torch.cat([own_forward(token, cache) for token in tokens])
    try:
        actual = torch.cat([_forward(layer, token, our_cache) for token in tokens])
    except (AttributeError, RuntimeError):  # its parts have other shapes
        return False
    return bool((actual - expected).abs().max() <= 1e-4 * expected.abs().max())
