"""The copy of the policy that a sampler in this process runs, and how weights reach it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.inference.projections import fused_projections
from rlhf.kernels.cpu.linear import LINEAR_LAYERS, is_supported, prepacked_forward
from rlhf.models.adapters.low_rank import apply_factors
from rlhf.models.adapters.quantization import Nf4Linear
from rlhf.models.fused_layers import fuse_operators
from rlhf.models.precision import Precision, experts_wait_for_device
from rlhf.models.weights import ModelWeights


class WeightSync(Protocol):
    """Carries versions of the policy to a sampler."""

    def capture(self, version: int) -> Callable[[], None]:
        """Take the policy as it is now, and return a function that makes the sampler use it.

        Every rank must call both. A thread that samples ahead calls the second one later.
        """


class SamplerWeight(NamedTuple):
    """One parameter, in the form in which a sampler uses it."""

    name: str
    value: Tensor
    adapter: tuple[Tensor, ...] = ()  # the LoRA factors, unless they are folded into `value`


class LiveWeights:
    """Reads the policy when the sampler starts, which needs no copy while the two take turns."""

    def __init__(self, weights: ModelWeights, precision: Precision) -> None:
        self._weights = weights
        # A tied parameter is listed under each of its names, since their dtypes may differ.
        self._dtypes = {
            name: precision.compute_dtype(module)
            for path, module in weights.new_skeleton().named_modules()
            for name, _ in module.named_parameters(prefix=path, recurse=False)
        }
        self._dtypes |= dict.fromkeys(weights.packed_names, precision.matmul_dtype)

    def capture(self, version: int) -> Callable[[], None]:
        """Do nothing, since `stream` always gives the newest weights."""
        return lambda: None

    def stream(self) -> Iterator[SamplerWeight]:
        """Yield every parameter. If the policy is sharded, every rank must call this."""
        for name, dtype in self._dtypes.items():
            yield SamplerWeight(name, *self._weights.sampler_form(name, dtype))


class SnapshotWeights:
    """Holds a copy of whatever training changes, so that sampling can go on beside it."""

    def __init__(self, weights: ModelWeights, precision: Precision) -> None:
        self._weights = weights
        self._live = LiveWeights(weights, precision)
        self._snapshot: list[SamplerWeight] = []

    def capture(self, version: int) -> Callable[[], None]:
        """Copy the trained weights. See `WeightSync.capture`."""
        trained = self._weights.trained_addresses()
        copies: dict[int, Tensor] = {}

        def protected(tensor: Tensor) -> Tensor:
            address = tensor.data_ptr()
            if address in trained and address not in copies:
                copies[address] = tensor.clone()
            return copies.get(address, tensor)

        snapshot = [
            SamplerWeight(name, protected(value), tuple(map(protected, adapter)))
            for name, value, adapter in self._live.stream()
        ]

        def activate() -> None:
            self._snapshot = snapshot

        return activate

    def stream(self) -> Iterator[SamplerWeight]:
        """Yield every parameter of the version that was last activated."""
        return iter(self._snapshot)


class SamplerModel:
    """Puts a stream of weights into a skeleton of the policy, without copying them.

    Args:
        skeleton: The model, with its parameters on the meta device.
        read_weights: Returns the stream.
        precision: Says how the model computes.
    """

    def __init__(
        self,
        skeleton: PreTrainedModel,
        read_weights: Callable[[], Iterable[SamplerWeight]],
        precision: Precision,
    ) -> None:
        self.model = skeleton
        self.device = precision.device
        self._read_weights = read_weights
        self._precision = precision
        self._placeholders = dict(skeleton.named_parameters(remove_duplicate=False))
        for buffer in skeleton.buffers():
            buffer.data = buffer.data.to(self.device)
        fuse_operators(skeleton, self.device, precision.matmul_dtype)

    @property
    def fits_cuda_graph(self) -> bool:
        """Whether to try decoding through CUDA graphs."""
        if self.device.type != "cuda":
            return False
        # To keep such experts in a graph, transformers would copy one for each token.
        return not experts_wait_for_device(self.model, self.device, self._precision.matmul_dtype)

    @contextmanager
    def loaded(self) -> Iterator[PreTrainedModel]:
        """Yield the model with its weights. Every rank must enter; inside, each runs alone."""
        for weight in self._read_weights():
            self._load(weight)
        try:
            with fused_projections(self.model, self.device):
                for layer in filter(is_supported, self.model.modules()):
                    layer.forward = prepacked_forward(layer)
                with torch.inference_mode(), self._precision.autocast():
                    yield self.model
        finally:
            self._unload()

    def _load(self, weight: SamplerWeight) -> None:
        module, attribute = self._locate(weight.name)
        if weight.adapter:
            _set_adapter(module, weight.adapter, weight.value.dtype)
        if isinstance(module, Nf4Linear) and attribute == "weight":
            return  # it shares its 4-bit weight with the policy
        parameter = getattr(module, attribute)
        if parameter.is_meta:
            setattr(module, attribute, nn.Parameter(weight.value, requires_grad=False))
        else:
            parameter.copy_(weight.value)

    def _unload(self) -> None:
        for name, placeholder in self._placeholders.items():
            module, attribute = self._locate(name)
            setattr(module, attribute, placeholder)
            if isinstance(module, LINEAR_LAYERS):
                vars(module).pop("forward", None)  # it holds a prepacked copy of the weight

    def _locate(self, name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self.model.get_submodule(path), attribute


def _set_adapter(layer: Any, factors: tuple[Tensor, ...], dtype: torch.dtype) -> None:
    """Have a linear layer add an adapter's output to its own."""
    if hasattr(layer, "adapter"):
        for held, factor in zip(layer.adapter, factors, strict=True):
            held.copy_(factor)
    else:
        layer.adapter = tuple(factor.to(dtype, copy=True) for factor in factors)
        layer.register_forward_hook(_add_adapter_output)


def _add_adapter_output(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return apply_factors(layer.adapter, inputs[0], output, layer.bias)
