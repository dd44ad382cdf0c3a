"""A device whose tensors have shapes and no numbers, beside a host whose tensors are real.

The step's bookkeeping on the host therefore runs as it always does. Whatever the host reads from
the device is 1.
"""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rlhf.planning.ledger import Ledger
from rlhf.utils.devices import PLANNED_GPU, is_planned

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

aten = torch.ops.aten
_GET_DEVICE = torch.ops.prim.device.default
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_FSDP_DEVICE = "torch.distributed.fsdp._fully_shard._fully_shard._get_device_from_mesh"
_HOST = torch.device("cpu")
_DATA: Any = torch._C.TensorBase.data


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
    """Runs calls on fake tensors. A real input counts as if it were on `device`.

    Every layer repeats the same operators, and torch's own cache takes several times as long.
    """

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


@contextmanager
def fake_device(
    device: torch.device, ledger: Ledger, capacity: int, num_ranks: int
) -> Iterator[None]:
    """Make the tensors of a planned device fake, and enter them in the ledger.

    Code that asks CUDA about memory is answered from the ledger, for a card of `capacity` bytes.
    Collectives send nothing, and the process must be in no process group.
    """
    resize, embedding = UntypedStorage.resize_, F.embedding

    def lookup(tokens: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
        if not options.get("sparse"):
            return embedding(tokens, weight, *args, **options)
        # A sparse gradient is small, and has no fake form.
        return weight.detach()[tokens].requires_grad_(weight.requires_grad)

    def resize_and_note(storage: UntypedStorage, size: int) -> UntypedStorage:
        resize(storage, size)
        ledger.update(storage)
        return storage

    answers: dict[str, Any] = {
        "mem_get_info": lambda _: (capacity - ledger.allocated, capacity),
        "memory_allocated": lambda _: ledger.allocated,
        "memory_reserved": lambda _: ledger.allocated,
        "max_memory_allocated": lambda _: ledger.peak,
        "reset_peak_memory_stats": lambda _: setattr(ledger, "peak", ledger.allocated),
    }
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=num_ranks)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(patch(_FSDP_DEVICE, lambda mesh: device))
        stack.enter_context(patch.object(F, "embedding", lookup))
        stack.enter_context(patch.object(UntypedStorage, "resize_", resize_and_note))
        stack.enter_context(patch.object(torch.utils, "swap_tensors", _swap))
        stack.enter_context(patch.object(Tensor, "data", property(_DATA.__get__, _set_data)))
        stack.enter_context(patch.object(FakeTensor, "tolist", _ones_as_list))
        stack.enter_context(patch.object(FakeTensor, "data_ptr", _address))
        if device == PLANNED_GPU:  # It is a CPU to torch, but must take none of a CPU's branches.
            is_cpu = property(lambda tensor: tensor.fake_device != PLANNED_GPU)
            stack.enter_context(patch.object(FakeTensor, "is_cpu", is_cpu))
            stack.enter_context(patch.object(F, "rms_norm", _FusedNorm.apply))
        # In inference mode, operators that are made of others would hide what they allocate.
        stack.enter_context(patch.object(torch, "inference_mode", torch.no_grad))
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, answer))
        stack.enter_context(_FakeDeviceMode(device, ledger))
        yield


