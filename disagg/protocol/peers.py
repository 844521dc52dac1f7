"""How workers and stores describe themselves and their caches to the router and to each other.

A list with an entry for each group of the cache has the order that `cache_manager.groups` gives.
"""

import hashlib
import json
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from cache_manager import Groups, KVCacheManager
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.images import TowerInfo
from disagg.protocol.wire import Value

Role = Literal["prefill", "decode"]
Runs = list[tuple[int, int]]  # the layout of a whole block, as runs of (heads, bytes of each head)
PREDICTION_LAYER = "prediction layer"  # the fingerprint's entry for the layer, which is empty without one


def runs_digest(runs: Sequence[Sequence[tuple[int, int]]]) -> str:
    """Returns the digest by which a fingerprint, and so a store's folder, names each group's runs."""
    return hashlib.sha256(json.dumps(runs).encode()).hexdigest()[:12]


class PoolMap(Value):
    """The addresses and the layout of a peer's cache, for others that pull from it. Sizes are per rank."""

    addresses: list[bytes]  # the address of each rank's transfer endpoint
    block_bytes: list[int]  # for each group, the size of a block
    offsets: list[int] = []  # for each group, where its blocks start in the pool

    def __post_init__(self) -> None:
        if not self.addresses:
            raise ValueError("a worker needs an address")

    def nbytes(self, counts: Iterable[int]) -> int:
        """Returns the bytes of so many blocks of each group, over all ranks."""
        return len(self.addresses) * int(sum(map(operator.mul, counts, self.block_bytes)))


class Numerics(Value):
    """The facts that decide how a worker rounds.

    The defaults stand for a release that did not record them.
    """

    kernels: str = ""
    isa: str = ""
    ranks: int = 0


class CacheForm(Value):
    """All that a store must know about the workers' caches."""

    model: ModelIdentity
    fingerprint: dict[str, str]
    groups: Groups
    runs: list[Runs]  # for each group
    verifies: bool
    max_model_len: int
    base_runs: list[Runs] = []  # `runs` without the prediction layer


class PeerInfo(Value, kw_only=True):
    """What workers and stores have in common: a process that holds a cache of one model."""

    id: str
    host: str = "localhost"
    pid: int
    transport: str  # the best transport that the peer offers
    pool: PoolMap
    model: ModelIdentity
    fingerprint: dict[str, str] = {}  # what must agree for two peers to exchange blocks
    page_size: int
    num_pages: int
    num_slots: int = 0
    windows: dict[int, int] = {}  # the tokens of each window, shortest first, with the pages of its group

    def __post_init__(self) -> None:
        if min(self.page_size, self.num_pages, *self.windows, *self.windows.values()) < 1:
            raise ValueError("a worker needs pages")
        if self.num_pages * self.page_size >= 2**63:
            raise ValueError("no pool holds so many tokens")

    @property
    def groups(self) -> Groups:
        return Groups(self.page_size, self.num_slots > 0, tuple(self.windows))

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of blocks in each group."""
        return self.num_pages, self.num_slots, *self.windows.values()

    @property
    def cache_size(self) -> str:
        sizes = [f"{self.num_pages * self.page_size:,} tokens"]
        sizes += [f"{self.num_slots:,} recurrent states"] if self.num_slots else []
        sizes += [
            f"{pages * self.page_size:,} in windows of {size:,}" for size, pages in self.windows.items()
        ]
        return " and ".join(sizes)

    def holds(self, sequences: int, tokens: int) -> bool:
        """Returns whether the pool can hold so many sequences at once, with so many tokens between them."""
        return (
            tokens <= self.num_pages * self.page_size
            and sequences <= (self.num_slots or sequences)
            and all(min(tokens, sequences * size) <= n * self.page_size for size, n in self.windows.items())
        )

    def prefix_bytes(self, tokens: int) -> int:
        """Returns the bytes that a receiver with no cache pulls for a prefix of `tokens` tokens."""
        return self.pool.nbytes(self.groups.blocks_for(tokens))

    def manager(self, **options: Any) -> KVCacheManager:
        """Returns a new manager of the pool. `options` go to its constructor."""
        sizes = self.num_pages, self.page_size, self.num_slots
        return KVCacheManager(*sizes, windows=self.windows, record_events=True, **options)


class StoreInfo(PeerInfo, kw_only=True):
    """A store's description of itself."""

    filled_by: list[Numerics] = []  # the numerics of the workers that have written to it


class WorkerInfo(PeerInfo, kw_only=True):
    """A worker's description of itself: its cache, its kernels and its limits."""

    role: Role
    kernels: str
    isa: str = ""  # the instruction set that the kernels were compiled for
    runs: list[Runs] = []  # for each group
    base_runs: list[Runs] = []  # `runs` without the prediction layer
    verifies: bool = False  # the worker verifies a checksum of what it pulls
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    chunk: int  # max prefill tokens in one step
    cores: list[int] = []
    core_group: str = ""  # workers of one group lend each other their cores
    invariant: bool = True  # the kernels give a request the same tokens in any batch
    two_forms: bool = False  # the kernels round a token differently in a prompt than in an answer
    chunk_alignment: int = 1  # a prompt's chunks end at multiples of this many tokens, or at the prompt's end
    tower: TowerInfo | None = None  # None if the worker cannot compute images
    adapter_slots: int = 0  # how many adapters the worker's sequences can use at once
    max_lora_rank: int = 0
    dtype: str = "bfloat16"  # torch's name for the type in which the worker computes

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chunk < 1:
            raise ValueError("a worker needs a chunk size")
        if not 1 <= self.chunk_alignment <= self.chunk:
            raise ValueError("a worker's chunk must hold its alignment")
        if self.tower and self.tower.bidirectional and self.num_slots:
            raise ValueError("a snapshot of recurrent state could lie within a bidirectional image")

    @property
    def pool_tokens(self) -> int:
        """The max tokens of one sequence that the pool can hold."""
        return self.groups.longest_sequence(self.num_pages, self.windows, self.chunk)

    @property
    def capacity(self) -> int:
        """The max tokens of one sequence that the worker can compute."""
        return min(self.pool_tokens, self.max_model_len)

    def shareable(self, num_prompt: int) -> int | None:
        """Returns how many of a sequence's tokens may be shared through a cache, or None for all."""
        return num_prompt if self.two_forms else None

    @property
    def numerics(self) -> Numerics:
        return Numerics(self.kernels, self.isa, len(self.pool.addresses))

    @property
    def cache_form(self) -> CacheForm:
        layout = self.groups, self.runs
        return CacheForm(
            self.model, self.fingerprint, *layout, self.verifies, self.max_model_len, self.base_runs
        )

    def manager(self, **options: Any) -> KVCacheManager:
        return super().manager(snapshot_alignment=self.chunk_alignment, max_chunk=self.chunk, **options)
