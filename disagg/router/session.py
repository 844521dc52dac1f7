"""A front end's session with the router. It holds each request's tokens, so a request outlives any router.

Like the dispatcher it uses no socket or clock, and the simulator drives it.
"""

import itertools
import math
import random
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from disagg.errors import DisaggError, UnavailableError
from disagg.protocol import frontend as f
from disagg.protocol import wire
from disagg.protocol.images import PicturedPrompt, Pixels, PromptImages
from disagg.protocol.link import Link
from disagg.protocol.messages import Outputs, Refused, Scored
from disagg.protocol.sampling_params import FinishReason, SamplingParams
from disagg.protocol.step import Choice

# A request fails once this many routers have died while serving it, with no new token in between.
MAX_STRIKES = 8
SILENCE = 3.0  # seconds after which the router counts as absent
# A new router gets no request until the old one's workers are back and have reported their caches. The wait
# is at most `_WORKERS_SECONDS`, and at most `_CACHES_SECONDS` more once they are all back.
_WORKERS_SECONDS, _CACHES_SECONDS = 1.0, 0.05
_MAX_UNSENT_ENDS = 4096  # how many `Ended` messages are kept for the next router's metrics
_MAX_ADAPTER_NAMES = 4096  # names of unloaded adapters are remembered too, for the errors of late requests


@dataclass(slots=True)
class Timeline:
    """The times at which the front end learned of each phase of a request."""

    workers: dict[str, float] = field(default_factory=dict)  # when each worker began the request, in order
    first_token: float | None = None
    # The start and end of the first hand-off after the first token.
    handoff: tuple[float, float] | None = None
    # For each sample: how many tokens it has, and when the last of them came.
    latest: dict[int, tuple[int, float]] = field(default_factory=dict)


class Submission(ABC):
    """A request as its front end holds it: the prompt, and all that is needed to continue its samples."""

    def __init__(self, name: str, prompt: list[int], params: SamplingParams, fills_context: bool, place: int):
        self.name, self.prompt, self.params = name, prompt, params
        self.fills_context, self.place = fills_context, place
        self.outputs: Outputs = {sample: [] for sample in range(params.n)}  # of the unfinished samples
        self.marks: list[int] = []
        self.pictured: PicturedPrompt | None = None  # if set, workers get its tokens in place of `prompt`
        self.variant: str | None = None
        # For each sample: the versions of the weights that drew it, each with the index of its first token.
        self.versions: dict[int, list[tuple[str, int]]] = {}
        self.adapter_name = ""
        self.cached_tokens = 0
        self.scores: list[bytes] = []  # the `choices` of each `Scored`
        self.handoff: f.HandoffReport | None = None
        self.timeline = Timeline()
        self.id: int | None = None  # the request's id at the router; None while no router has it
        self.resumed = False
        self.strikes = 0  # routers that have died while serving it since its last token

    @abstractmethod
    def push(self, sample: int, choice: Choice, reason: FinishReason | None) -> None: ...

    @abstractmethod
    def fail(self, error: DisaggError) -> None: ...

    def abort(self, samples: list[int]) -> None:
        """Ends these unfinished samples with the tokens that they have, because an operator has asked."""
        self.fail(UnavailableError("the request was aborted by the server's operator"))


class HeldPixels(dict[bytes, Pixels]):
    """The pixels of a front end's live requests, by digest. A worker may need them until a request ends."""

    def __init__(self) -> None:
        self._holders = Counter[bytes]()

    def hold(self, prompt: PicturedPrompt) -> None:
        self._holders.update(prompt.pixels.keys())
        self.update(prompt.pixels)

    def release(self, prompt: PicturedPrompt) -> None:
        for digest in prompt.pixels:
            self._holders[digest] -= 1
            if not self._holders[digest]:
                del self._holders[digest], self[digest]


def _no_pixel_server() -> str:
    raise DisaggError("this front end cannot serve images to workers")


