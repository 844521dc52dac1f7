"""The calls that we make into CUDA's driver, and a stream that is not one of torch's."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from transfer.errors import TransferError

_STREAM_NON_BLOCKING = 1  # the stream does not wait for the default stream, on which the model computes
_EVENT_BLOCKING_UNTIMED = 1 | 2  # a wait for such an event sleeps, whereas a wait for a stream spins
_CAPTURE_RELAXED = 2


class IpcHandle(ctypes.Structure):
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
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemcpyAsync": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuIpcGetMemHandle": [POINTER(IpcHandle), c_uint64],
    "cuIpcOpenMemHandle_v2": [POINTER(c_uint64), IpcHandle, c_uint],
    "cuIpcCloseMemHandle": [c_uint64],
}


@functools.cache
def _functions() -> dict[str, Any]:
    library = ctypes.CDLL("libcuda.so.1")
    return {name: ctypes.CFUNCTYPE(c_int, *types)((name, library)) for name, types in SIGNATURES.items()}


def call(name: str, *arguments: Any, error: type[TransferError] = TransferError) -> None:
    """Calls the driver's function `name`, and raises `error` if it fails."""
    if code := _functions()[name](*arguments):
        text = c_char_p()
        _functions()["cuGetErrorName"](code, byref(text))
        raise error(f"{name} failed: {text.value.decode() if text.value else code}")


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Puts this thread in the relaxed stream capture mode, and restores its mode on exit.

    In the default mode, a wait on this thread would invalidate a CUDA graph that another thread is capturing.
    """
    mode = c_int(_CAPTURE_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


class Stream:
    """A CUDA stream that is created by the driver, and so has no other user.

    torch hands out 32 pooled streams round-robin, so two users of its streams may wait behind each other.
    """

    def __init__(self) -> None:
        self.handle, self._event = c_void_p(), c_void_p()
        call("cuStreamCreate", byref(self.handle), _STREAM_NON_BLOCKING)
        call("cuEventCreate", byref(self._event), _EVENT_BLOCKING_UNTIMED)

    def wait(self) -> None:
        call("cuEventRecord", self._event, self.handle)
        call("cuEventSynchronize", self._event)
