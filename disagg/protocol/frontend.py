"""The messages between a front end and the router. A supervisor joins as a front end that submits nothing.

An id names one stay of a request with one router, as a ticket does with a worker. The front end keeps the
tokens, so it can submit the request again under a new id, to this router or the next.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from disagg.errors import DisaggError, InvalidRequestError, OverloadedError, UnavailableError
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.messages import CacheForm, Outputs, Refused, Role, Scored
from disagg.protocol.sampling_params import FinishReason, SamplingParams
from disagg.protocol.step import Choice
from disagg.protocol.wire import Message, Value

ERRORS = {
    kind.__name__: kind for kind in (DisaggError, InvalidRequestError, OverloadedError, UnavailableError)
}


@dataclass(frozen=True)
class HandoffReport:
    """A committed pull. `ms` runs from the source's last export to its confirmation."""

    prefill_pid: int
    decode_pid: int
    pages: int
    bytes: int
    ms: float


class ResponseKind(NamedTuple):
    """What HTTP responses are counted by. Each field has few values, and none is a client's own text."""

    route: str
    method: str
    status: int


EndReason = Literal[FinishReason, "abort", "error"]


def frontend_name(host: str, pid: int) -> str:
    return f"{host}-{pid}"


# From a front end.


class Attach(Message):
    name: str
    model: ModelIdentity | None  # None from a supervisor
    pid: int = 0
    store: str = ""  # the id of a store that will join once it knows the form of the workers' blocks


class Submit(Message):
    id: int
    name: str
    prompt: list[int]
    params: SamplingParams  # with a seed, a token limit, and the model's end-of-sequence ids
    outputs: Outputs  # of the samples that have not finished
    fills_context: bool  # it may run to the end of the context, wherever that then is
    place: int  # how many samples of the same client's request come before it
    variant: str | None  # of the workers that drew its tokens so far
    resumed: bool  # it was accepted before
    marks: list[int] = []  # as in an `Order`


class Abort(Message):
    id: int
    sample: int | None  # None for all


class WorkerExited(Message):
    """Whoever started a worker knows of its end before the router does."""

    worker: str


class Responded(Message):
    """How many HTTP responses a front end has sent since it started, of the kinds that have changed."""

    totals: list[tuple[ResponseKind, int]]


class EndedSample(Value):
    reason: EndReason
    tokens: int
    decode_seconds: float  # from the prompt's first token to this sample's last


class Ended(Message):
    """A prompt's figures for the metrics. Only its front end knows them across pauses and routers."""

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


Question = GetStatus | Drain | SetRole
FromFrontEnd = Attach | Submit | Abort | WorkerExited | Responded | Ended | Question


# From the router.


class WorkerSummary(Value):
    role: str
    draining: bool
    cache_size: str


class ServerState(Message):
    """Sent when a front end has joined, and then on every change."""

    pid: int = 0
    starting: bool = True  # until the workers and stores that start with the router have joined
    workers: dict[str, WorkerSummary] = {}
    frontends: list[str] = []
    max_model_len: int | None = None  # the router's own limit
    largest: tuple[int, int] | None = None  # the context length and the pool's tokens of the largest worker
    weights: tuple[str | None, str | None] = (None, None)  # the router's copy; those that workers should have
    stores: list[str] = []
    cache: CacheForm | None = None  # that of the newest worker


class Reached(Message):
    """Another worker has begun to compute a request."""

    id: int
    worker: str


class Answering(Message):
    """Comes before a request's first token."""

    id: int
    variant: str
    cached_tokens: int


class Drawn(Message):
    tokens: list[tuple[int, int, Choice, FinishReason | None]]  # (id, sample, choice, why it is the last)


class HandedOff(Message):
    id: int
    report: HandoffReport


class Failed(Message):
    id: int
    kind: str  # a key of `ERRORS`
    reason: str


class Answer(Message):
    id: int
    value: Any = None
    refusal: str | None = None


# In a `Scored` that is passed on, the request's id takes the place of the ticket.
ToFrontEnd = Refused | ServerState | Scored | Reached | Answering | Drawn | HandedOff | Failed | Answer
