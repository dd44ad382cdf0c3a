"""A CUDA graph on the simulated device.

As on a GPU, a replay runs no Python and reads the very tensors that the capture saw. The capture
itself leaves no result, and raises if the host waits for the device.
"""

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated_cuda.counters import note_launch, thread
from tests.simulated_cuda.tensor import tensors_in


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self):
        self._calls = []
        self._overwritten = []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        thread.capturing = self

    def record(self, operator, kernel, args, kwargs):
        """Run a kernel for the shape of its result, and remember it."""
        written = []
        for index, parameter in enumerate(operator._schema.arguments):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                written += tensors_in(args[index] if index < len(args) else kwargs[parameter.name])
        self._overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = kernel(*args, **kwargs)
        self._calls.append((kernel, args, kwargs, [] if written else tensors_in(result)))
        return result

    def capture_end(self):
        thread.capturing = None
        with _disable_current_modes(), torch.inference_mode():
            while self._overwritten:
                tensor, before = self._overwritten.pop()
                tensor.copy_(before)
            for *_, outputs in self._calls:
                for output in outputs:
                    output.fill_(torch.nan if output.is_floating_point() else 0)

    def replay(self):
        note_launch("graph replay")
        with _disable_current_modes(), torch.inference_mode(), torch._C._DisableAutocast():
            for kernel, args, kwargs, outputs in self._calls:
                results = tensors_in(kernel(*args, **kwargs))
                for output, result in zip(outputs, results, strict=False):
                    output.copy_(result)

    def pool(self):
        return (0, 1)
