"""The messages of vLLM's protocol for sending weights, and the broadcasts that each message announces."""

import math
from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from disagg.errors import InvalidRequestError

BACKENDS = ("nccl", "gloo")
STALL_SECONDS = 300.0  # the longest wait for a trainer to join, or for its next broadcast
NCCL_ID_BYTES = 128
MAX_TENSORS, MAX_TENSOR_BYTES, MAX_BUFFER_BYTES = 1 << 18, 64 << 30, 16 << 30
_ALIGNMENT = 16  # in a packed stream, each tensor starts at a multiple of this many bytes


class Dtype(NamedTuple):
    stored: str  # its name in safetensors
    size: int


DTYPES = {  # by torch's name
    "float64": Dtype("F64", 8),
    "float32": Dtype("F32", 4),
    "float16": Dtype("F16", 2),
    "bfloat16": Dtype("BF16", 2),
    "float8_e4m3fn": Dtype("F8_E4M3", 1),
    "float8_e5m2": Dtype("F8_E5M2", 1),
    "float8_e8m0fnu": Dtype("F8_E8M0", 1),
    "int64": Dtype("I64", 8),
    "int32": Dtype("I32", 4),
    "int16": Dtype("I16", 2),
    "int8": Dtype("I8", 1),
    "uint8": Dtype("U8", 1),
    "bool": Dtype("BOOL", 1),
}

_Name = Annotated[str, Meta(max_length=512, pattern=r"\A[!-~]+\Z")]
_Shape = Annotated[list[Annotated[int, Meta(ge=0, le=MAX_TENSOR_BYTES)]], Meta(max_length=8)]


class InitInfo(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, tag=True):
    """Where to meet a trainer's ranks, and how they send tensors."""

    master_address: Annotated[str, Meta(pattern=r"\A[0-9A-Za-z_.:%-]{1,253}\Z")] | None = None
    master_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    nccl_unique_id_b64: bytes | None = None  # in place of the address and port; msgspec decodes the base64
    rank_offset: Annotated[int, Meta(ge=1, le=1 << 16)]  # the receiver's rank; the trainer has those below it
    world_size: int
    packed: bool = False
    packed_buffer_size_bytes: Annotated[int, Meta(ge=_ALIGNMENT, le=MAX_BUFFER_BYTES)] = 1 << 30
    # These tune how vLLM loads what it receives. They change no broadcast.
    packed_num_buffers: int = 2
    use_load_plan: bool = False
    metadata: list[tuple[_Name, _Name, _Shape]] | None = None

    def __post_init__(self) -> None:
        address = self.master_address, self.master_port
        if any(address) if self.nccl_unique_id_b64 else not all(address):
            raise ValueError("give either master_address and master_port, or nccl_unique_id_b64")
        if self.nccl_unique_id_b64 and len(self.nccl_unique_id_b64) != NCCL_ID_BYTES:
            raise ValueError(f"nccl_unique_id_b64 must encode {NCCL_ID_BYTES} bytes")
        if self.world_size != self.rank_offset + 1:
            raise ValueError(
                f"world_size must be {self.rank_offset + 1}, not {self.world_size}: the server joins as one "
                "rank, whatever workers it has, as /get_world_size says"
            )


class UpdateInfo(msgspec.Struct, forbid_unknown_fields=True, tag=True):
    """The tensors that the trainer's rank `src` broadcasts next.

    Empty lists stand for the tensors that this rank announced last.
    """

    names: Annotated[list[_Name], Meta(max_length=MAX_TENSORS)] = []
    dtype_names: list[_Name] = []
    shapes: list[_Shape] = []
    src: Annotated[int, Meta(ge=0, le=1 << 16)] = 0

    def __post_init__(self) -> None:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes must be equally long")
        if "__metadata__" in self.names:
            raise ValueError("no tensor can be named __metadata__")
        for name, dtype, shape in zip(self.names, self.dtype_names, self.shapes, strict=True):
            if dtype not in DTYPES:
                raise ValueError(f"{name} has the dtype {dtype}, which is none of {', '.join(DTYPES)}")
            if math.prod(filter(None, shape)) * DTYPES[dtype].size > MAX_TENSOR_BYTES:
                raise ValueError(f"{name} has the shape {shape}, which exceeds {MAX_TENSOR_BYTES >> 30} GiB")

    def spans(self) -> list[range]:
        """Returns each tensor's range of bytes in a stream into which all are packed in order."""
        spans, end = [], 0
        for dtype, shape in zip(self.dtype_names, self.shapes, strict=True):
            start = end + -end % _ALIGNMENT
            end = start + math.prod(shape) * DTYPES[dtype].size
            spans.append(range(start, end))
        return spans


Info = TypeVar("Info", InitInfo, UpdateInfo)


def parse(fields: object, kind: type[Info]) -> Info:
    """Returns the checked form of the JSON object `init_info` or `update_info`."""
    name = "init_info" if kind is InitInfo else "update_info"
    try:
        return msgspec.convert(fields, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequestError(f"{name} is invalid: {str(error)[:1000]}", name) from None


def broadcasts(init: InitInfo, update: UpdateInfo) -> Iterator[tuple[range, str]]:
    """Yields each broadcast of an update, as its range of bytes in the packed stream, and its dtype."""
    if init.packed:
        capacity = init.packed_buffer_size_bytes - init.packed_buffer_size_bytes % _ALIGNMENT
        return ((chunk, "uint8") for chunk in _chunks(update.spans(), capacity))
    return ((span, dtype) for span, dtype in zip(update.spans(), update.dtype_names, strict=True) if span)


def _chunks(spans: Iterable[range], capacity: int) -> Iterator[range]:
    """Cuts the stream at each multiple of `capacity`. A chunk leaves out the padding at its end."""
    start = end = 0
    for span in filter(None, spans):
        while span.stop > start + capacity:
            yield range(start, start + capacity if span.start < start + capacity else end)
            start += capacity
        end = span.stop
    if end > start:
        yield range(start, end)
