"""The messages between a worker and the router, which relays between workers.

A ticket names one stay of some of a request's samples on one worker. The router never reuses one, and
drops a message about a ticket that it has withdrawn, so a worker cannot emit into a stream that has moved.

A hand-off, from source S through router R to receiver D:

    S -> R  Exported      R -> D  Order, then an ExtendSource for each later part of the same lease
    D -> R  Pulled        R -> S  Acknowledge
    S -> R  LeaseStatus   R -> D  LeaseStatus; if it was live, D commits and goes on

To read from a store, the store is S. To write to one, it is D: S then begins with Offered, and D gets a Keep.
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
# When a worker stops and exports: never; "prefill", once it has drawn a token; "now", with what it has
# cached.
Stop = Literal["never", "prefill", "now"]
Runs = list[tuple[int, int]]  # the layout of a whole page or slot, as runs of (heads, bytes of each head)
Outputs = dict[int, list[int]]  # each sample's tokens so far
# A sample's place in line: (priority, round, arrival). When memory is short, the lowest wins on every worker.
Age = tuple[int, int, int]
YOUNGEST: Age = (1 << 62, 0, 0)


def age_of(first: Age, sample: int) -> Age:
    """Returns a sample's age, given that of its request's first sample. Each sample is one round later."""
    priority, round_number, arrival = first
    return priority, round_number + sample, arrival


def handle_increment(handle: RemoteHandle, earlier: RemoteHandle | None) -> RemoteHandle:
    """Returns what `handle` adds to the `earlier` handle of the same lease. Only this increment is sent."""
    if earlier is None:
        return handle
    return replace(
        handle, tokens=handle.tokens[len(earlier.tokens) :], pages=handle.pages[len(earlier.pages) :]
    )


def extend_handle(earlier: RemoteHandle, increment: RemoteHandle) -> RemoteHandle:
    return replace(increment, tokens=earlier.tokens + increment.tokens, pages=earlier.pages + increment.pages)


class PoolMap(Value):
    """The addresses and the layout of a worker's cache, for peers that pull from it. Sizes are per rank."""

    addresses: list[bytes]  # the address of each rank's transfer endpoint
    page_bytes: int
    slot_bytes: int
    slot_offset: int

    def __post_init__(self) -> None:
        if not self.addresses:
            raise ValueError("a worker needs an address")

    def nbytes(self, pages: int, slots: int) -> int:
        return len(self.addresses) * (pages * self.page_bytes + slots * self.slot_bytes)


class Numerics(Value):
    """The facts that decide how a worker rounds.

    The defaults stand for a release that did not record them.
    """

    kernels: str = ""
    isa: str = ""
    ranks: int = 0


class WorkerInfo(Value, kw_only=True):
    """A worker's description of itself: its model, its cache and its limits."""

    id: str
    role: Role | Literal["store"]
    host: str = "localhost"
    pid: int
    kernels: str
    isa: str = ""  # the instruction set that the kernels were compiled for
    transport: str  # the best transport that the worker offers
    pool: PoolMap
    model: ModelIdentity
    fingerprint: dict[str, str] = {}  # what must agree for two workers to exchange pages
    page_runs: Runs = []
    slot_runs: Runs = []
    verifies: bool = False  # the worker verifies a checksum of what it pulls
    vocab_size: int
    page_size: int
    num_pages: int
    num_slots: int = 0
    max_model_len: int
    max_num_seqs: int
    chunk: int  # max prefill tokens in one step
    cores: list[int] = []
    core_group: str = ""  # workers of one group lend each other their cores
    invariant: bool = True  # the kernels give a request the same tokens in any batch
    two_forms: bool = False  # the kernels round a token differently in a prompt than in an answer
    chunk_alignment: int = 1  # a prompt's chunks end at multiples of this many tokens, or at the prompt's end
    filled_by: list[Numerics] = []  # for a store: the numerics of the workers that have written to it

    def __post_init__(self) -> None:
        if min(self.page_size, self.num_pages, self.chunk) < 1:
            raise ValueError("a worker needs pages and a chunk size")
        if not 1 <= self.chunk_alignment <= self.chunk:
            raise ValueError("a worker's chunk must hold its alignment")
        if self.num_pages * self.page_size >= 2**63:
            raise ValueError("no pool holds so many tokens")

    @property
    def capacity(self) -> int:
        """Returns the max tokens of one sequence that the worker can compute."""
        return min(self.num_pages * self.page_size, self.max_model_len)

    def shareable(self, num_prompt: int) -> int | None:
        """Returns how many of a sequence's tokens may be shared through a cache, or None for all."""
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
    """All that a store must know about the workers' pages and slots."""

    model: ModelIdentity
    fingerprint: dict[str, str]
    page_size: int
    page_runs: Runs
    slot_runs: Runs
    verifies: bool


