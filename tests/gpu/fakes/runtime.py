"""`torch.cuda`, and the installing of all the fakes."""

import contextlib
import functools
import gc
import itertools
import threading
from types import SimpleNamespace

import torch
from triton.runtime.interpreter import InterpretedFunction

from tests.gpu.fakes import cards, driver, nccl, tensors
from tests.gpu.fakes.cards import thread
from tests.gpu.fakes.tensors import index_of

_CARD_BYTES = 80 << 30


@functools.cache
def _stream_pool(device):
    """32 streams, handed out in turn (kStreamsPerPoolBits in c10/cuda/CUDAStream.cpp)."""
    return itertools.cycle([cards.Stream(device) for _ in range(32)])


def _enter_mode():
    if not torch._C._len_torch_function_stack():
        tensors.Mode().__enter__()


class _Graph:
    def capture_begin(self, pool, capture_error_mode):
        cards.require(not gc.isenabled(), "the garbage collector could destroy a graph during a capture")
        thread.capture = self.calls = []

    def capture_end(self):
        thread.capture = None
        cards.current_stream().synchronize()  # what ran here does not really run

    def replay(self):
        cards.note("replayed", len(self.calls))
        for call in self.calls:
            call()


class _Cuda:
    Event, CUDAGraph, graph_pool_handle = cards.Event, _Graph, object

    def is_available():
        return bool(cards.visible())

    def device_count():
        return len(cards.visible())

    def set_device(device):
        _enter_mode()  # this thread may be older than torch
        thread.enter(index_of(device))

    @contextlib.contextmanager
    def device(device):
        before = thread.device
        thread.enter(index_of(device))
        try:
            yield
        finally:
            thread.enter(before)

    def get_device_properties(device):
        return SimpleNamespace(name="Fake", uuid=cards.visible()[index_of(device)], total_memory=_CARD_BYTES)

    def get_device_capability(device):
        return 9, 0

    def mem_get_info(device):
        return _CARD_BYTES, _CARD_BYTES

    def memory_allocated(device=None):
        return tensors.allocated[0]

    max_memory_allocated = memory_reserved = memory_allocated

    def empty_cache():
        pass

    reset_peak_memory_stats = empty_cache

    def Stream(device=None):
        return next(_stream_pool(index_of(device)))

    def ExternalStream(handle, device):
        cards.require(driver.handles[handle].device == index_of(device), "a stream of another device")
        return driver.handles[handle]

    def current_stream(device=None):
        return cards.current_stream(index_of(device))

    @contextlib.contextmanager
    def stream(stream):
        before = dict(thread.streams)
        thread.streams[stream.device] = stream
        try:
            with _Cuda.device(stream.device):
                yield
        finally:
            thread.streams = before

    def synchronize(device=None):
        for stream in list(cards.streams):
            if stream.device == index_of(device):
                stream.synchronize()


def install():
    import transfer.driver

    for name, value in vars(_Cuda).items():
        if not name.startswith("_"):
            setattr(torch.cuda, name, value)
    torch.version.cuda = "13.0"
    transfer.driver._functions = functools.cache(lambda: driver.functions(transfer.driver.SIGNATURES))
    nccl.install()
    run, start = InterpretedFunction.run, threading.Thread._bootstrap_inner
    InterpretedFunction.run = lambda *arguments, **options: tensors.launch(run, *arguments, **options)

    def start_in_the_mode(new):
        with tensors.Mode():
            start(new)

    threading.Thread._bootstrap_inner = start_in_the_mode
    _enter_mode()
    exec(cards.MACHINE["plant"], {"torch": torch})
