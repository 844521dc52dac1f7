"""The group in which a trainer broadcasts tensors to the receiver, over Gloo or NCCL."""

import ctypes
import os
import pickletools
from datetime import timedelta
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from disagg import net
from disagg.bundles.broadcasts import DTYPES, NCCL_ID_BYTES, InitInfo
from disagg.errors import DisaggError

JOINED_KEY = "disagg/joined"  # the receiver sets this key in the trainer's store when it arrives
_NCCL_ID_KEY = "broadcast_from/0/0"  # where vLLM's trainer leaves the first object that it shares
_NCCL_SUM = 0
_NCCL_DTYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "int64": 4,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
    "float8_e4m3fn": 10,
}


class Group(Protocol):
    device: str  # the device on which the buffers of `broadcast` must lie

    def broadcast(self, data: Tensor, dtype: str, source: int) -> None:
        """Fills the bytes `data` from the rank `source`, which sends them as `dtype`. It blocks."""


def join(backend: str, info: InitInfo, seconds: float) -> tuple[Group, Any]:
    """Joins a trainer's group as its last rank. Returns the group, and the trainer's store if it has one."""
    if backend == "nccl" and not (torch.version.cuda and torch.cuda.is_available()):
        raise DisaggError(
            "the backend nccl needs an NVIDIA GPU on the front end's host; without one, use the backend gloo"
        )
    if info.nccl_unique_id_b64:
        return Nccl(info.nccl_unique_id_b64, info.rank_offset, info.world_size), None
    assert info.master_address
    assert info.master_port
    own = net.address_towards(net.join_address(info.master_address, info.master_port))
    store = meet(info, seconds)
    if backend == "nccl":
        return Nccl(nccl_id(store), info.rank_offset, info.world_size), store
    store.set(JOINED_KEY, "1")
    return Gloo(store, info.rank_offset, info.world_size, own, seconds), store


def meet(info: InitInfo, seconds: float) -> Any:
    """Connects to the trainer's TCPStore, which waits until every rank has done so."""
    assert info.master_address
    assert info.master_port
    return c10d.TCPStore(
        info.master_address, info.master_port, info.world_size, False, timedelta(seconds=seconds)
    )


def nccl_id(store: Any) -> bytes:
    """Returns the id of the trainer's NCCL communicator, from a pickle that is scanned and never run."""
    try:
        values = [value for _, value, _ in pickletools.genops(store.get(_NCCL_ID_KEY))]
        [found] = [value for value in values if isinstance(value, bytes) and len(value) == NCCL_ID_BYTES]
    except ValueError:
        raise DisaggError("the trainer's store has something else in place of NCCL's id") from None
    return found


class Gloo:
    """One rank of a group that sends host memory over TCP. `host` is this rank's own address."""

    device = "cpu"

    def __init__(self, store: Any, rank: int, size: int, host: str, seconds: float) -> None:
        gloo: Any = c10d.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host, lazy_init=False)]
        options._timeout, options._threads = timedelta(seconds=seconds), 1
        self._group = gloo(store, rank, size, options)
        self._group.allreduce([torch.zeros(1)]).wait()

    def broadcast(self, data: Tensor, dtype: str, source: int) -> None:
        options = c10d.BroadcastOptions()
        options.rootRank = source
        self._group.broadcast([data], options).wait()


class _NcclId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * NCCL_ID_BYTES),)


class Nccl:
    """A receiving rank of an NCCL communicator, on the first GPU that this process sees.

    This class calls the NCCL library directly, as the trainer does. torch's process groups set up their
    communicators differently, and so could not join the trainer's.
    """

    device = "cuda:0"

    def __init__(self, unique_id: bytes, rank: int, size: int) -> None:
        self._library = ctypes.CDLL(os.environ.get("VLLM_NCCL_SO_PATH") or "libnccl.so.2")
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._communicator = ctypes.c_void_p()
        warm_up = torch.zeros(1, device=self.device)
        self._call(
            "ncclCommInitRank",
            ctypes.byref(self._communicator),
            size,
            _NcclId.from_buffer_copy(unique_id),
            rank,
        )
        # The trainer's start waits for this all-reduce.
        self._collect("ncclAllReduce", warm_up, 1, "float32", _NCCL_SUM)

    def broadcast(self, data: Tensor, dtype: str, source: int) -> None:
        dtype = dtype if dtype in _NCCL_DTYPES else "uint8"
        self._collect("ncclBroadcast", data, data.nbytes // DTYPES[dtype].size, dtype, source)

    def _collect(self, function: str, data: Tensor, count: int, dtype: str, operation_or_source: int) -> None:
        """Runs a collective in place, and waits for it."""
        stream, address = torch.cuda.current_stream(self.device), ctypes.c_void_p(data.data_ptr())
        elements = ctypes.c_size_t(count), _NCCL_DTYPES[dtype]
        where = self._communicator, ctypes.c_void_p(stream.cuda_stream)
        self._call(function, address, address, *elements, operation_or_source, *where)
        stream.synchronize()

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            reason = self._library.ncclGetErrorString(code).decode()
            raise DisaggError(f"{function} failed: {reason}; NCCL_DEBUG=WARN shows why")
