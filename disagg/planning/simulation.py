"""A server in simulated time. The engines and the dispatcher are real; steps and pulls only take time."""

import heapq
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cache_manager import snapshot_digest
from disagg.errors import DisaggError
from disagg.planning.pool import scaled_pool
from disagg.planning.profiles import Profile
from disagg.planning.scale import Scale
from disagg.planning.worker import END_TOKEN, Record, Worker
from disagg.planning.workload import Conversations, Workload
from disagg.protocol import wire
from disagg.protocol.cache_index import CacheIndex
from disagg.protocol.frontend import Attach
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.link import HEARTBEAT
from disagg.protocol.peers import Role
from disagg.protocol.sampling_params import FinishReason, SamplingParams
from disagg.protocol.step import Choice
from disagg.router.dispatch.dispatcher import Dispatcher
from disagg.router.session import ClientSession, Submission
from disagg.settings.options import ServerOptions
from disagg.settings.specs import RouterSpec

_HOP_SECONDS = 0.0005  # the latency of one message


@dataclass(frozen=True)
class Cluster:
    """A server to simulate: its workers' profile, the number of workers in each role, and its settings."""

    profile: Profile
    prefill: int
    decode: int
    settings: ServerOptions
    link: float  # the bandwidth of each rank's pulls, in bytes a second


