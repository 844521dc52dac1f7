"""What the router knows about front ends, requests, workers, stores and hand-offs."""

import copy
import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from msgspec import structs

from cache_manager import Groups, RemoteHandle
from disagg.errors import DisaggError
from disagg.protocol.cache_index import CacheIndex
from disagg.protocol.costs import Costs
from disagg.protocol.desired import Bundle, DesiredState
from disagg.protocol.frontend import Drawn, Failed, ServerState, Submit, UsesAdapters
from disagg.protocol.link import Link
from disagg.protocol.messages import (
    Age,
    DiskUsage,
    Outputs,
    PrefillBudget,
    Pulled,
    Source,
    Usage,
)
from disagg.protocol.peers import CacheForm, PeerInfo, Role, StoreInfo, WorkerInfo
from disagg.protocol.phases import transition
from disagg.protocol.sampling_params import FinishReason
from disagg.protocol.step import Choice
from disagg.protocol.wire import Message
from disagg.router.dispatch.phases import TRANSITIONS, Event, Phase


@dataclass(eq=False)
class FrontEndState:
    """A front end that has joined."""

    name: str  # empty for a supervisor
    pid: int
    link: Link
    requests: dict[int, "Request"] = field(default_factory=dict)
    # The tokens not yet sent, as (request id, sample, choice, finish reason).
    drawn: list[tuple[int, int, Choice, FinishReason | None]] = field(default_factory=list)
    told: ServerState | None = None  # the state that this front end was last sent
    asker: int = 0  # as in `Attach`
    source: str = ""  # the address of this front end's bundles, if it has offered any
    uses: UsesAdapters | None = None

    def flush(self) -> None:
        if self.drawn:
            self.link.send(Drawn(self.drawn))
            self.drawn.clear()

    def send(self, message: Message) -> None:
        self.flush()
        self.link.send(message)

    def fail(self, request_id: int, error: DisaggError) -> None:
        self.send(Failed(request_id, type(error).__name__, str(error)))


class StoreRead(NamedTuple):
    """The times of a request's read from a store."""

    began: float
    deadline: float  # when the read is given up, since computing the prefix would have been as quick


class Request:
    """A live request: its prompt, its unfinished samples' tokens, and the jobs that own those samples."""

    def __init__(self, frontend: FrontEndState, message: Submit, age: Age, now: float) -> None:
        self.frontend, self.age, self.submitted_at = frontend, age, now
        self.id, self.name, self.fills_context = message.id, message.name, message.fills_context
        self.prompt, self.params, self.outputs = message.prompt, message.params, message.outputs
        self.marks, self.images, self._place = message.marks, message.images, message.place
        # The client's own salt. `params.cache_salt` also names the adapter and the weights.
        self.salt, self.adapter_name = message.params.cache_salt, message.adapter_name
        self.held = False  # the request is held back while a change waits for earlier requests to end
        self.kept_orders: dict[WorkerState, int] = {}  # the ticket of the order that each worker keeps
        self.jobs: list[Job] = []
        self.variant = message.variant  # the variant of the workers that have computed its tokens
        self.answering = message.variant is not None  # whether a token has gone to its client
        self.start_again()
        self.pull_failed = False  # if set, the request is recomputed on a decode worker, and not pulled again
        self.lost_leases = 0
        self.store_read: StoreRead | None = None  # the latest read from a store
        self.strikes = 0  # workers that have died while computing it since its last token
        self.reached: WorkerState | None = None  # the worker that its front end was last told of
        self.token_at: dict[int, float] = {}

    def start_again(self) -> None:
        """Forgets what was computed and looked up, for a request that is on no worker. Its tokens stay."""
        # If the answer has begun, its cache may be on any worker, whatever the policy.
        self.continued = self.answering
        self.cached_tokens: int | None = 0 if self.answering else None
        # The tokens to look for in the workers' caches, and the digests of their pages by page size.
        only_output = next(iter(self.outputs.values())) if len(self.outputs) == 1 else []
        self.prefix = self.prompt + only_output if only_output else self.prompt
        self.digests: dict[int, list[bytes]] = {}
        self.prefilled = 0  # the most prompt tokens that any worker has covered
        # Whether a worker or store has been asked for its cached prefix, which is tried once.
        self.fetched = False

    def move_to_checkpoint(self, checkpoint: str | None) -> None:
        """Lets an answer that has begun go on with the workers that count as having this checkpoint."""
        if self.variant:
            _, _, fingerprint = self.variant.partition(" ")
            self.variant = f"{checkpoint} {fingerprint}"

    def name_prefixes(self, salt: str) -> None:
        """Sets the cache salt under which workers and stores keep this request's prefixes."""
        if salt != self.params.cache_salt:
            self.params = copy.copy(self.params)
            self.params.cache_salt = salt

    @property
    def max_length(self) -> int:
        """The maximum number of tokens in a sample's cache. The last token is drawn, but never computed."""
        assert self.params.max_tokens is not None
        return len(self.prompt) + self.params.max_tokens - 1

    def further_rounds(self, samples: Iterable[int]) -> list[int]:
        """Returns the rounds of these samples, without that of the client's very first sample."""
        return [self.age[1] + sample for sample in samples if self._place + sample]

    def length(self, samples: set[int]) -> int:
        """Returns the length of the longest of these samples, with the prompt."""
        longest = 0
        for sample in samples:  # several times quicker than `max`, and placement asks about every job
            if (length := len(self.outputs[sample])) > longest:
                longest = length
        return len(self.prompt) + longest

    def next_length(self, samples: set[int]) -> int:
        """Returns how many tokens a worker must hold to continue these samples after their next token."""
        return min(self.length(samples) + 1, self.max_length)