class Source(Value):
    """A prefix that a peer has leased, for a receiver to pull. The lease grows until `final` is true."""

    pool: PoolMap
    handle: RemoteHandle
    final: bool
    # The lease's age. The receiver must have the same age, or two sequences could wait for each other.
    age: Age


# From the router.


class Welcome(Message):
    """Tells a peer that it has joined."""

    model: str = ""  # the router's MODEL, as its user gave it


class Refused(Message):
    reason: str


class PrefillBudget(Message):
    """Tells a worker whether to size its prefill chunks so that its streams keep their token gap.

    `target` is that gap in seconds, or None for the default.
    """

    enabled: bool
    target: float | None
    expecting: bool = False  # a stream is on its way, and would wait for the running step


class UseStores(Message):
    """Tells a worker whether to offer its newly cached prefixes to the stores."""

    enabled: bool


class Keep(Message):
    """Tells a store to pull the part of this prefix that it lacks."""

    ticket: int
    source: Source
    numerics: Numerics  # the numerics of the worker that offered the prefix


class UseForms(Message):
    """Tells a store whether any of its workers has `two_forms`. If so, a read must end with the prompt."""

    two: bool


class ExpectGrammars(Message):
    """Tells a worker to start its sandbox now, so that no request waits for it: some client uses grammars."""


class UseCores(Message):
    cores: list[int]


class Order(Message):
    """Gives a job to a worker: continue these tokens, perhaps from `source`, and export as `stop` says."""

    ticket: int
    age: Age  # the age of the request's first sample
    prompt: list[int]
    outputs: Outputs
    params: SamplingParams
    stop: Stop
    source: Source | None
    # The positions at which later prompts may diverge from this one. The tokens after the last will not
    # recur.
    marks: list[int] = []
    keep: bool = False  # the worker keeps this order for later `RepeatOrder`s, until a `ForgetOrder`

    def __post_init__(self) -> None:
        if not self.prompt or not self.outputs:
            raise ValueError("an order needs a prompt and a sample")


class RepeatOrder(Message):
    """An order that reuses the prompt and parameters of a kept order.

    Samples that move separately thus share one copy of them.
    """

    ticket: int
    kept: int  # the ticket of the kept order
    outputs: Outputs
    stop: Stop
    source: Source | None


class ForgetOrder(Message):
    ticket: int


class ExtendSource(Message):
    """Tells a receiver that its source's lease has grown by `increment`."""

    ticket: int
    increment: RemoteHandle
    outputs: Outputs | None  # given with the final increment


class StopAndExport(Message):
    ticket: int


class Cancel(Message):
    ticket: int
    samples: list[int]


class Acknowledge(Message):
    """Tells a source to free a lease.

    If `ticket` is given, the source answers with a `LeaseStatus` for it.
    """

    lease: int
    ticket: int | None


class Renew(Message):
    """Tells a source to keep these leases from expiring."""

    leases: list[int]


class PeerGone(Message):
    """Says that the worker or store with these transfer addresses has gone."""

    addresses: list[bytes]


class Remember(Message):
    """Tells a worker the role or drain that the operator has asked for, so that it outlives this router."""

    role: Role | Literal["store"]
    drain: bool


class Retire(Message):
    """Tells a worker that it has been drained and may exit."""


# From a worker.


class Hello(Message):
    """A worker's first message, which asks to join the router."""

    info: WorkerInfo
    costs: Costs
    served: str = ""  # the `model` of the worker's last `Welcome`, from this router or an earlier one


class Started(Message):
    """Reports that a sequence has its memory, with `cached` tokens in it and `remaining` to compute."""

    ticket: int
    sample: int
    cached: int
    remaining: int


class Progress(Message):
    """Reports, after a prefill chunk, how many of a sequence's tokens are computed and how many remain."""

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
    """Reports a new lease on these samples' prefix, or its growth.

    With `final`, the worker has let go of the samples. `increment` is None if nothing is worth pulling.
    """

    ticket: int
    samples: list[int]
    increment: RemoteHandle | None
    final: bool
    age: Age


class Offered(Message):
    """Offers a cached prefix, which the worker has leased for a store to pull."""

    handle: RemoteHandle


class Revoked(Message):
    """Reports that the worker has ended a lease on which a receiver may be waiting."""

    lease: int


class Pulled(Message):
    ticket: int
    pages: int
    nbytes: int
    seconds: float
    transport: str  # empty if nothing had to move


class PullFailed(Message):
    """Reports a failed pull. The worker has dropped the ticket, and another may recompute its tokens."""

    ticket: int
    reason: str


class OrderFailed(Message):
    """Reports an order that would fail on any worker. This worker has dropped the ticket."""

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
    more: bool  # further changes follow, which did not fit in this message


class Leaving(Message):
    """Asks the router to drain this worker."""


# Both ways.


class LeaseStatus(Message):
    """Says whether the source's lease was still live when the pull had ended."""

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
