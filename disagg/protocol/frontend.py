"""The messages between a front end and the router. A supervisor joins as a front end that submits nothing.

An id names one submission of a request to one router, as a ticket names one stay on a worker. The front end
keeps the tokens, so it can submit the request again under a new id, to this router or the next.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from disagg.errors import DisaggError, InvalidRequestError, OverloadedError, UnavailableError
from disagg.protocol.desired import Adapter, Bundle, DesiredState, PauseMode
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.images import PromptImages
from disagg.protocol.messages import Outputs, Refused, Scored
from disagg.protocol.peers import CacheForm, Role
from disagg.protocol.sampling_params import FinishReason, SamplingParams
from disagg.protocol.step import Choice
from disagg.protocol.wire import Message, Value

ERRORS = {
    kind.__name__: kind for kind in (DisaggError, InvalidRequestError, OverloadedError, UnavailableError)
}


@dataclass(frozen=True)
class HandoffReport:
    """The figures of a completed hand-off. `ms` runs from the source's last export to its confirmation."""

    prefill_pid: int
    decode_pid: int
    pages: int
    bytes: int
    ms: float


class ResponseKind(NamedTuple):
    """The labels by which HTTP responses are counted. Each has few values, and none is a client's text."""

    route: str
    method: str
    status: int


EndReason = Literal[FinishReason, "abort", "error"]


def frontend_name(host: str, pid: int) -> str:
    return f"{host}-{pid}"


# From a front end.


class Attach(Message):
    """A front end's first message, which asks to join the router."""

    name: str
    model: ModelIdentity | None  # None from a supervisor
    pid: int = 0
    # From a store: its id. It joins once it knows the `CacheForm` of the workers' pages and slots.
    store: str = ""
    # The session fills in the rest.
    asker: int = 0  # a random number that, with a question's id, identifies the question to any router
    desired: DesiredState = DesiredState()  # as the last router told it
    source: str = ""  # the address at which this process has offered bundles


class Submit(Message):
    id: int
    name: str
    prompt: list[int]
    params: SamplingParams  # complete with a seed, a token limit, and the model's end-of-sequence ids
    outputs: Outputs  # the tokens so far of each sample that has not finished
    fills_context: bool  # the answer may run to the end of the context of whichever worker has it
    place: int  # how many samples of the same client request come before this prompt's
    variant: str | None  # the model variant of the workers that drew the request's tokens so far
    resumed: bool  # the request was submitted before, under another id
    marks: list[int] = []  # as in an `Order`
    images: PromptImages | None = None
    adapter_name: str = ""  # the name that `params.adapter` had when the request began, for an error


class Abort(Message):
    id: int
    sample: int | None  # None aborts all samples


class UsesAdapters(Message):
    """Lists the unloading adapters that a front end's requests still use, as of the state with this serial.

    The router cannot tell that itself: a front end withdraws a request while its client is behind with
    reading.
    """

    serial: int
    adapters: list[str]


class OffersBundles(Message):
    """Gives the address from which workers can pull the bundles that a front end or a supervisor holds."""

    source: str


class WorkerExited(Message):
    """Reports that a worker's process has ended. Its supervisor knows that before the router does."""

    worker: str


class Responded(Message):
    """A front end's totals of HTTP responses since it started, for the kinds whose totals have changed."""

    totals: list[tuple[ResponseKind, int]]


class EndedSample(Value):
    reason: EndReason
    tokens: int
    decode_seconds: float  # from the prompt's first token to this sample's last


class Ended(Message):
    """A finished prompt's figures, for the metrics.

    Only its front end knows them across pauses and routers.
    """

    prompt_tokens: int
    max_tokens: int
    prefill_seconds: float  # from the start on a worker to the first token
    samples: list[EndedSample]


class GetStatus(Message):
    id: int


class Drain(Message):
    id: int
    worker: str


class SetRole(Message):
    id: int
    worker: str
    role: Role


# The questions below change the `DesiredState`. Each is answered once every live worker has applied the
# change, or with a refusal if nothing has changed. A `source` is the address of a holder of the bundle.


