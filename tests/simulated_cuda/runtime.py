"""Make torch believe that this process has CUDA devices."""

import ctypes
import importlib
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._device import _device_constructors

from tests.simulated_cuda import counters, guard, kernels
from tests.simulated_cuda.counters import thread
from tests.simulated_cuda.graph import Graph
from tests.simulated_cuda.tensor import CudaTensor, DeviceMode

PROPERTIES = SimpleNamespace(
    name="Simulated H100",
    major=9,
    minor=0,
    total_memory=80 * 10**9,
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)
_registrations = []


def is_installed():
    """Whether this process runs on the simulated device."""
    return bool(_registrations)


def install():
    """Add the device to this process, for good."""
    if reason := guard.obstacle():
        raise SystemExit(reason)
    # These look at the hardware when they are imported, and would then reach for the real driver.
    for name in ("accelerate", "peft", "torch._dynamo", "torch.distributed.fsdp"):
        importlib.import_module(name)
    with suppress(ImportError):
        importlib.import_module("bitsandbytes")
    ctypes.CDLL(str(guard.build()))
    _replace_cuda_module()
    _replace_tensor_functions()
    _replace_nccl()

    # An operator that has no kernel for CUDA is taken apart before the device sees it.
    library = torch.library.Library("aten", "IMPL")
    library.impl("_fused_rms_norm", kernels.KERNELS[kernels.aten._fused_rms_norm.default], "CUDA")
    _registrations.append(library)

    start_thread = threading.Thread._bootstrap_inner

    def start_thread_with_device(self):
        _enter_thread()
        start_thread(self)

    threading.Thread._bootstrap_inner = start_thread_with_device
    _enter_thread()


def _enter_thread():
    torch.autograd.set_multithreading_enabled(False)  # it has no queue for this device
    DeviceMode().__enter__()


class _Stream:
    """A stream, an event or a context. Work is done at once, so there is nothing to wait for."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return _Stream

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass


@contextmanager
def _on_stream(stream):
    outer, thread.stream = thread.stream, stream
    try:
        yield
    finally:
        thread.stream = outer


@contextmanager
def as_a_t4():
    """Have a card without bf16 and without flash attention."""
    PROPERTIES.major, PROPERTIES.minor = 7, 5
    try:
        yield
    finally:
        PROPERTIES.major, PROPERTIES.minor = 9, 0


def _returning(value):
    return lambda *args, **kwargs: value


def _set_device(device):
    thread.device_index = device if isinstance(device, int) else torch.device(device).index
    torch._C._accelerator_setDeviceIndex(thread.device_index)  # `.to("cuda")` asks the guard


def _replace_cuda_module():
    vars(torch.cuda).update(
        _lazy_init=_returning(None),
        is_available=_returning(True),
        device_count=_returning(2),
        current_device=lambda: thread.device_index,
        set_device=_set_device,
        is_bf16_supported=lambda including_emulation=True: (
            including_emulation or PROPERTIES.major > 7
        ),
        get_device_name=_returning(PROPERTIES.name),
        get_device_capability=lambda device=None: (PROPERTIES.major, PROPERTIES.minor),
        get_device_properties=_returning(PROPERTIES),
        mem_get_info=_returning((PROPERTIES.total_memory, PROPERTIES.total_memory)),
        memory_allocated=_returning(0),
        memory_reserved=_returning(0),
        max_memory_allocated=_returning(0),
        reset_peak_memory_stats=_returning(None),
        empty_cache=_returning(None),
        manual_seed_all=_returning(None),
        synchronize=lambda device=None: counters.note_sync(),
        get_sync_debug_mode=lambda: counters.sync_debug_mode,
        set_sync_debug_mode=lambda mode: setattr(counters, "sync_debug_mode", mode),
        is_current_stream_capturing=lambda: thread.capturing is not None,
        CUDAGraph=Graph,
        Stream=_Stream,
        Event=_Stream,
        current_stream=_Stream,
        stream=_on_stream,
    )


def _replace_tensor_functions():
    """Replace the functions that reach the device beneath the dispatcher."""
    torch.nn.functional.scaled_dot_product_attention = kernels.scaled_dot_product_attention
    _device_constructors()  # `with torch.device(...)` must remember the real `torch.tensor`
    make_tensor = torch.tensor

    def tensor(data, *, device=None, **options):
        if device is not None and torch.device(device).type == "cuda":
            return make_tensor(data, **options).to(device)
        return make_tensor(data, device=device, **options)

    torch.tensor = tensor
    data = torch._C.TensorBase.data

    def set_data(self, new):
        if isinstance(self, CudaTensor) != isinstance(new, CudaTensor):
            torch.utils.swap_tensors(self, new.detach().requires_grad_(self.requires_grad))
            return
        data.__set__(self, new)
        if isinstance(new, CudaTensor):
            self.host = new.host

    torch.Tensor.data = property(data.__get__, set_data)


def _replace_nccl():
    init_process_group = dist.init_process_group

    def init_gloo(backend=None, **options):
        init_process_group("cpu:gloo,cuda:gloo", **options)

    dist.init_process_group = init_gloo
    dist.Logger.set_runtime_stats_and_log = _returning(None)  # DDP's timer needs real events