class ClientSession:
    """A front end's requests and questions, which it sends again to each new router.

    `wait` is how many seconds requests wait while there is no router. `pixel_source` returns the address at
    which workers can pull what is in `pixels`.
    """

    def __init__(
        self,
        hello: f.Attach,
        wait: float,
        rng: random.Random,
        now: float,
        pixel_source: Callable[[], str] = _no_pixel_server,
    ) -> None:
        self.pixels, self._pixel_source = HeldPixels(), pixel_source
        self.state = f.ServerState()
        self.refusal: str | None = None
        self.requests: dict[Submission, None] = {}
        self.questions: dict[int, f.Question] = {}  # the unanswered questions, by id
        self.answers: list[f.Answer] = []  # the caller empties this list
        self.ids = itertools.count()
        self.name = hello.name
        # Counts of HTTP responses since this front end started.
        self.responses: dict[f.ResponseKind, int] = {}
        self._unsent_ends: deque[f.Ended] = deque(maxlen=_MAX_UNSENT_ENDS)
        self._hello, self._wait, self._rng = hello, wait, rng
        self._unsent: dict[Submission, None] = {}
        self._sent: dict[int, Submission] = {}
        self._connected_at = now
        self._next_state, self._source = self.state, ""
        self._adapter_names: dict[str, str] = {}  # by digest, the most recently loaded last
        self._join(now)

    def _join(self, now: float) -> None:
        self.joined = False
        self._link = Link(self._rng.getrandbits(62) + 1, f.ToFrontEnd, now)
        asker = self._hello.asker or self._link.id
        self._hello = replace(self._hello, asker=asker, desired=self._next_state.desired)
        self._link.send(self._hello)
        self._join_at = math.inf
        self._uses: f.UsesAdapters | None = None  # the last one that was sent to this router
        self._asked: set[int] = set()
        self._unsent_responses = dict(self.responses)
        sent, self._sent = self._sent, {}
        self._unsent = dict.fromkeys(sent.values()) | self._unsent
        for request in sent.values():
            request.id, request.strikes = None, request.strikes + 1
            if request.strikes >= MAX_STRIKES:
                self._fail(request, DisaggError(f"{MAX_STRIKES} routers in a row died with this request"))

    def silent(self, now: float, seconds: float = SILENCE) -> bool:
        return self._link.broken(now, seconds)

    def connected(self, now: float) -> bool:
        return self.joined and not self.silent(now)

    # Requests.

    def submit(self, request: Submission) -> None:
        """Queues a new request for the router, or continues a paused one."""
        if request.pictured and request not in self.requests:
            self.pixels.hold(request.pictured)
        if adapter := request.params.adapter:
            request.adapter_name = request.adapter_name or self._adapter_names.get(adapter, adapter)
        self.requests[request] = self._unsent[request] = None

    def pause(self, request: Submission) -> None:
        """Withdraws a request from the router and the workers, but keeps its tokens for a later `submit`."""
        self._unsent.pop(request, None)
        if request.id is not None:
            self._link.send(f.Abort(request.id, None))
            del self._sent[request.id]
            request.id = None

    def cancel(self, request: Submission, sample: int | None = None) -> None:
        """Ends one sample of a request, or all. It does nothing to a sample that has ended."""
        if sample is None or request.outputs.keys() <= {sample}:
            self.pause(request)
            request.outputs.clear()
            self._forget(request)
        elif request.outputs.pop(sample, None) is not None and request.id is not None:
            self._link.send(f.Abort(request.id, sample))

    def _forget(self, request: Submission) -> None:
        if request in self.requests:
            del self.requests[request]
            if request.pictured:
                self.pixels.release(request.pictured)

    def fail_all(self, error: DisaggError) -> None:
        for request in list(self.requests):
            self._fail(request, error)

    def _fail(self, request: Submission, error: DisaggError) -> None:
        self.cancel(request)
        request.fail(error)

    def _abort(self, request: Submission) -> None:
        samples = list(request.outputs)
        self.cancel(request)
        request.abort(samples)

    def offer_bundles(self, source: str) -> None:
        """Records where this process serves the state's bundles, to tell this router and later ones."""
        self._source = source

    def worker_exited(self, worker_id: str) -> None:
        self._link.send(f.WorkerExited(worker_id))

    # Figures for the metrics. The router gathers them, so that any front end can show the whole server's.

    def count_responses(self, kind: f.ResponseKind, count: int) -> None:
        self.responses[kind] = self._unsent_responses[kind] = self.responses.get(kind, 0) + count

    def count_end(self, ended: f.Ended) -> None:
        self._unsent_ends.append(ended)

    # Frames.

    def frames(self, now: float) -> list[bytes]:
        """Returns the frames to transmit. Call it after every event, and every `HEARTBEAT` seconds."""
        if now >= self._join_at:
            self.joined, self.state = True, self._next_state
        if self.connected(now):
            self._connected_at = now
            self._send_waiting()
        elif now - self._connected_at > self._wait:
            self.fail_all(UnavailableError(f"there has been no router for {self._wait:g} s"))
        return [wire.pack(frame) for frame in self._link.frames(now)]

    def _send_waiting(self) -> None:
        unsent, self._unsent = self._unsent, {}
        for request in unsent:
            self._send(request)
        if self._unsent_responses:
            self._link.send(f.Responded([*self._unsent_responses.items()]))
            self._unsent_responses.clear()
        while self._unsent_ends:
            self._link.send(self._unsent_ends.popleft())
        if self.questions:
            for number in sorted(self.questions.keys() - self._asked):
                self._link.send(question := self.questions[number])
                if isinstance(question, f.LoadAdapter | f.SetWeights) and question.source:
                    self._hello = replace(self._hello, source=question.source)
            self._asked = set(self.questions)
        if self._source and not self._hello.source:
            self._hello = replace(self._hello, source=self._source)
            self._link.send(f.OffersBundles(self._source))
        if (desired := self.state.desired).unloading:
            used = {request.params.adapter for request in self.requests}
            uses = f.UsesAdapters(
                desired.serial, [each.digest for each in desired.unloading if each.digest in used]
            )
            if uses != self._uses:
                self._uses = uses
                self._link.send(uses)

    def _send(self, request: Submission) -> None:
        prompt, images = request.prompt, None
        if (pictured := request.pictured) and pictured.images:
            try:
                prompt, images = pictured.tokens, PromptImages(pictured.images, self._pixel_source())
            except DisaggError as error:
                self._fail(request, error)
                return
        request.id = next(self.ids)
        self._sent[request.id] = request
        fields = request.id, request.name, prompt, request.params, request.outputs, request.fills_context
        place = 0 if request.variant else request.place  # an answer that has begun has waited for its round
        rest = place, request.variant, request.resumed, request.marks, images, request.adapter_name
        self._link.send(f.Submit(*fields, *rest))
        request.resumed = True

    def receive(self, data: bytes, now: float) -> None:
        try:
            frame = wire.unpack(data)
        except wire.VersionError as error:
            self.refusal = str(error)
            return
        if not self._link.owns(frame):
            return
        if frame.closed:
            self._join(now)
            return
        for message in self._link.receive(frame, now):
            match message:
                case f.Drawn(tokens):
                    self._take(tokens, now)
                case f.ServerState():
                    self._take_state(message, now)
                case f.Answer():
                    if self.questions.pop(message.id, None):
                        self.answers.append(message)
                case f.AbortUnread(names):
                    for request in [each for each in self.requests if each.resumed and each.id is None]:
                        if names is None or request.name in names:
                            self._abort(request)
                case Refused(reason):
                    self.refusal = reason
                case _:
                    self._update(message, now)

    def _take(self, tokens: list[tuple[int, int, Choice, FinishReason | None]], now: float) -> None:
        for number, sample, choice, reason in tokens:
            if (request := self._sent.get(number)) and sample in request.outputs:
                output = request.outputs[sample]
                version, spans = self._next_state.desired.version, request.versions.setdefault(sample, [])
                if not spans or spans[-1][0] != version:
                    spans.append((version, len(output)))
                output.append(choice.token)
                request.timeline.latest[sample] = len(output), now
                request.strikes = 0
                if reason:
                    del request.outputs[sample]
                if not request.outputs:  # the router has ended the request already
                    del self._sent[number]
                    self._forget(request)
                    request.id = None
                request.push(sample, choice, reason)

    def _take_state(self, state: f.ServerState, now: float) -> None:
        state.largest = state.largest or self.state.largest  # so that limits hold while workers restart
        self._next_state, names = state, self._adapter_names
        for adapter in state.desired.adapters:
            names.pop(adapter.bundle.digest, None)
            names[adapter.bundle.digest] = adapter.name
        while len(names) > _MAX_ADAPTER_NAMES:
            del names[next(iter(names))]
        if self.joined or not self.state.workers:
            self.joined, self.state = True, state
        else:
            back = self.state.workers.keys() <= state.workers.keys()
            self._join_at = min(self._join_at, now + (_CACHES_SECONDS if back else _WORKERS_SECONDS))

    def _update(self, message: f.ToRequest, now: float) -> None:
        request = self._sent.get(message.ticket if isinstance(message, Scored) else message.id)
        if request is None:  # the router sent the message before it got our `Abort`
            return
        timeline = request.timeline
        match message:
            case f.Reached(_, worker):
                timeline.workers.setdefault(worker, now)
            case Scored(_, start, choices):
                request.scores = [*request.scores, choices] if start else [choices]
            case f.Answering(_, variant, cached_tokens):
                request.variant, request.cached_tokens = variant, cached_tokens
                timeline.first_token = timeline.first_token or now
            case f.HandedOff(_, report):
                if timeline.first_token and not timeline.handoff:
                    timeline.handoff = max(timeline.first_token, now - report.ms / 1000), now
                request.handoff = request.handoff or report
            case f.Aborted():
                self._abort(request)
            case f.Failed(_, kind, reason):
                self._fail(request, f.ERRORS[kind](reason))
