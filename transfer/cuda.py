"""Memory on an NVIDIA GPU.

torch allocates; copies and IPC call the driver. It takes plain pointers, so a pull makes no tensor for each
span, and its IPC handles need none of the files in /dev/shm that torch's leave behind after `kill -9`.
"""

import ctypes
import functools
import importlib.util
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import ModuleType
from typing import Any

import torch

from transfer.errors import TransferError, TransportUnavailable
from transfer.memory import Memory
from transfer.spans import Table

_STREAM_NON_BLOCKING = 1  # does not wait for the default stream, on which the model computes
_EVENT_BLOCKING_UNTIMED = 1 | 2  # waiting for it sleeps, where waiting for a stream spins
_CAPTURE_RELAXED = 2
_LAZY_PEER_ACCESS = 1


class _IpcHandle(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 64),)


SIGNATURES: dict[str, list[Any]] = {
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "cuStreamCreate": [POINTER(c_void_p), c_uint],
    "cuEventCreate": [POINTER(c_void_p), c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuMemcpyAsync": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuMemGetAddressRange_v2": [POINTER(c_uint64), POINTER(c_size_t), c_uint64],
    "cuIpcGetMemHandle": [POINTER(_IpcHandle), c_uint64],
    "cuIpcOpenMemHandle_v2": [POINTER(c_uint64), _IpcHandle, c_uint],
    "cuIpcCloseMemHandle": [c_uint64],
}


@functools.cache
def _driver() -> dict[str, Any]:
    library = ctypes.CDLL("libcuda.so.1")
    return {name: ctypes.CFUNCTYPE(c_int, *types)((name, library)) for name, types in SIGNATURES.items()}


def _call(name: str, *arguments: Any, error: type[TransferError] = TransferError) -> None:
    if code := _driver()[name](*arguments):
        text = c_char_p()
        _driver()["cuGetErrorName"](code, byref(text))
        raise error(f"{name} failed: {text.value.decode() if text.value else code}")


@functools.cache
def _blocks() -> ModuleType | None:
    return importlib.import_module("transfer.blocks") if importlib.util.find_spec("triton") else None


def _card(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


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
        try:
            super().__init__(torch.empty(nbytes, dtype=torch.uint8, device=device))
        except RuntimeError as error:
            raise TransferError(f"cannot allocate {nbytes} bytes on {device}: {error}") from error
        self.device, self.index = str(self.tensor.device), self.tensor.device.index
        self.card = _card(self.index)
        self._idle: list[tuple[c_void_p, c_void_p]] = []  # a stream and its event, for one copy at a time
        self._context, handle = c_void_p(), c_int()
        _call("cuDeviceGet", byref(handle), self.index)
        _call("cuDevicePrimaryCtxRetain", byref(self._context), handle)  # the context that torch uses

    def enter(self) -> None:
        _call("cuCtxSetCurrent", self._context)

    def copy(self, moves: Table) -> None:
        self.enter()
        # In the default mode, waiting here would spoil a graph that another thread is capturing.
        mode = c_int(_CAPTURE_RELAXED)
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            self._copy(moves)
        finally:
            _call("cuThreadExchangeStreamCaptureMode", byref(mode))

    def _copy(self, moves: Table) -> None:
        try:
            stream, event = self._idle.pop()
        except IndexError:
            stream, event = c_void_p(), c_void_p()
            _call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
            _call("cuEventCreate", byref(event), _EVENT_BLOCKING_UNTIMED)
        try:
            if blocks := _blocks():
                small, moves = blocks.suited(moves)
                if len(small):
                    with torch.cuda.stream(torch.cuda.ExternalStream(stream.value or 0, self.device)):
                        blocks.copy_blocks(small, self.device)
            for source, destination, nbytes in moves.tolist():
                _call("cuMemcpyAsync", destination, source, nbytes, stream)
        finally:
            _call("cuEventRecord", event, stream)
            _call("cuEventSynchronize", event)
            self._idle.append((stream, event))

    def scratch(self, nbytes: int, *, on_host: bool) -> Memory:
        self.enter()
        if on_host:
            return _TensorMemory(torch.empty(nbytes, dtype=torch.uint8, pin_memory=True))
        # torch recycles a block within the stream that allocated it, where kernels may still be using it.
        tensor = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        torch.cuda.current_stream(self.device).synchronize()
        return _TensorMemory(tensor)

    def share(self) -> list[Any]:
        self.enter()
        # A handle stands for a whole allocation, of which torch may have given this pool a part.
        base, size, handle = c_uint64(), c_size_t(), _IpcHandle()
        _call("cuMemGetAddressRange_v2", byref(base), byref(size), self.pointer, error=TransportUnavailable)
        _call("cuIpcGetMemHandle", byref(handle), base, error=TransportUnavailable)
        return [self.card, bytes(handle), self.pointer - base.value]

    def can_attach(self, handle: list[Any]) -> bool:
        match handle:
            case [str(card), bytes(raw), int(offset)] if len(raw) == 64 and offset >= 0:
                return card == self.card or any(
                    _card(index) == card and torch.cuda.can_device_access_peer(self.index, index)
                    for index in range(torch.cuda.device_count())
                )
        return False

    def attach(self, handle: list[Any], nbytes: int) -> tuple[int, Callable[[], None]]:
        self.enter()
        _, raw, offset = handle
        base, ipc = c_uint64(), _IpcHandle.from_buffer_copy(raw)
        _call("cuIpcOpenMemHandle_v2", byref(base), ipc, _LAZY_PEER_ACCESS, error=TransportUnavailable)
        return base.value + offset, lambda: _call("cuIpcCloseMemHandle", base)
