"""A server in simulated time. The engines and the dispatcher are real; steps and pulls only take time."""

import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from disagg.bench.fake_worker import fake_engine
from disagg.bench.serve.results import Stream
from disagg.errors import DisaggError
from disagg.options import RouterSpec, ServerOptions
from disagg.planning.profiles import Profile
from disagg.protocol import wire
from disagg.protocol.frontend import Attach
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.link import HEARTBEAT
from disagg.protocol.messages import PoolMap, Role
from disagg.protocol.sampling_params import FinishReason, SamplingParams
from disagg.protocol.step import Choice, SeqOutput, Step
from disagg.router.dispatch.dispatcher import Dispatcher
from disagg.router.session import ClientSession, Submission
from disagg.worker.engine.actions import Action, Pull
from disagg.worker.engine.session import Session

_MODEL = ModelIdentity("simulated", None, {}, None, "simulated")
_HOP_SECONDS = 0.0005  # of a message
# What the engine, the router and a front end take from a CPU worker's cores.
_HOST_STEP_SECONDS, _HOST_TOKEN_SECONDS = 0.0012, 0.0001
_TOKEN = Choice(0)


@dataclass(frozen=True)
class Cluster:
    profile: Profile
    prefill: int
    decode: int
    settings: ServerOptions
    link: float  # bytes a second, of each rank's pulls


class Simulation:
    def __init__(self, cluster: Cluster) -> None:
        self.now, self.rng, self.cluster = 0.0, random.Random(0), cluster
        self.streams: list[Stream] = []
        self.open = 0  # requests that have been sent, and have not ended
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._routes: dict[int, Callable[[bytes], None]] = {}
        self._flushing = False
        self.dispatcher = Dispatcher(RouterSpec(settings=cluster.settings, model=_MODEL), self.rng, 0)
        self._client = ClientSession(Attach("simulated", None), 1e9, self.rng, 0.0)
        roles: list[Role] = [*["prefill"] * cluster.prefill, *["decode"] * cluster.decode]  # type: ignore[list-item]
        self._workers = [_Worker(self, number, role) for number, role in enumerate(roles)]
        self._tick()
        self.run(lambda: len(self._client.state.workers) == len(roles))

    def after(self, seconds: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event))

    def run(self, until: Callable[[], bool]) -> None:
        while not until():
            self.now, _, event = heapq.heappop(self._events)
            event()

    def submit(self, prompt_tokens: int, output_tokens: int, then: Callable[[], None] = lambda: None) -> None:
        """No two prompts share a prefix. `then` is called at its end."""
        self.streams.append(stream := Stream(0, self.now, prompt_tokens=prompt_tokens))
        self.open += 1
        self._client.submit(_Request(self, stream, output_tokens, then))
        self._pump()

    def to_router(self, reply: Callable[[bytes], None], data: bytes) -> None:
        def arrive() -> None:
            frame = wire.unpack(data)
            self._routes[frame.sender] = reply
            self.dispatcher.receive(frame, self.now)
            if not self._flushing:  # as the router's loop does, it takes all that has come before it answers
                self._flushing = True
                self.after(_HOP_SECONDS, self._flush)

        self.after(_HOP_SECONDS, arrive)

    def _flush(self) -> None:
        self._flushing = False
        if self.dispatcher.membership.begin_reading():
            self.dispatcher.membership.end_reading(_MODEL.weights)
        for frame in self.dispatcher.frames(self.now):
            self._routes[frame.receiver](wire.pack(frame))

    def _receive(self, data: bytes) -> None:
        self._client.receive(data, self.now)
        self._pump()

    def _pump(self) -> None:
        for data in self._client.frames(self.now):
            self.to_router(self._receive, data)

    def _tick(self) -> None:
        self.after(HEARTBEAT, self._tick)
        self.dispatcher.tick(self.now)
        for worker in self._workers:
            worker.session.turn(self.now)
        self._pump()
        self._flush()


class _Request(Submission):
    def __init__(self, world: Simulation, stream: Stream, tokens: int, then: Callable[[], None]) -> None:
        params = SamplingParams(max_tokens=tokens, seed=0)
        super().__init__("", [len(world.streams)] * stream.prompt_tokens, params, False, 0)
        self._world, self._times, self._then = world, stream.times, then

    def push(self, sample: int, choice: Choice, reason: FinishReason | None) -> None:
        self._times.append(self._world.now)
        if reason:
            self._world.open -= 1
            self._then()

    def fail(self, error: DisaggError) -> None:
        raise DisaggError(f"a simulated request failed: {error}")


class _Worker:
    """A `Host`."""

    depth = 1

    def __init__(self, world: Simulation, number: int, role: Role) -> None:
        cluster, profile = world.cluster, world.cluster.profile
        layout, own = profile.layout, profile.cores
        self._world, self._costs = world, profile.prefill if role == "prefill" else profile.decode
        self._pool = PoolMap([number.to_bytes(4)], layout.page_bytes, layout.slot_bytes, 0)
        self._engine = engine = fake_engine(
            role,
            _MODEL,
            1 << 30,
            1.0,
            id=f"{role}-{number}",
            pool=self._pool,
            page_size=layout.page_size,
            num_pages=profile.num_pages,
            num_slots=profile.num_slots,
            chunk=profile.chunk,
            max_num_seqs=profile.max_num_seqs,
            cores=[*range(number * own, (number + 1) * own)],
            core_group="host" * (0 < own * (cluster.prefill + cluster.decode) <= profile.host_cores),
        )
        engine.costs = self._costs
        self._pulls: deque[Pull] = deque()
        self.session = Session(engine, self, world.rng, world.now)

    def transmit(self, frame: bytes) -> None:
        self._world.to_router(self._receive, frame)

    def _receive(self, data: bytes) -> None:
        self.session.receive(data, self._world.now)
        self.session.turn(self._world.now)

    def launch(self, step: Step) -> None:
        engine, seconds = self._engine, sum(self._costs.parts(step.inputs)) if step.inputs else 0.0
        if engine.cores:
            seconds *= len(engine.info.cores) / len(engine.cores)
        host = _HOST_STEP_SECONDS + _HOST_TOKEN_SECONDS * len(step.inputs) if engine.cores else 0
        self._world.after(seconds + host, partial(self._finish, step, seconds))

    def _finish(self, step: Step, seconds: float) -> None:
        outputs = [SeqOutput(item.end, [_TOKEN] * len(item.requests)) for item in step.inputs]
        self._engine.finish(outputs, seconds, self._world.now)
        self.session.turn(self._world.now)

    def perform(self, action: Action) -> None:
        if isinstance(action, Pull):
            self._pulls.append(action)
            if len(self._pulls) == 1:
                self._start_pull()

    def _start_pull(self) -> None:
        pull = self._pulls[0]
        self._world.after(
            self._pool.nbytes(len(pull.pages), len(pull.slots)) / self._world.cluster.link, self._end_pull
        )

    def _end_pull(self) -> None:
        self._engine.pull_ended(self._pulls.popleft().id, None, self._world.now, "simulated")
        if self._pulls:
            self._start_pull()
        self.session.turn(self._world.now)