@dataclass(eq=False)
class Job:
    """Some samples of a request: in the router's queue, or under a ticket on a worker or a store."""

    request: Request
    samples: set[int]
    phase: Phase
    ticket: int = field(init=False)  # `ticket` and `peer` are unset while the job is queued
    peer: "PeerState" = field(init=False)
    hands_off: bool = False  # its worker will export it once it could decode
    prefill_tokens_left: int = 0  # the tokens to compute before its next draw
    tower_work: dict[int, float] = field(default_factory=dict)  # as `Towers.work` returns it
    target: "WorkerState | None" = None  # the worker that should receive its export
    inbound: "Handoff | None" = None  # the hand-off that it receives, until that is confirmed
    outbound: "Handoff | None" = None  # the hand-off that it sends, while that lease still grows
    stranded_at: float | None = None  # the time since which no worker could take the job
    overdue: bool = False  # the job has been queued for so long that an outdated worker will do

    def on(self, event: Event) -> None:
        self.phase = transition(TRANSITIONS, self.phase, event)

    @property
    def worker(self) -> "WorkerState":
        """The peer of a job that is on a worker."""
        assert isinstance(self.peer, WorkerState)
        return self.peer

    @property
    def staying(self) -> bool:
        """Whether the job is computing on a worker that it is not about to leave."""
        return self.phase is Phase.COMPUTING and not self.hands_off

    @property
    def outputs(self) -> Outputs:
        return {sample: self.request.outputs[sample] for sample in sorted(self.samples)}

    @property
    def length(self) -> int:
        return self.request.length(self.samples)

    @property
    def tower_work_left(self) -> float:
        """The tower's work on the images among the tokens that are left to prefill, in tokens of text."""
        start = self.length - self.prefill_tokens_left if self.tower_work else 0
        return sum(work for end, work in self.tower_work.items() if end > start)

    def fits(self, worker: "WorkerState") -> bool:
        """Returns whether the job could continue on this worker."""
        return worker.fits(self.request, self.request.next_length(self.samples))


@dataclass(eq=False)
class Save:
    """A store's pull of a prefix that a worker has offered. It has the phases of a job that receives."""

    ticket: int
    peer: "StoreState"
    inbound: "Handoff"
    phase: Phase = Phase.PULLING

    def on(self, event: Event) -> None:
        self.phase = transition(TRANSITIONS, self.phase, event)


@dataclass(eq=False)
class Handoff:
    """A lease, with the job that extends it and the job or save that pulls it."""

    holder: "PeerState"
    handle: RemoteHandle
    age: Age
    sender: Job | None  # None once the handle is final
    receiver: Job | Save | None = None
    final_at: float = 0.0
    migration: bool = False
    pulled: Pulled | None = None  # once set, the acknowledgement has gone out and used up the lease

    def source(self) -> Source:
        return Source(self.holder.info.pool, self.handle, self.sender is None, self.age)


