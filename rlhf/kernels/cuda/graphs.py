"""Replay a function's launches as a CUDA graph, which costs the host a single launch."""

import logging
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.kernels.cuda.self_check import are_fast_paths_allowed, check_close, report_failure

logger = logging.getLogger(__name__)


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        self.graph.replay()
        return self.output


class GraphRunner:
    """Runs functions through graphs, each of which is captured when it is first needed.

    The first graph after each `clear` is checked against its function. If that or any capture
    fails, the log says so, and from then on the functions are simply called. A lack of memory ends
    the graphs only until the next `clear`.

    Only the main thread can find out safely whether a function makes the host wait. So another
    thread captures nothing until the main one has.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_usable = are_fast_paths_allowed()
        self._stream = torch.cuda.Stream(device)
        self._graphs: dict[Hashable, _Captured] = {}
        # All graphs share one pool of memory, which lives only as long as one of them does. It is
        # always the first: a graph that dies frees the cuBLAS workspace that the stream's other
        # graphs still use (pytorch#193402), so graphs may die only all together.
        self._pool_holder: torch.cuda.CUDAGraph | None = None
        self._is_paused = False
        self._is_tight = False  # whether memory has ever run out in a capture
        self._is_probed = False

    def run(self, key: Hashable, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`, in a tensor that the next call may overwrite.

        `key` names the function and the shapes. Until `clear`, any other tensor that the function
        uses must keep its address. It must do no harm to call the function twice.
        """
        may_capture = self._is_usable and not self._is_paused
        if may_capture and key not in self._graphs and (self._is_probed or _on_main_thread()):
            self._add_graph(key, function, inputs)
        if key not in self._graphs:
            return function(*inputs)
        return self._graphs[key].replay(inputs)

    def clear(self) -> None:
        """Forget the graphs, so that the tensors which they use may be freed."""
        self._graphs.clear()
        self._is_paused = False

    def _add_graph(
        self, key: Hashable, function: Callable[..., Tensor], inputs: Sequence[Tensor]
    ) -> None:
        expected = None if self._graphs else function(*inputs)
        try:
            if expected is not None:
                # Libraries set themselves up for a stream on first use, which no graph may hold.
                with self._on_own_stream(), _forbidding_syncs():
                    function(*inputs)
                self._is_probed = True
            if self._is_tight:  # During a capture, the allocator cannot give its cache back.
                torch.cuda.empty_cache()
            self._graphs[key] = self._capture(function, inputs)
            if expected is not None:
                check_close(self._graphs[key].replay(inputs), expected, expected.dtype)
        except torch.OutOfMemoryError:
            logger.warning("No memory was left for a CUDA graph, so this rollout decodes without.")
            self.clear()
            self._is_paused = self._is_tight = True
        except Exception as error:  # model code may do anything that a graph cannot hold
            report_failure("Decoding through CUDA graphs", error)
            self._is_usable = False
            self._pool_holder = None
            self.clear()

    def _capture(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> _Captured:
        """Record the function. `torch.cuda.graph` would also empty the allocator's cache."""
        buffers = [tensor.clone() for tensor in inputs]
        graph = torch.cuda.CUDAGraph()
        pool = self._pool_holder.pool() if self._pool_holder else None
        with self._on_own_stream():
            # The generator gets state here that outlives the graph, and is changed in any mode.
            with torch.inference_mode(False):
                # Another thread may train meanwhile.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                output = function(*buffers)
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                graph.reset()  # A traceback could keep it until other graphs are in use.
                raise
            graph.capture_end()
        self._pool_holder = self._pool_holder or graph
        return _Captured(graph, buffers, output)

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        usual_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual_stream)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            usual_stream.wait_stream(self._stream)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _forbidding_syncs() -> Iterator[None]:
    """Raise a harmless error where the host waits for the device, which would wreck a capture."""
    # The switch holds for all threads, so it is left alone while the main one may be training.
    if not _on_main_thread():
        yield
        return
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
