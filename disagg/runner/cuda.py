"""The runner's operations that exist only on a GPU: pinned copies, events and CUDA graphs.

Steps run in order on the default stream. Under Triton's interpreter, where each call has ended when it
returns, `DeviceQueue` stands in for `Cuda`, so that the rest of the runner can be tested without a GPU.
"""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

# Several workers can share a process. CUDA allows a process one graph capture at a time, and none while a
# thread synchronizes the whole device.
_whole_device = threading.Lock()


class DeviceQueue:
    """The interface for queueing work on a device, implemented for one that does all work at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def enter(self) -> None:
        """Makes the device current on this thread."""

    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Queues a copy of `array` to the device. The caller may reuse the array at once."""
        source = self._staged(torch.from_numpy(array))
        target = torch.empty_like(source, device=self.device) if into is None else into
        return target.copy_(source, non_blocking=True)

    def _staged(self, tensor: Tensor) -> Tensor:
        return tensor

    def download(self, tensor: Tensor) -> Tensor:
        """Queues a copy of `tensor` to the host, which is valid only after waiting for a later `fence`."""
        return tensor.clone()

    def fence(self) -> Callable[[], None]:
        """Returns a function that waits for all the work queued so far. Any thread may call it."""
        return lambda: None

    def record(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Captures `compute` without running it, and returns a function that replays it on the same memory.

        `compute` must have run before, so that its kernels are compiled and loaded. All graphs share their
        memory, so the tensor that a replay returns is valid only until the next replay of any graph.
        """
        return compute

    def forget_graphs(self) -> None:
        """Readies the device for new graphs, once all earlier ones have been dropped."""

    def total_bytes(self) -> int:
        """Returns the size of the device's memory. Host memory counts as 0."""
        return 0

    def peak_bytes(self, action: Callable[[], object]) -> int:
        """Runs `action`, and returns the peak device memory that it took. Host memory counts as 0."""
        action()
        return 0


class Cuda(DeviceQueue):
    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.empty(0, device=device).device)  # resolves "cuda" to a device with an index
        self._capture_stream = torch.cuda.Stream(self.device)
        self._graph_memory = torch.cuda.graph_pool_handle()

    def enter(self) -> None:
        torch.cuda.set_device(self.device)

    def _staged(self, tensor: Tensor) -> Tensor:
        # torch reuses a pinned buffer only once the copies that were queued from it have ended.
        return tensor.pin_memory()

    def download(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)

    def fence(self) -> Callable[[], None]:
        event = torch.cuda.Event(blocking=True)  # the waiter sleeps, rather than spins
        event.record()

        def wait() -> None:
            self.enter()
            event.synchronize()

        return wait

    def record(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), self._capture_stream
        stream.wait_stream(torch.cuda.current_stream())
        # `torch.cuda.graph` would first wait for the whole device, and so for the transfers that are running.
        with _whole_device, _collector_paused(), torch.cuda.stream(stream):
            # In the default mode, a transfer's or NCCL's thread that calls CUDA would spoil the capture.
            graph.capture_begin(self._graph_memory, capture_error_mode="thread_local")
            try:
                result = compute()
            finally:
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def forget_graphs(self) -> None:
        # torch refuses to capture into a memory pool whose last graph has gone.
        self._graph_memory = torch.cuda.graph_pool_handle()

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[1]

    def peak_bytes(self, action: Callable[[], object]) -> int:
        with _whole_device:
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            action()
            peak = torch.cuda.max_memory_allocated() - before
            torch.cuda.empty_cache()
        return peak


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which must not free an earlier runner while a graph is captured.

    Destroying that runner's graphs, or unpinning its n-gram table, would spoil the capture.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
