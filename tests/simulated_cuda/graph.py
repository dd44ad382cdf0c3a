"""A CUDA graph on the simulated device.

As on a GPU, a replay runs no Python and reads the very tensors that the capture saw. The capture
itself leaves no result, and raises if the host waits for the device. As in torch 2.12 to 2.14, a
graph that dies takes the cuBLAS workspace of the others with it (pytorch#193402).
"""

from collections import Counter

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated_cuda.counters import note_launch, thread
from tests.simulated_cuda.tensor import tensors_in

_deaths = Counter()  # by stream


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self):
        self._deaths_before = None  # None unless it has a workspace
        self._stream = None
        self._calls = []
        self._overwritten = []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        thread.capturing, self._stream = self, thread.stream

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
        self._deaths_before = _deaths[self._stream]
        with _disable_current_modes(), torch.inference_mode():
            while self._overwritten:
                tensor, before = self._overwritten.pop()
                tensor.copy_(before)
            for *_, outputs in self._calls:
                for output in outputs:
                    output.fill_(torch.nan if output.is_floating_point() else 0)

    def replay(self):
        assert self._deaths_before == _deaths[self._stream], "its workspace has been freed"
        note_launch("graph replay")
        with _disable_current_modes(), torch.inference_mode(), torch._C._DisableAutocast():
            for kernel, args, kwargs, outputs in self._calls:
                results = tensors_in(kernel(*args, **kwargs))
                for output, result in zip(outputs, results, strict=False):
                    output.copy_(result)

    def reset(self):
        _deaths[self._stream] += self._deaths_before is not None
        self._deaths_before = None

    __del__ = reset

    def pool(self):
        return (0, 1)
