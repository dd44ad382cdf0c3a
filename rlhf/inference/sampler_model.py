"""The policy as a plain, whole model: what the sampler runs and what is exported."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.distributed.world import World, local_shard
from rlhf.kernels.cpu.linear import LINEAR_LAYERS, prepacked_forward
from rlhf.models.lora import adapter_factors, base_parameter, merged_parameter


def _set_adapter(layer: Any, down: Tensor, up: Tensor) -> None:
    """In bf16 an adapter stays beside its layer: folded into the weight, a small change would round away."""
    if not hasattr(layer, "adapter"):
        layer.adapter = down.bfloat16(), up.bfloat16()
        layer.register_forward_hook(
            lambda it, rows, output: output + rows[0] @ it.adapter[0].T @ it.adapter[1].T
        )
    torch._foreach_copy_(layer.adapter, [down, up])


class InferenceCopy:
    """Borrows the policy's weights when asked: gathered if sharded, and in float32 with adapters folded in.

    A weight that needs neither is not copied. The policy's own weights are never touched, so they cannot drift.
    """

    def __init__(self, source: PreTrainedModel, world: World, static: bool = False) -> None:
        """Make it before `source` gets adapters or is sharded. A `static` copy keeps its addresses, for CUDA graphs."""
        self.source, self._world, self._static = source, world, static
        self.detached = False  # set when it samples while the policy trains
        self._held: list[tuple[Tensor, list[Tensor]]] = []
        empty = {
            id(weight): nn.Parameter(weight.detach().to("meta"), False)
            for weight in source.parameters()
        }
        self.model = copy.deepcopy(source, empty)
        self.blank = copy.deepcopy(
            self.model
        )  # never given weights, so it can be saved while `model` runs
        self._slots = [
            (path, module, name, weight)
            for path, module in self.model.named_modules()
            for name, weight in module.named_parameters(recurse=False)
        ]
        self._names = [key for key, _ in source.named_parameters()]
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(world.device)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Collective: the checkpoint's parameters by name, a tied one once."""
        for key in self._names:
            path, _, name = key.rpartition(".")
            yield key, merged_parameter(self.source.get_submodule(path), name)

    def capture(self, version: int) -> Callable[[], None]:
        """Collective. Only a copy that is `detached` has to hold the weights; any other reads them when it runs."""
        if not self.detached:
            return lambda: None
        trained = {
            local_shard(weight).data_ptr()
            for weight in self.source.parameters()
            if weight.requires_grad
        }
        copies: dict[int, Tensor] = {}

        def own(tensor: Tensor) -> Tensor:
            address = tensor.data_ptr()
            if address in trained and address not in copies:
                copies[address] = tensor.clone()
            return copies.get(address, tensor)

        held = [
            (own(weight), [own(factor) for factor in factors]) for weight, factors in self._borrow()
        ]
        return lambda: setattr(self, "_held", held)

    def _borrow(self) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
        """Collective: each slot's weight, and the factors of an adapter that stays beside it."""
        for path, module, name, _ in self._slots:
            source = self.source.get_submodule(path)
            if self._world.bf16 and isinstance(module, LINEAR_LAYERS):
                weight = base_parameter(
                    source, name
                ).bfloat16()  # once, instead of by autocast for each token
                yield weight, (adapter_factors(source) or ()) if name == "weight" else ()
            else:
                yield merged_parameter(source, name), ()

    @contextmanager
    def current(self) -> Iterator[PreTrainedModel]:
        """Collective on entry, unless captured weights are held. Inside, the model runs on this rank alone."""
        for (_, module, name, _), (weight, factors) in zip(
            self._slots, self._held or self._borrow(), strict=True
        ):
            if factors:
                _set_adapter(module, *factors)
            if getattr(module, name).is_meta:
                setattr(module, name, nn.Parameter(weight, False))
            else:
                getattr(module, name).copy_(weight)
        for layer in () if self._static else self.model.modules():
            if faster := prepacked_forward(layer):
                layer.forward = faster
        try:
            with (
                torch.no_grad() if self._static else torch.inference_mode(),
                self._world.autocast(),
            ):
                yield self.model
        finally:
            if not self._static:
                for _, module, name, empty in self._slots:
                    setattr(module, name, empty)
                    vars(module).pop("forward", None)
