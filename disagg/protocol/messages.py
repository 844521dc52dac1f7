"""The messages between a worker and the router, which relays between workers.

A ticket names one stay of some of a request's samples on one worker. The router never reuses one, and
drops a message about a ticket that it has withdrawn, so a worker cannot emit into a stream that has moved.

A hand-off, from source S through router R to receiver D:

    S -> R  Exported      R -> D  Order, then an ExtendSource for each later part of the same lease
    D -> R  Pulled        R -> S  Acknowledge
    S -> R  LeaseStatus   R -> D  LeaseStatus; if it was live, D commits and goes on

A store is read as such a source. It is written in the same way, but S begins with Offered, and D gets a Keep.
"""

from dataclasses import replace
from typing import Literal

from cache_manager import RemoteHandle
from disagg.protocol.cache_index import CacheChange
from disagg.protocol.costs import Costs
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import Choice
from disagg.protocol.wire import Message, Value

Role = Literal["prefill", "decode"]
# When a worker stops and exports: never, once it has drawn a token, or with whatever it has cached.
Stop = Literal["never", "prefill", "now"]
Runs = list[tuple[int, int]]  # a whole block, as (heads, bytes of each)
Outputs = dict[int, list[int]]  # each sample's tokens so far
# A place in line: (priority, round, arrival). Under pressure the lowest wins, on every worker.
Age = tuple[int, int, int]
YOUNGEST: Age = (1 << 62, 0, 0)


def age_of(first: Age, sample: int) -> Age:
    """Returns a sample's age, given that of its request's first. Each further sample waits one more round."""
    priority, round_number, arrival = first
    return priority, round_number + sample, arrival


def handle_increment(handle: RemoteHandle, earlier: RemoteHandle | None) -> RemoteHandle:
    """What a handle adds to the one before it of the same lease. Only that travels."""
    if earlier is None:
        return handle
    return replace(
        handle, tokens=handle.tokens[len(earlier.tokens) :], pages=handle.pages[len(earlier.pages) :]
    )


def extend_handle(earlier: RemoteHandle, increment: RemoteHandle) -> RemoteHandle:
    return replace(increment, tokens=earlier.tokens + increment.tokens, pages=earlier.pages + increment.pages)


class PoolMap(Value):
    """How to reach a worker's cache. The sizes are those on each of its ranks."""

    addresses: list[bytes]  # of each rank's transfer endpoint
    page_bytes: int
    slot_bytes: int
    slot_offset: int

    def __post_init__(self) -> None:
        if not self.addresses:
            raise ValueError("a worker needs an address")

    def nbytes(self, pages: int, slots: int) -> int:
        return len(self.addresses) * (pages * self.page_bytes + slots * self.slot_bytes)


class Numerics(Value):
    """What decides how a worker rounds. The defaults stand for a release that recorded none of it."""

    kernels: str = ""
    isa: str = ""
    ranks: int = 0


class WorkerInfo(Value, kw_only=True):
    """What a worker is, for as long as its process lives."""

    id: str
    role: Role | Literal["store"]
    host: str = "localhost"
    pid: int
    kernels: str
    isa: str = ""  # what its kernels were compiled for
    transport: str  # the best that it offers
    pool: PoolMap
    model: ModelIdentity
    fingerprint: dict[str, str] = {}  # what must agree for two workers to exchange pages
    page_runs: Runs = []
    slot_runs: Runs = []
    verifies: bool = False  # it checksums what it pulls
    vocab_size: int
    page_size: int
    num_pages: int
    num_slots: int = 0
    max_model_len: int
    max_num_seqs: int
    chunk: int  # the most prefill tokens of a step
    cores: list[int] = []
    core_group: str = ""  # workers of one group lend each other their cores
    invariant: bool = True  # its kernels give a request the same tokens in any batch
    two_forms: bool = False  # its kernels give a token other bits in a prompt than in an answer
    chunk_alignment: int = 1  # a prompt's chunks end at multiples of this many tokens, or at the prompt's end
    filled_by: list[Numerics] = []  # of a store: those of the workers that have written to it

    def __post_init__(self) -> None:
        if min(self.page_size, self.num_pages, self.chunk) < 1:
            raise ValueError("a worker needs pages and a chunk size")
        if not 1 <= self.chunk_alignment <= self.chunk:
            raise ValueError("a worker's chunk must hold its alignment")
        if self.num_pages * self.page_size >= 2**63:
            raise ValueError("no pool holds so many tokens")

    @property
    def capacity(self) -> int:
        """The most tokens of one sequence that it can compute."""
        return min(self.num_pages * self.page_size, self.max_model_len)

    def shareable(self, num_prompt: int) -> int | None:
        """Returns how many of a sequence's tokens it may share with others through a cache; None for all."""
        return num_prompt if self.two_forms else None

    @property
    def numerics(self) -> Numerics:
        return Numerics(self.kernels, self.isa, len(self.pool.addresses))

    @property
    def cache_form(self) -> "CacheForm":
        runs = self.page_runs, self.slot_runs
        return CacheForm(self.model, self.fingerprint, self.page_size, *runs, self.verifies)

    @property
    def cache_size(self) -> str:
        states = f" and {self.num_slots:,} recurrent states" if self.num_slots else ""
        return f"{self.num_pages * self.page_size:,} tokens{states}"


class CacheForm(Value):
    """All that a store must know of the workers' blocks."""

    model: ModelIdentity
    fingerprint: dict[str, str]
    page_size: int
    page_runs: Runs
    slot_runs: Runs
    verifies: bool


