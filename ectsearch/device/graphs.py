"""CUDA graph capture and replay, for any number of threads on one GPU."""

import gc
import logging
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, get_ident

import torch
from torch import Tensor

from ectsearch.device import compat
from ectsearch.device.random_state import EAGER_LOCK, use_generator
from ectsearch.device.state_vector import StateVector
from ectsearch.device.streams import get_side_stream
from ectsearch.errors import describe_error

# Eager calls before a capture. They create optimizer state and compiled kernels, which a capture must not do.
EAGER_CALL_COUNT = 1

logger = logging.getLogger(__name__)

_device_is_shared = Event()
_device_is_shared.set()
_exclusive_thread_id: int | None = None


@contextmanager
def use_device_exclusively(device: torch.device) -> Iterator[None]:
    """Block this process's other threads before their next step, and wait until `device` is idle."""
    global _exclusive_thread_id
    with EAGER_LOCK:
        _exclusive_thread_id = get_ident()
        _device_is_shared.clear()
        try:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            yield
        finally:
            _exclusive_thread_id = None
            _device_is_shared.set()


def is_device_error(error: BaseException) -> bool:
    """Return whether `error` may have left the CUDA context unusable, or may be due to another trial's memory."""
    has_device_error_type = isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError)
    return has_device_error_type or (
        isinstance(error, RuntimeError) and re.search(r"CUDA error|Error \[CUDA\]", str(error)) is not None
    )


class GraphRunner:
    """Runs functions that read and write fixed tensors. On a GPU, repeated calls replay one CUDA graph per key.

    The graphs share one memory pool, so a tensor that a function allocates is valid only until the function returns.

    Args:
        device: The device of the tensors.
        cuda_graphs: Whether to capture graphs on a GPU.
        get_state: Returns every tensor that the functions write. A new graph must update them as an eager call does.

    Attributes:
        generator: The source of the functions' random numbers.
        is_capturing_enabled: False on a CPU, and after a capture has failed.
    """

    def __init__(self, device: torch.device, cuda_graphs: bool, get_state: Callable[[], list[Tensor]]) -> None:
        self.device, self.is_capturing_enabled = device, cuda_graphs and device.type == "cuda"
        self.get_state, self.generator = get_state, torch.Generator(device)
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self.call_counts: Counter[Hashable] = Counter()

    def run(self, key: Hashable, function: Callable[[], object]) -> None:
        """Run `function`, which must launch the same kernels on the same tensors whenever `key` is the same."""
        if self.is_capturing_enabled and key in self.graphs:
            if _exclusive_thread_id != get_ident():
                _device_is_shared.wait()
            self.graphs[key].replay()
            return
        self.call_counts[key] += 1
        with use_generator(self.generator):
            if self.is_capturing_enabled and self.call_counts[key] > EAGER_CALL_COUNT:
                self._run_and_capture(key, function)
            else:
                function()

    def _run_and_capture(self, key: Hashable, function: Callable[[], object]) -> None:
        """Run `function` eagerly, then as a graph from the same state. Keep the graph only if the results match."""
        state, random_state = StateVector(self.get_state()), self.generator.get_state()
        initial = state.take_snapshot()
        function()
        expected, expected_random_state = state.take_snapshot(), self.generator.get_state()
        state.restore_snapshot(initial)
        self.generator.set_state(random_state)
        try:
            graph = self._capture(function)
            graph.replay()
            if state.is_close(state.take_snapshot(), expected, initial):
                self.graphs[key] = graph
                return
            reason = "its captured step differs from the eager step"
        except RuntimeError as error:
            if "captur" not in str(error):
                raise
            reason = f"its step cannot be captured ({describe_error(error.__context__ or error)})"
        logger.warning("The model runs without CUDA graphs because %s.", reason)
        state.restore_snapshot(expected)
        # A failed capture leaves its generator unusable.
        self.generator = torch.Generator(self.device).set_state(expected_random_state)
        self.is_capturing_enabled = False

    def _capture(self, function: Callable[[], object]) -> torch.cuda.CUDAGraph:
        # This avoids torch.cuda.graph, which synchronizes the device and so waits for the steps of all other trials.
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        if free_bytes < total_bytes / 2:
            torch.cuda.empty_cache()  # a capture cannot release the pools of finished trials
        graph = torch.cuda.CUDAGraph()
        pool = next((existing_graph.pool() for existing_graph in self.graphs.values()), torch.cuda.graph_pool_handle())
        caller_stream, capture_stream = torch.cuda.current_stream(self.device), get_side_stream(self.device, "capture")
        capture_stream.wait_stream(caller_stream)
        with _isolate_capture(), torch.cuda.stream(capture_stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                try:
                    graph.capture_end()
                except RuntimeError:
                    with suppress(RuntimeError):  # some torch versions have already ended the allocation
                        compat.end_pool_allocation(self.device, pool)
                    raise
        caller_stream.wait_stream(capture_stream)
        return graph


@contextmanager
def _isolate_capture() -> Iterator[None]:
    """Disable garbage collection, and allocate separate cuBLAS workspaces for the capture.

    Destroying a graph during a capture invalidates the capture, and concurrent graphs must not share a workspace.
    """
    was_gc_enabled = gc.isenabled()
    gc.disable()
    compat.clear_cublas_workspaces()
    try:
        yield
    finally:
        compat.clear_cublas_workspaces()
        if was_gc_enabled:
            gc.enable()
