"""The kernels of n-gram embeddings, which a kernel set has as `kernels.ngram`.

Two of them look back at a sequence's earlier rows. Those of earlier steps are in a `history`
[slots, length, width], with the oldest first. The two only read it, and `advance` writes it. `streams` is as
in hyper.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:
    from disagg.kernels.interface import Batch

MIN_GATE = 1e-6  # the least magnitude of a gate's product before its square root is taken


@dataclass(frozen=True)
class HostTable:
    """A table in host memory that is too large to copy. Kernels read its rows where they lie."""

    # The rows in order, each shard contiguous [rows, width]. All but the last have equally many rows.
    # They are float32, the bits of bfloat16 as uint16, or those of e4m3 as uint8.
    shards: Sequence[NDArray[Any]]
    regions: Sequence[NDArray[Any]]  # the memory that holds the shards, in runs that share no page
    scale: float = 1.0  # multiplies every value

    @property
    def shard_rows(self) -> int:
        return len(self.shards[0])

    @property
    def width(self) -> int:
        return int(self.shards[0].shape[1])

    @property
    def item_bytes(self) -> int:
        return self.shards[0].itemsize

    def addresses(self) -> list[int]:
        return [shard.ctypes.data for shard in self.shards]


@dataclass(frozen=True)
class Hashing:
    """The rule by which a token and those before it choose one row of the table for each head.

    An n-gram's hash is the XOR of its tokens, each times the multiplier for its distance from the last.
    Equally many heads use each n from 2 to `len(multipliers)`, the shortest first. A head owns the next
    `sizes[head]` rows, and takes the one at its hash modulo that size. Looking back, `end_of_text` stands for
    whatever precedes an `end_of_text`, or the sequence's start.
    """

    multipliers: Sequence[int]  # no product with a token may reach 2^63
    sizes: Sequence[int]
    end_of_text: int

    @property
    def offsets(self) -> list[int]:
        """Each head's first row."""
        return [sum(self.sizes[:head]) for head in range(len(self.sizes))]


@dataclass(frozen=True)
class GateSpec:
    """The weights of the three RMSNorms around the gate, each [count * hidden]."""

    count: int  # the number of streams
    query_norm: Tensor
    key_norm: Tensor
    output_norm: Tensor
    eps: float


class NgramKernels(Protocol):
    def table(self, rows: HostTable, hashing: Hashing) -> Any:
        """Returns what `embed` takes as its table. No row is copied."""

    def embed(self, table: Any, history: Tensor, batch: "Batch") -> Tensor:
        """Returns [T, heads * width]: the table's rows for the n-grams that end at each token.

        `history` is fp32 [slots, length, 1], and holds at least as many tokens as an n-gram looks back.
        """

    def gate_add(self, streams: Tensor, projected: Tensor, spec: GateSpec) -> Tensor:
        """Adds a gated value to each stream in place, and returns each addend's RMSNorm.

        `projected` [T, (count + 1) * hidden] is a key for each stream, and then the value. With p the product
        of the normalized stream and key over sqrt(hidden), the gate is sigmoid(sign(p) * sqrt(|p|)).
        """

    def convolve_add(self, streams: Tensor, x: Tensor, taps: Tensor, history: Tensor, batch: "Batch") -> None:
        """Adds SiLU of the dilated causal convolution of x with `taps` [width, channels] to the streams.

        The taps are evenly spaced, from the oldest row of `history` to the row itself. x is contiguous, and
        is rounded to the dtype of `history` first.
        """

    def advance(self, x: Tensor, history: Tensor, batch: "Batch") -> None:
        """Appends each sequence's rows of contiguous x to its history, unless the sequence has drafts.

        x is activations or int32 tokens. Only the batch's `starts`, `slots`, `fresh` and `trial` are read.
        """
