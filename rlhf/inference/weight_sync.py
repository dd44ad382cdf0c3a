"""How the policy's weights reach a sampler that runs in this process."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from rlhf.models.precision import Precision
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
