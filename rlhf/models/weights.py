"""The weights of a model in training, as a stream of named tensors.

The export and every kind of sampler read the policy through this module. So none of them needs to
know whether it is sharded or has adapters, and none of them changes it.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft import get_peft_model_state_dict
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.distributed.tensors import full_tensor, local_shard
from rlhf.models.adapters.low_rank import (
    Factors,
    experts_delta,
    merge_factors,
    read_factors,
    round_without_bias,
)
from rlhf.models.adapters.quantization import packed_layers

NamedWeights = Iterator[tuple[str, Tensor]]


class ModelWeights:
    """Reads a model's weights under the names that its checkpoint gave them.

    Make it before the model gets adapters or is sharded. Once the model is sharded, every rank
    must read the same weights in the same order. A tensor that needs no gathering or merging is
    the model's own, not a copy.

    Attributes:
        names: The names of all the weights. A tied parameter comes once.
        packed_names: The names of the weights that are stored in 4 bits. They are no parameters,
            and every skeleton already has them.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self.packed_names = [f"{path}.weight" for path in packed_layers(model)]
        self.names = [name for name, _ in model.named_parameters()] + self.packed_names
        # deepcopy takes whatever is in its memo in place of a copy.
        memo = {
            id(weight): nn.Parameter(weight.detach().to("meta"), requires_grad=False)
            for weight in model.parameters()
        }
        self._skeleton = copy.deepcopy(model, memo)
        self._used_in: dict[str, torch.dtype] = {}

    def round_as_used(self, compute_dtype: Callable[[nn.Module], torch.dtype]) -> None:
        """Have `rounded` give each weight as the products of a run in 16 bits have seen it.

        Much of an update is below their resolution. The float32 weights hold that part too, so
        they are another model than the one that was sampled and evaluated.
        """
        name_of = {weight: name for name, weight in self._skeleton.named_parameters()}
        for path, module in self._skeleton.named_modules():
            # A reward model's head multiplies in float32.
            if path != "score" and (dtype := compute_dtype(module)) != torch.float32:
                names = map(name_of.__getitem__, module.parameters(recurse=False))
                self._used_in |= dict.fromkeys(names, dtype)

    def new_skeleton(self) -> PreTrainedModel:
        """Return a copy of the model as it was loaded, with its parameters on the meta device."""
        return copy.deepcopy(self._skeleton)

    def merged(self) -> NamedWeights:
        """Yield every parameter with its adapter folded in. A tied parameter comes once."""
        for name in self.names:
            yield name, self.merged_parameter(name)

    def adapter(self) -> NamedWeights:
        """Yield the parameters that learn, under the names that peft gives them in its files."""
        tensors = get_peft_model_state_dict(self._model, save_embedding_layers=False)
        is_tied = self._model.peft_config["default"].ensure_weight_tying
        for name in sorted(tensors):
            tensor = full_tensor(tensors[name])
            # peft wants a tied matrix under both its names, and a file cannot share it.
            yield f"base_model.model.{name}", tensor.clone() if is_tied else tensor

    def merged_parameter(self, name: str) -> Tensor:
        """Return a parameter with its adapter folded in."""
        layer, attribute = self._locate(name)
        base = self._base_parameter(name)
        while isinstance(layer, ParamWrapper):  # each stack of experts has a wrapper of its own
            if layer.parameter_name == attribute:
                return base + experts_delta(layer)
            layer = layer.base_layer
        factors = self._factors(name)
        if not factors:
            return base
        if layer.fan_in_fan_out:
            return merge_factors(base.T, factors).T.contiguous()
        return merge_factors(base, factors)

    def rounded(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return `merged_parameter` in `dtype`. Plain shards are rounded before they travel."""
        layer, attribute = self._locate(name)
        # Training keeps such an adapter apart from its weight, so the sum must not lose it.
        if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper):
            return round_without_bias(self.merged_parameter(name), dtype, name)
        if isinstance(layer, LoraLayer) or name in self.packed_names:
            return self.merged_parameter(name).to(dtype)
        weight = getattr(layer, attribute).detach()
        return full_tensor(weight.to(self._used_in.get(name, dtype))).to(dtype)

    def sampler_form(self, name: str, dtype: torch.dtype) -> tuple[Tensor, Factors]:
        """Return a parameter in `dtype`, and the factors of an adapter that is not folded in.

        Folded into a weight of 16 or 4 bits, a small adapter would round away. For one of the
        `packed_names`, the tensor is empty.
        """
        if name in self.packed_names:
            return torch.empty(0, dtype=dtype), self._factors(name)
        if dtype.itemsize < 4 and (factors := self._factors(name)):
            return self._base_parameter(name).to(dtype), factors
        return self.merged_parameter(name).to(dtype), ()

    def trained_addresses(self) -> set[int]:
        """Return the addresses of the tensors that the optimiser changes in place."""
        trained = (weight for weight in self._model.parameters() if weight.requires_grad)
        return {local_shard(weight).data_ptr() for weight in trained}

    def _base_parameter(self, name: str) -> Tensor:
        layer, attribute = self._locate(name)
        return full_tensor(getattr(_without_adapter(layer), attribute))

    def _factors(self, name: str) -> Factors:
        """Return the factors of the linear layer whose weight this is, if it has an adapter."""
        layer, attribute = self._locate(name)
        is_linear = isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper)
        return read_factors(layer) if is_linear and attribute == "weight" else ()

    def _locate(self, name: str) -> tuple[Any, str]:
        *path, attribute = name.split(".")
        module = self._model
        for child in path:
            module = getattr(_without_adapter(module), child)
        return module, attribute


def _without_adapter(module: nn.Module) -> nn.Module:
    return module.get_base_layer() if isinstance(module, LoraLayer) else module