class _FusedNorm(torch.autograd.Function):
    """Holds what CUDA's `rms_norm` does. A CPU takes it apart, and also keeps the parts."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, shape: Any, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return inputs.new_empty(inputs.shape)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = map(torch.empty_like, ctx.saved_tensors)
        return inputs, None, weight, None


def _ones_as_list(tensor: Tensor) -> Any:
    return torch.ones(tensor.shape, dtype=tensor.dtype).tolist()


def _address(tensor: Tensor) -> int:
    """Tell storages apart, as an address would."""
    return tensor.untyped_storage()._cdata


def _swap(first: Tensor, second: Tensor) -> None:
    """Do what `swap_tensors` does, which moves a module, but which refuses most fake tensors."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    """Let `tensor.data = ...` take a tensor between the host and the device."""
    if isinstance(tensor, FakeTensor) == isinstance(data, FakeTensor):
        _DATA.__set__(tensor, data)
        if isinstance(tensor, FakeTensor) and isinstance(data, FakeTensor):
            tensor.fake_device = data.fake_device
    elif isinstance(tensor, torch.nn.Parameter):
        _swap(tensor, torch.nn.Parameter(data, tensor.requires_grad))
    else:
        _swap(tensor, data.detach())


class _FakeDeviceMode(TorchDispatchMode):
    """Runs an operator on fake tensors if it touches the device, and else for real."""

    def __init__(self, device: torch.device, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger
        self._shapes = ShapeCache(device)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and the wrapper that hides a mode from that is slow

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is _GET_DEVICE:
            return args[0].fake_device
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE_MODE) is not None:
            return func(*args, **kwargs)  # torch is working out shapes of its own
        if DTensor in types:
            return NotImplemented  # it comes back as operators on the local shard
        call = Call(func, args, kwargs)
        has_fakes = any(isinstance(tensor, FakeTensor) for tensor in call.inputs)
        target = kwargs.get("device")
        is_copy = func is aten._to_copy.default
        reads_weight = is_copy and target == _HOST and _is_blank_weight(args[0])
        if not (has_fakes or reads_weight or (target is not None and is_planned(target))):
            return func(*args, **kwargs)

        if func is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        if is_copy and target == _HOST and _is_result(args[0]):
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if func._schema.is_mutable and _is_real(args[0]):
            return args[0]
        result = self._shapes.run(self._without_numbers(call))
        self._note(func, call.inputs, result)
        return result

    def _without_numbers(self, call: Call) -> Call:
        """Replace a call whose output's shape needs numbers. A mask then picks every entry."""
        func = call.func
        if func.name() == "mkldnn::_reorder_linear_weight":  # its layout has no fake form
            return Call(aten.clone.default, call.args[:1], {})
        if func is aten.addmm.dtype_out:  # its fake form in torch 2.11 mistakes the arguments
            return Call(aten.zero_.default, (call.kwargs["out"],), {})
        if func is aten.nonzero.default and call.args[0].ndim == 1:
            mask = call.args[0]
            return Call(aten.new_empty.default, (mask, (len(mask), 1)), {"dtype": torch.long})
        if func is aten.index.Tensor:
            tensor, indices = call.args
            return Call(func, (tensor, [_as_positions(index) for index in indices]), {})
        return call

    def _note(self, func: Any, inputs: list[Tensor], result: Any) -> None:
        if func.namespace in ("c10d", "_c10d_functional"):
            self._ledger.exchanged[self._ledger.phase] += _received_bytes(func, inputs, result)
        if func.is_view:
            return
        for tensor in [result] if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(tensor, FakeTensor):
                self._ledger.add(tensor.untyped_storage(), on_host=tensor.fake_device == _HOST)


def _is_blank_weight(tensor: Tensor) -> bool:
    """Whether it is the single number that a planned run reads in place of a weight."""
    return tensor.is_cpu and tensor.numel() > 1 and not any(tensor.stride())


def _is_result(tensor: Tensor) -> bool:
    """Whether the host wants a tensor's numbers, unlike those of offloaded weights and states."""
    is_offloaded = isinstance(tensor, torch.nn.Parameter) or tensor.ndim > 2
    return is_planned(tensor.device) and not is_offloaded


def _as_positions(index: Tensor | None) -> Tensor | None:
    if index is not None and index.dtype == torch.bool and index.ndim == 1:
        return torch.empty(len(index), dtype=torch.long)
    return index


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, FakeTensor)


def _received_bytes(func: Any, inputs: list[Tensor], result: Any) -> int:
    """Return about what a rank receives in a collective, on a ring of many ranks."""
    name = func.__name__.replace("_", "")
    if not name.startswith(("allgather", "allreduce", "alltoall", "reducescatter", "broadcast")):
        return 0
    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    size = max((tensor.nbytes for tensor in inputs + outputs), default=0)
    return 2 * size if name.startswith("allreduce") else size
