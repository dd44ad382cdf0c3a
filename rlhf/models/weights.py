"""The weights of a model in training, as a stream of named tensors.

The export and every kind of sampler read the policy through this module. So none of them needs to
know whether it is sharded or has adapters, and none of them changes it.
"""

import copy
from collections.abc import Iterator
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.distributed.tensors import full_tensor, local_shard
from rlhf.models.lora import ADAPTER

NamedWeights = Iterator[tuple[str, Tensor]]


class ModelWeights:
    """Reads a model's weights under the names that its checkpoint gave them.

    Make it before the model gets adapters or is sharded. Once the model is sharded, every rank
    must read the same weights in the same order. A tensor that needs no gathering or merging is
    the model's own, not a copy.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._names = [name for name, _ in model.named_parameters()]
        # deepcopy takes whatever is in its memo in place of a copy.
        memo = {
            id(weight): nn.Parameter(weight.detach().to("meta"), requires_grad=False)
            for weight in model.parameters()
        }
        self._skeleton = copy.deepcopy(model, memo)

    def new_skeleton(self) -> PreTrainedModel:
        """Return a copy of the model as it was loaded, with its parameters on the meta device."""
        return copy.deepcopy(self._skeleton)

    def merged(self) -> NamedWeights:
        """Yield every parameter with its adapter folded in. A tied parameter comes once."""
        for name in self._names:
            yield name, self.merged_parameter(name)

    def adapter(self) -> NamedWeights:
        """Yield the parameters that learn, under the names that peft gives them in its files."""
        for name, weight in self._model.named_parameters():
            if weight.requires_grad:
                peft_name = "base_model.model." + name.replace(f".{ADAPTER}.", ".")
                yield peft_name, full_tensor(weight)

    def base_parameter(self, name: str) -> Tensor:
        """Return a parameter without its adapter."""
        layer, attribute = self._locate(name)
        if isinstance(layer, LoraLayer):
            layer = layer.get_base_layer()
        return full_tensor(getattr(layer, attribute))

    def adapter_factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """Return (rank, in) and (out, rank), whose product an adapter adds to this parameter."""
        layer, attribute = self._locate(name)
        if attribute != "weight" or not isinstance(layer, LoraLayer):
            return None
        down = full_tensor(layer.lora_A[ADAPTER].weight)
        up = full_tensor(layer.lora_B[ADAPTER].weight) * layer.scaling[ADAPTER]
        return down, up

    def merged_parameter(self, name: str) -> Tensor:
        """Return a parameter with its adapter folded in."""
        base = self.base_parameter(name)
        factors = self.adapter_factors(name)
        if factors is None:
            return base
        down, up = factors
        delta = up @ down
        layer, _ = self._locate(name)
        return base + (delta.T if layer.fan_in_fan_out else delta)

    def trained_addresses(self) -> set[int]:
        """Return the addresses of the tensors that the optimiser changes in place."""
        trained = (weight for weight in self._model.parameters() if weight.requires_grad)
        return {local_shard(weight).data_ptr() for weight in trained}

    def _locate(self, name: str) -> tuple[Any, str]:
        path, _, attribute = name.rpartition(".")
        return self._model.get_submodule(path), attribute