@dataclass(eq=False)
class PeerState:
    """A worker or a store that has joined."""

    info: PeerInfo
    link: Link
    _: KW_ONLY
    usage: Usage = field(default_factory=Usage)
    jobs: dict[int, Job] = field(default_factory=dict)
    leases: dict[int, Handoff] = field(default_factory=dict)
    cached: CacheIndex = field(default_factory=CacheIndex)
    cache_known: bool = False  # whether `cached` has received all that the peer's cache held when it joined
    draining: bool = False
    retired: bool = False
    two_forms: bool = False  # the worker has two forms, or for a store any worker that can read from it
    checkpoint: str | None = field(init=False)  # the digest of the checkpoint that the peer counts as having
    # A key for `checkpoint` and the fingerprint. Workers of one variant compute the same function, and no
    # answer mixes two variants.
    variant: str = field(init=False)

    def __post_init__(self) -> None:
        self.count_as(self.info.model.weights)

    def count_as(self, checkpoint: str | None) -> None:
        self.checkpoint, self.variant = checkpoint, f"{checkpoint} {self.info.fingerprint}"

    @cached_property
    def groups(self) -> Groups:
        return self.info.groups

    def reusable(self, request: Request, tokens: int) -> int:
        """Returns how many of a request's first `tokens` tokens may come from this peer's prefix cache.

        The last token is left to compute, and with two forms no cache serves an answer.
        """
        return min(tokens - 1, len(request.prompt)) if self.two_forms else tokens - 1


@dataclass(eq=False)
class StoreState(PeerState):
    info: StoreInfo
    saves: dict[int, Save] = field(default_factory=dict)  # by ticket
    disk: DiskUsage = field(default_factory=DiskUsage)
    seconds_per_byte: float = 0.0  # the cost of its reads, from the fetch to the confirmation

    def serves(self, worker: "WorkerState") -> bool:
        """Returns whether the worker may read from this store and save to it."""
        return self.variant == worker.variant and not self.draining


@dataclass(eq=False)
class Sync:
    """A worker's progress towards the desired state. `CatchUp` updates it."""

    applied: DesiredState | None = None  # None if the worker joined while it was applying a state
    asked: DesiredState | None = None  # the state that the worker is preparing, or with `applying`, applying
    applying: bool = False
    deadline: float = math.inf  # the time by which the worker must reply
    prepared: DesiredState | None = None
    holds_extra: bool = False  # the worker has prepared a state since it last applied one
    refusal: str | None = None  # why the worker cannot take the committed state
    failures: int = 0
    retry_at: float = 0.0
    source: str = ""  # the address of its bundles
    has_caught_up: bool = False  # the worker has had the committed state at some time since it joined
    expelled: bool = False  # the worker has been told to exit
    ready: bool = False  # the worker may get jobs
    adapters: dict[str, Bundle] = field(default_factory=dict)  # the adapters that its jobs may use, by digest

    @property
    def stuck(self) -> bool:
        return self.refusal is not None or self.expelled


@dataclass(eq=False)
class WorkerState(PeerState):
    info: WorkerInfo
    costs: Costs
    role: Role
    transport: str  # the transport of its latest hand-off
    budget: PrefillBudget | None = None
    borrowed: list[int] = field(default_factory=list)  # the cores that idle workers have lent it
    dismissed: bool = False  # the operator asked for the drain, not a signal
    signalled_at: float = -math.inf  # when it asked to be drained
    outdated: bool = False  # a rollout is replacing its weights
    offers: bool = False  # whether the worker has been told to offer its prefixes to stores
    expects_grammars: bool = False  # whether the worker has been told that clients use grammars
    # The images whose embeddings the worker probably keeps, the least recently used first. Maps an image's
    # cache salt and digest to its number of tokens.
    embedded: dict[tuple[str, bytes], int] = field(default_factory=dict)
    sync: Sync = field(default_factory=Sync)
    in_slots: list[str] = field(default_factory=list)  # the digests of the adapters that it has loaded

    def __post_init__(self) -> None:
        super().__post_init__()
        self.capacity, self.two_forms = self.info.capacity, self.info.two_forms

    @property
    def cache_form(self) -> CacheForm:
        """Returns the worker's `CacheForm`, with the checkpoint that it counts as having as the weights.

        A store holds this worker's prefixes only if it has the same form.
        """
        form = self.info.cache_form
        return structs.replace(form, model=replace(form.model, weights=self.checkpoint))

    @property
    def sends_jobs(self) -> bool:
        """Whether the worker has a lease that is for another worker, and not for a store."""
        return any(not isinstance(handoff.receiver, Save) for handoff in self.leases.values())

    def may_serve(self, request: Request) -> bool:
        """Returns whether the desired state lets this worker compute or export a request's tokens now."""
        adapter = request.params.adapter
        return self.sync.ready and not request.held and (not adapter or adapter in self.sync.adapters)

    def fits(self, request: Request, tokens: int) -> bool:
        """Returns whether this worker can hold `tokens` tokens, and has the request's variant, if any.

        A request with images needs a tower even where it only decodes, since a preemption computes it again.
        """
        sees = request.images is None or self.info.tower is not None
        suits = self.capacity >= tokens and request.variant in (None, self.variant) and sees
        return suits and self.may_serve(request)
