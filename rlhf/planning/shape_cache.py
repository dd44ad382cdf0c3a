"""Run operators on fake tensors, and remember their outputs' shapes.

Every layer repeats the same operators, and torch's own cache takes several times as long.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map_only

_PLAIN_TYPES = (
    int,
    float,
    str,
    type(None),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


class _Output(NamedTuple):
    """How to make a tensor that an operator returns."""

    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    source: int | None  # the input whose storage it shares
    is_source: bool


class Call:
    """An operator with its arguments.

    Attributes:
        inputs: The tensors among the arguments.
    """

    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func = func
        self.args = args
        self.kwargs = kwargs
        self.inputs: list[Tensor] = []
        self._is_plain = True
        self._skeleton = self._take_apart((*args, *kwargs.items()))

    def key(self) -> Hashable | None:
        """Return what decides the outputs' shapes, or None if they must be worked out each time."""
        if not self._is_plain or torch.Tag.inplace_view in self.func.tags:
            return None
        layouts = [
            (x.shape, x.stride(), x.storage_offset(), x.dtype, getattr(x, "fake_device", None))
            for x in self.inputs
        ]
        return (self.func, self._skeleton, *layouts)

    def _take_apart(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.inputs.append(value)
            return Tensor
        if isinstance(value, list | tuple):
            return tuple([self._take_apart(item) for item in value])
        if not isinstance(value, _PLAIN_TYPES):
            self._is_plain = False
            return None
        return (type(value), value)


class ShapeCache:
    """Runs calls on fake tensors. A real input counts as if it were on `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._outputs: dict[Hashable, Any] = {}

    def run(self, call: Call) -> Any:
        """Return the call's result."""
        key = call.key()
        if key in self._outputs and not self._views_freed_storage(call):
            return self._replay(self._outputs[key], call.inputs)
        args, kwargs = tree_map_only(Tensor, self._as_fake, (call.args, call.kwargs))
        with self._fake_mode:
            result = call.func(*args, **kwargs)
        # An `out` argument may have been resized.
        if key is not None and key == call.key():
            self._outputs[key] = _describe(result, call.inputs)
        return result

    def _views_freed_storage(self, call: Call) -> bool:
        """FSDP2 empties storages, and a view that is made by hand would fill them again."""
        return call.func.is_view and call.inputs[0].untyped_storage().nbytes() == 0

    def _replay(self, output: Any, inputs: list[Tensor]) -> Any:
        if isinstance(output, _Output):
            return self._make(output, inputs)
        if isinstance(output, list | tuple):
            return type(output)([self._replay(item, inputs) for item in output])
        return output

    def _make(self, output: _Output, inputs: list[Tensor]) -> Tensor:
        if output.source is None:
            meta = torch.empty_strided(
                output.shape, output.stride, dtype=output.dtype, device="meta"
            )
        elif output.is_source:
            return inputs[output.source]
        else:
            meta = torch.empty(0, dtype=output.dtype, device="meta")
            storage = inputs[output.source].untyped_storage()
            meta.set_(storage, output.offset, output.shape, output.stride)
        return FakeTensor(self._fake_mode, meta, output.device)

    def _as_fake(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return FakeTensor(self._fake_mode, meta, self._device)


def _describe(result: Any, inputs: list[Tensor]) -> Any:
    if isinstance(result, list):
        return [_describe(item, inputs) for item in result]
    if isinstance(result, tuple):
        return tuple(_describe(item, inputs) for item in result)
    if not isinstance(result, FakeTensor):
        return result
    storage = result.untyped_storage()
    sources = [index for index, x in enumerate(inputs) if x.untyped_storage() is storage]
    same = [index for index in sources if inputs[index] is result]
    return _Output(
        result.shape,
        result.stride(),
        int(result.storage_offset()),
        result.dtype,
        result.fake_device,
        source=next(iter(same + sources), None),
        is_source=bool(same),
    )
