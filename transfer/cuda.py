"""Memory on an NVIDIA GPU.

The pool is allocated by the CUDA driver, not by torch, whose `expandable_segments` have no IPC handle. Copies
and IPC call the driver too. The driver takes plain pointers, so a pull makes no tensor for each span. Its IPC
handles also need no files in /dev/shm, which torch's handles leave behind after `kill -9`.
"""

import contextlib
import importlib.util
import logging
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_uint64, c_void_p
from types import ModuleType
from typing import Any

import numpy as np
import torch

from transfer import driver
from transfer.errors import TransferError, TransportUnavailable
from transfer.memory import Memory
from transfer.spans import Table

_LAZY_PEER_ACCESS = 1


log = logging.getLogger(__name__)


class _Allocation:
    """GPU memory from the driver, which is freed with the last tensor that views it."""

    def __init__(self, nbytes: int) -> None:
        pointer = c_uint64()
        driver.call("cuMemAlloc_v2", byref(pointer), nbytes)
        self.free = weakref.finalize(self, driver.call, "cuMemFree_v2", pointer)
        self.free.atexit = False
        data = pointer.value, False
        self.__cuda_array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": data, "version": 2}


class _TensorMemory(Memory):
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self.nbytes, self.pointer = tensor.numel(), tensor.data_ptr()

    @property
    def tensor(self) -> torch.Tensor:
        return self._tensor


class CudaMemory(_TensorMemory):
    on_host = False

    def __init__(self, nbytes: int, device: str) -> None:
        if not torch.cuda.is_available():
            raise TransferError(f"cannot allocate on {device}: torch finds no GPU")
        self._idle: list[driver.Stream] = []
        try:
            own = torch.empty(0, device=device).device  # unlike `device`, this always has an index
            self.device, self.index = str(own), own.index
            self.card = str(torch.cuda.get_device_properties(self.index).uuid)
            self._context, handle = c_void_p(), c_int()
            driver.call("cuDeviceGet", byref(handle), self.index)
            # The context that torch uses.
            driver.call("cuDevicePrimaryCtxRetain", byref(self._context), handle)
            with torch.cuda.device(own):  # restores this thread's current device on exit
                self.enter()
                torch.cuda.empty_cache()
                self._allocation = _Allocation(nbytes)
                super().__init__(torch.as_tensor(self._allocation, device=own))
                self._blocks = self._load_copy_kernel()
        except (RuntimeError, TransferError) as error:
            raise TransferError(f"cannot allocate {nbytes} bytes on {device}: {error}") from error

    def _load_copy_kernel(self) -> ModuleType | None:
        """Loads the Triton copy kernel by an empty copy. Returns its module, or None if Triton does not work.

        A kernel's first load waits for everything that runs on the GPU. If a pull caused that load, every
        model step would wait behind it.
        """
        if not importlib.util.find_spec("triton"):
            return None
        with self.stream():
            try:
                blocks = importlib.import_module("transfer.blocks")
                blocks.copy_blocks(np.array([[self.pointer, self.pointer, 0]]), self.device)
            except Exception as error:  # Triton needs a C compiler and Python's headers, among other things
                log.warning("pages are copied one by one, since Triton does not work: %s", error)
                return None
        return blocks

    def enter(self) -> None:
        driver.call("cuCtxSetCurrent", self._context)

    def release(self) -> None:
        self.enter()
        self._allocation.free()

    @contextlib.contextmanager
    def stream(self) -> Iterator[driver.Stream]:
        """Yields a stream that nobody else uses, as torch's current stream. Waits for its work on exit."""
        self.enter()
        with driver.beside_captures():
            try:
                stream = self._idle.pop()
            except IndexError:
                stream = driver.Stream()
            try:
                with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle.value or 0, self.device)):
                    yield stream
            finally:
                stream.wait()
                self._idle.append(stream)

    def copy(self, moves: Table) -> None:
        self._copy(moves, self._blocks)

    def copy_from_any_card(self, moves: Table) -> None:
        self._copy(moves, None)

    def _copy(self, moves: Table, blocks: ModuleType | None) -> None:
        with self.stream() as stream:
            if blocks:
                small, moves = blocks.suited(moves)
                if len(small):
                    blocks.copy_blocks(small, self.device)
            for source, destination, nbytes in moves.tolist():
                driver.call("cuMemcpyAsync", destination, source, nbytes, stream.handle)

    def scratch(self, nbytes: int, *, on_host: bool) -> Memory:
        # torch reuses freed memory only within the stream that allocated it. So memory that is allocated on
        # our own stream cannot still be in use by a model step.
        with self.stream():
            device = "cpu" if on_host else self.device
            return _TensorMemory(torch.empty(nbytes, dtype=torch.uint8, device=device, pin_memory=on_host))

    def share(self) -> list[Any]:
        self.enter()
        handle = driver.IpcHandle()
        driver.call("cuIpcGetMemHandle", byref(handle), self.pointer, error=TransportUnavailable)
        return [self.card, bytes(handle), 0]

    def can_attach(self, handle: list[Any]) -> bool:
        """Returns whether `handle` is a well-formed CUDA IPC handle.

        The peer's GPU need not be visible to this process, so only `attach` can tell whether it opens.
        """
        match handle:
            case [str(), bytes(raw), int(offset)]:
                return len(raw) == 64 and offset >= 0
        return False

    def attach(self, handle: list[Any], nbytes: int) -> tuple[int, Callable[[], None]]:
        self.enter()
        _, raw, offset = handle
        base, ipc = c_uint64(), driver.IpcHandle.from_buffer_copy(raw)
        driver.call("cuIpcOpenMemHandle_v2", byref(base), ipc, _LAZY_PEER_ACCESS, error=TransportUnavailable)
        return base.value + offset, lambda: driver.call("cuIpcCloseMemHandle", base)
