"""The messages between the router and its peers, workers and stores. The router relays between them.

A ticket names one stay of some of a request's samples on one worker. The router never reuses one, and
drops a message about a ticket that it has withdrawn, so a worker cannot emit into a stream that has moved.

A hand-off, from source S through router R to receiver D:

    S -> R  Exported      R -> D  Order, then an ExtendSource for each later part of the same lease
    D -> R  Pulled        R -> S  Acknowledge
    S -> R  LeaseStatus   R -> D  LeaseStatus; if it was live, D commits and goes on

A store takes part in the same hand-off. To be read it is S, and answers a Fetch with Exported. To save a
prefix it is D: S then begins with Offered, and D gets a Save in place of the Order.
"""

from dataclasses import replace
from typing import Literal

from cache_manager import RemoteHandle
from disagg.protocol.cache_index import CacheChange
from disagg.protocol.costs import Costs
from disagg.protocol.desired import DesiredState
from disagg.protocol.images import PromptImages
from disagg.protocol.peers import Numerics, PoolMap, Role, StoreInfo, WorkerInfo
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import Choice
from disagg.protocol.tower_costs import TowerCosts
from disagg.protocol.wire import Message, Value

# When a worker stops and exports: never; "prefill", once it has drawn a token; "now", with what it has
# cached.
Stop = Literal["never", "prefill", "now"]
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


class Save(Message):
    """Tells a store to pull the part of this prefix that it lacks."""

    ticket: int
    source: Source
    numerics: Numerics  # the numerics of the worker that offered the prefix


class Fetch(Message):
    """Tells a store to lease its longest usable prefix of `tokens` for these samples, and to export it."""

    ticket: int
    tokens: list[int]
    salt: str
    samples: list[int]
    age: Age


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
    images: PromptImages | None = None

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

    role: Role
    drain: bool


class Prepare(Message):
    """Asks a worker to obtain a state's bundles from `sources`, and to say whether it could apply it."""

    state: DesiredState
    sources: list[str]


class Apply(Message):
    """Tells a worker to apply the state that it has just prepared."""

    state: DesiredState


class Retire(Message):
    """Tells a worker that it has been drained and may exit."""


# From a worker or a store.


class Hello(Message):
    """A worker's first message, which asks to join the router."""

    info: WorkerInfo
    costs: Costs
    served: str = ""  # the `model` of the worker's last `Welcome`, from this router or an earlier one
    state: DesiredState = DesiredState()  # the state of the worker's last `Apply`
    applied: bool = True  # false while the worker is still applying `state`
    holds_extra: bool = False  # the worker may hold the bundles of a state that it has only prepared
    source: str = ""  # as in `Prepared`


class StoreHello(Message):
    """A store's first message, which asks to join the router."""

    info: StoreInfo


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


class AwaitingPixels(Message):
    """Reports that a sequence's front end is slow to send pixels, so no prompt should queue behind it."""

    ticket: int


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
    """Reports that the whole of a lease has arrived."""

    ticket: int
    pages: int  # the pages that were pulled, those of windows included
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
    window_pages_in_use: int = 0  # over all windows


class DiskUsage(Message):
    blocks: int = 0
    nbytes: int = 0
    capacity: int = 0  # in bytes
    errors: int = 0


class CacheChanges(Message):
    changes: list[CacheChange]
    more: bool  # further changes follow, which did not fit in this message


class Prepared(Message):
    refusal: str | None
    source: str  # the address at which the worker's bundles can be pulled; empty if it has never had any


class Applied(Message):
    pool: PoolMap  # waking may have moved the pool


class AdaptersInSlots(Message):
    """Reports the digests of the adapters that a worker could use without loading them."""

    adapters: list[str]


class Leaving(Message):
    """Asks the router to drain this worker."""


# Both ways.


class LeaseStatus(Message):
    """Says whether the source's lease was still live when the pull had ended."""

    ticket: int
    live: bool


ToSequence = ExtendSource | StopAndExport | Cancel | LeaseStatus
ToPeer = Acknowledge | Renew | PeerGone
ToKeeper = Fetch | Save | Cancel | LeaseStatus | ToPeer
Advice = PrefillBudget | UseCores | UseStores | ExpectGrammars
ToEngine = Order | ToSequence | Advice | ToPeer
ToSession = Welcome | Refused | Retire
ToWorker = ToSession | Remember | RepeatOrder | ForgetOrder | Prepare | Apply | ToEngine
ToStore = ToSession | ToKeeper
ToJob = Started | Progress | AwaitingPixels | Scored | Pulled | PullFailed | OrderFailed
FromPeer = (
    Hello
    | StoreHello
    | ToJob
    | Tokens
    | Exported
    | Offered
    | Revoked
    | LeaseStatus
    | Usage
    | DiskUsage
    | Costs
    | TowerCosts
    | CacheChanges
    | Prepared
    | Applied
    | AdaptersInSlots
    | Leaving
)