class Source(Value):
    """A prefix that a peer holds. Until `final`, its lease grows."""

    pool: PoolMap
    handle: RemoteHandle
    final: bool
    age: Age  # the lease's, which its receiver must share, or two could wait for each other


# From the router.


class Welcome(Message):
    """The peer has joined."""

    model: str = ""  # the router's MODEL, as its user gave it


class Refused(Message):
    reason: str


class PrefillBudget(Message):
    """Whether prefill must leave running streams their token gap, in seconds; None for the default."""

    enabled: bool
    target: float | None
    expecting: bool = False  # a stream is on its way, and would wait for the running step


class UseStores(Message):
    """Whether to offer new prefixes."""

    enabled: bool


class Keep(Message):
    """To a store: pull what it lacks of this prefix."""

    ticket: int
    source: Source
    numerics: Numerics  # of the worker that offered it


class UseForms(Message):
    """To a store: whether any of its workers has two forms, so that a read must end with the prompt."""

    two: bool


class ExpectGrammars(Message):
    """Some client uses grammars, so start the sandbox now, before a request here must wait for it."""


class UseCores(Message):
    cores: list[int]


class Order(Message):
    """Continue these tokens."""

    ticket: int
    age: Age  # that of the request's first sample
    prompt: list[int]
    outputs: Outputs
    params: SamplingParams
    stop: Stop
    source: Source | None
    # Where later prompts may diverge from this one. The tokens after the last mark will not recur.
    marks: list[int] = []
    keep: bool = False  # for a later `RepeatOrder`, until `ForgetOrder`

    def __post_init__(self) -> None:
        if not self.prompt or not self.outputs:
            raise ValueError("an order needs a prompt and a sample")


class RepeatOrder(Message):
    """An order with the prompt and parameters of a kept one, so that samples which move apart share them."""

    ticket: int
    kept: int  # the ticket of the kept order
    outputs: Outputs
    stop: Stop
    source: Source | None


class ForgetOrder(Message):
    ticket: int


class ExtendSource(Message):
    ticket: int
    increment: RemoteHandle
    outputs: Outputs | None  # given with the final increment


class StopAndExport(Message):
    ticket: int


class Cancel(Message):
    ticket: int
    samples: list[int]


class Acknowledge(Message):
    """Free a lease. With a ticket, answer with a `LeaseStatus` for it."""

    lease: int
    ticket: int | None


class Renew(Message):
    leases: list[int]


class PeerGone(Message):
    addresses: list[bytes]


class Remember(Message):
    """What the operator has asked of a worker, which must outlive this router."""

    role: Role | Literal["store"]
    drain: bool


class Retire(Message):
    """The worker has been drained and may exit."""


# From a worker.


class Hello(Message):
    info: WorkerInfo
    costs: Costs
    served: str = ""  # the `model` of its last `Welcome`, from this router or an earlier one


class Started(Message):
    """A sequence has memory, with `cached` tokens in it and `remaining` to compute."""

    ticket: int
    sample: int
    cached: int
    remaining: int


class Progress(Message):
    ticket: int
    computed: int
    remaining: int


class Scored(Message):
    """The logprobs of the prompt's tokens after position `start`. All come before the first draw.

    A prompt that is computed again is scored again, from 0.
    """

    ticket: int
    start: int
    choices: bytes  # an encoded list of `Choice`, which only a front end reads


class Tokens(Message):
    """One step's draws, as (ticket, sample, choice)."""

    drawn: list[tuple[int, int, Choice]]


class Exported(Message):
    """With `final`, the worker has let go of these samples. No increment means nothing worth pulling."""

    ticket: int
    samples: list[int]
    increment: RemoteHandle | None
    final: bool
    age: Age


class Offered(Message):
    """A cached prefix, leased for a store."""

    handle: RemoteHandle


class Revoked(Message):
    lease: int


class Pulled(Message):
    ticket: int
    pages: int
    nbytes: int
    seconds: float
    transport: str  # empty if nothing had to move


class PullFailed(Message):
    """The worker has dropped the ticket, and another may recompute it."""

    ticket: int
    reason: str


class OrderFailed(Message):
    """The worker has dropped the ticket, and no other would do better."""

    ticket: int
    reason: str
    invalid: bool = False  # the client is at fault


class Usage(Message):
    pages_in_use: int = 0
    slots_in_use: int = 0
    leases: int = 0
    running: int = 0
    waiting: int = 0
    preemptions: int = 0
    stale_messages: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    unsaved: int = 0  # prefixes that a worker has yet to get to a store, or a store to its disk


class DiskUsage(Message):
    blocks: int = 0
    nbytes: int = 0
    capacity: int = 0  # in bytes
    errors: int = 0


class CacheChanges(Message):
    changes: list[CacheChange]
    more: bool  # than fit in one message


class Leaving(Message):
    """The worker asks to be drained."""


# Both ways.


class LeaseStatus(Message):
    """Whether the lease was still live when the pull had ended."""

    ticket: int
    live: bool


ToSequence = ExtendSource | StopAndExport | Cancel | LeaseStatus
ToStore = Keep | UseForms
Advice = PrefillBudget | UseCores | UseStores | ExpectGrammars
ToEngine = Order | ToSequence | Acknowledge | Renew | PeerGone | Advice | ToStore
ToWorker = Welcome | Refused | Remember | Retire | RepeatOrder | ForgetOrder | ToEngine
ToJob = Started | Progress | Scored | Pulled | PullFailed | OrderFailed
FromWorker = (
    Hello
    | ToJob
    | Tokens
    | Exported
    | Offered
    | Revoked
    | LeaseStatus
    | Usage
    | DiskUsage
    | Costs
    | CacheChanges
    | Leaving
)