class LoadAdapter(Message):
    id: int
    adapter: Adapter
    source: str
    replace: bool = False  # the adapter may take the name of another
    # The adapter is from --lora-modules. It is loaded once in a server's life, so a front end that restarts
    # does not undo an unload.
    at_start: bool = False


class UnloadAdapter(Message):
    id: int
    name: str


class SetWeights(Message):
    """Asks for new weights, or without a `bundle`, only renames the version. The answer is the version."""

    id: int
    bundle: Bundle | None
    over: Bundle | None  # the weights over which `bundle` was merged, which must still be the server's
    version: str | None  # with None, the router makes one
    source: str


class Pause(Message):
    id: int
    mode: PauseMode
    clear_cache: bool


class Resume(Message):
    id: int


class Sleep(Message):
    id: int
    level: int
    mode: PauseMode


class WakeUp(Message):
    id: int


class ResetCaches(Message):
    """Asks to forget every cached prefix. The answer's value says whether that was done."""

    id: int
    running: bool  # if true, running requests are computed again; if false, they prevent the reset


class AbortRequests(Message):
    """Ends the named requests, or all, with the tokens that they have. The answer's value is their number."""

    id: int
    names: list[str] | None


Change = LoadAdapter | UnloadAdapter | SetWeights | Pause | Resume | Sleep | WakeUp | ResetCaches
Question = GetStatus | Drain | SetRole | AbortRequests | Change
FromFrontEnd = (
    Attach | Submit | Abort | UsesAdapters | OffersBundles | WorkerExited | Responded | Ended | Question
)


# From the router.


class WorkerSummary(Value):
    role: Role
    draining: bool
    cache_size: str
    stuck: bool = False  # the worker cannot apply the desired state, so it gets no requests


class ServerState(Message):
    """The router's view of the server. It is sent when a front end has joined, and then on every change."""

    pid: int = 0
    starting: bool = True  # true until the workers and stores that start with the router have joined
    workers: dict[str, WorkerSummary] = {}
    frontends: list[str] = []
    max_model_len: int | None = None  # the router's own limit
    # (context length, tokens that the cache holds) of the worker with the largest capacity.
    largest: tuple[int, int] | None = None
    # Digests of (the router's copy of the weights, the weights that workers should have).
    weights: tuple[str | None, str | None] = (None, None)
    stores: list[str] = []
    cache: CacheForm | None = None  # the cache form of the newest worker
    control: str = ""  # the address on which the router listens for workers; empty for loopback
    text_only: bool = False  # the workers have left out the model's vision tower
    desired: DesiredState = DesiredState()
    sources: list[str] = []  # the addresses from which the bundles of `desired` can be pulled
    adapter_slots: int = 0  # the most that any worker has


class Reached(Message):
    """Names the worker that has begun to compute a request. It is sent whenever that worker changes."""

    id: int
    worker: str


class Answering(Message):
    """Gives a request's model variant and its count of cached tokens, before its first token."""

    id: int
    variant: str
    cached_tokens: int


class Drawn(Message):
    tokens: list[tuple[int, int, Choice, FinishReason | None]]  # (id, sample, choice, finish reason)


class Aborted(Message):
    """Says that an operator has ended a request. Its samples keep their tokens."""

    id: int


class AbortUnread(Message):
    """Tells a front end to abort the requests that it has withdrawn: the named ones, or all.

    A front end withdraws a request from the router while its client is behind with reading.
    """

    names: list[str] | None


class HandedOff(Message):
    id: int
    report: HandoffReport


class Failed(Message):
    id: int
    kind: str  # a key of `ERRORS`
    reason: str


class Answer(Message):
    """The router's reply to the `Question` with this id."""

    id: int
    value: Any = None
    refusal: str | None = None
    unavailable: bool = False  # the refusal is for want of workers, so the same question may succeed later


# When the router forwards a `Scored`, the request's id takes the place of the ticket.
ToRequest = Scored | Reached | Answering | Aborted | HandedOff | Failed
ToFrontEnd = Refused | ServerState | Drawn | Answer | AbortUnread | ToRequest