class Simulation:
    """A discrete-event simulation of a cluster under a load.

    It starts as if the cluster had served the load for a while: the caches hold what they can of the
    prefixes.
    """

    model = ModelIdentity("simulated", None, {}, None, "simulated")

    def __init__(self, cluster: Cluster, load: Workload, scale: Scale) -> None:
        self.now, self.rng, self.cluster, self.scale = 0.0, random.Random(0), cluster, scale
        self.records: list[Record] = []
        self.delivered: list[
            tuple[float, int]
        ] = []  # (time, number of tokens) of each delivery to the client
        self.open = 0  # requests that have been sent, and have not ended
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._routes: dict[int, Callable[[bytes], None]] = {}
        self._flushing = False
        self._tick_at = self._skipped = 0.0
        self._conversations = Conversations(load, scale)
        self._dispatcher = Dispatcher(RouterSpec(settings=cluster.settings, model=self.model), self.rng, 0)
        self._client = ClientSession(Attach("simulated", None), 1e9, self.rng, 0.0)
        roles: list[Role] = [*["prefill"] * cluster.prefill, *["decode"] * cluster.decode]  # type: ignore[list-item]
        pool = scaled_pool(cluster.profile, load, scale)
        self._workers = [Worker(self, number, role, pool) for number, role in enumerate(roles)]
        self._fill_caches()
        self._tick()
        workers = self._dispatcher.workers
        self.run(
            lambda: len(self._client.state.workers) == len(roles) and all(w.cache_known for w in workers)
        )
        costs = {worker.info.id: worker.costs for worker in self._workers}
        for state in workers:
            state.costs, state.cached = costs[state.info.id], _AlignedIndex(state.cached)

    def _fill_caches(self) -> None:
        """Gives every worker the shared prefix, and the workers of each role the earlier turns."""
        prefix, computers = self._conversations.prefix, self.cluster.prefill or self.cluster.decode
        for receivers, workers in (False, self._workers[:computers]), (True, self._workers[computers:]):
            room = sum(worker.info.num_pages * worker.info.page_size - len(prefix) for worker in workers)
            for worker in workers if prefix else ():
                worker.remember([*prefix, 0], [len(prefix)], snapshots=True)
            for number, prompt in self._conversations.earlier_prompts(len(workers), room):
                workers[number].remember(prompt, [len(prefix)], snapshots=not receivers)

    @property
    def clock(self) -> float:
        """The time that the engines and the dispatcher are told. It leaves out long quiet stretches."""
        return self.now - self._skipped

    def after(self, seconds: float, event: Callable[[], None]) -> None:
        """Schedules `event` to be called `seconds` from now, in simulated time."""
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event))

    def run(self, until: Callable[[], bool]) -> None:
        """Advances simulated time, through events and heartbeats, until `until()` is true."""
        while not until():
            due = self._events[0][0] if self._events else self._tick_at
            if due < self._tick_at:
                self.now, _, event = heapq.heappop(self._events)
                event()
                continue
            # Skip the quiet time before the next event, in which one heartbeat does as much as many. But skip
            # nothing during a pull: its duration is measured on `clock`.
            pulling = any(worker.pulling for worker in self._workers)
            quiet = 0.0 if pulling else max(0.0, due - self._tick_at - HEARTBEAT)
            self.now, self._skipped = self._tick_at + quiet, self._skipped + quiet
            self._tick()

    def submit(self, new_tokens: int, output_tokens: int, then: Callable[[], None]) -> None:
        """Sends a conversation's next turn, and calls `then` when that request ends.

        In a cluster without decode workers, the request ends with its first token.
        """
        conversation, prompt = self._conversations.next_turn(new_tokens, output_tokens)
        wanted = output_tokens if self.cluster.decode else 1
        params = SamplingParams(max_tokens=wanted, seed=len(self.records), stop_token_ids=[END_TOKEN])
        self.records.append(Record(self.now, len(prompt) * self.scale.grain, wanted))

        def ended() -> None:
            self.open -= 1
            conversation.answering -= 1
            then()

        self.open += 1
        conversation.answering += 1
        request = _Request(prompt, params, ended)
        if shared := len(self._conversations.prefix):
            request.marks = [shared, len(prompt) - 1]
        self._client.submit(request)
        self._pump()

    def record_of(self, params: SamplingParams) -> Record:
        """Returns the record of the request with these params, whose seed is the record's index."""
        return self.records[params.seed or 0]

    def deliver(self, record: Record, count: int, step_seconds: float) -> None:
        """Notes that a request has drawn a token in each of the last `count` steps."""
        record.draw(count, self.now + 2 * _HOP_SECONDS, step_seconds)
        self.delivered.append((record.last_at - (count - 1) / 2 * step_seconds, count))

    def to_router(self, reply: Callable[[bytes], None], data: bytes) -> None:
        """Delivers a frame to the router after one hop. The router's frames for its sender go to `reply`."""

        def arrive() -> None:
            frame = wire.unpack(data)
            self._routes[frame.sender] = reply
            self._dispatcher.receive(frame, self.clock)
            # Like the real router's loop, take every frame that has arrived before answering any.
            if not self._flushing:
                self._flushing = True
                self.after(_HOP_SECONDS, self._flush)

        self.after(_HOP_SECONDS, arrive)

    def _flush(self) -> None:
        self._flushing = False
        if self._dispatcher.membership.begin_reading():
            self._dispatcher.membership.end_reading(self.model.weights)
        for frame in self._dispatcher.frames(self.clock):
            self._routes[frame.receiver](wire.pack(frame))

    def _receive(self, data: bytes) -> None:
        self._client.receive(data, self.clock)
        self._pump()

    def _pump(self) -> None:
        for data in self._client.frames(self.clock):
            self.to_router(self._receive, data)

    def _tick(self) -> None:
        self._tick_at = self.now + HEARTBEAT
        self._dispatcher.tick(self.clock)
        for worker in self._workers:
            worker.run_session()
        self._pump()
        self._flush()


class _AlignedIndex(CacheIndex):
    """A cache index that looks for snapshots only at page ends, since simulated prompts share no others."""

    def snapshot_tail(self, last_page: bytes, following: Sequence[int]) -> int | None:
        return 0 if (snapshot_digest(last_page, ()), True) in self else None


class _Request(Submission):
    def __init__(self, prompt: list[int], params: SamplingParams, ended: Callable[[], None]) -> None:
        super().__init__("", prompt, params, False, 0)
        self._ended = ended

    def push(self, sample: int, choice: Choice, reason: FinishReason | None) -> None:
        if reason:
            self._ended()

    def fail(self, error: DisaggError) -> None:
        raise DisaggError(f"a simulated request failed: {error}")
