"""Chooses the worker that computes a prompt or receives a stream, from the costs that the workers measure."""

import hashlib
import heapq
import math
from dataclasses import dataclass, field

from cache_manager import RemoteHandle, page_digests
from disagg.protocol.costs import SMALLEST_SHARE
from disagg.protocol.messages import Stop
from disagg.protocol.peers import Role
from disagg.router.dispatch.cores import is_busy, speeds
from disagg.router.dispatch.phases import Phase
from disagg.router.dispatch.state import Job, PeerState, Request, StoreState, WorkerState
from disagg.router.dispatch.towers import Towers
from disagg.settings.options import ServerOptions

# Prefill on a decode worker slows its streams, so it must be this much quicker to be chosen. That does not
# apply while it borrows an idle prefill worker's cores: prefill there would slow it too, by taking them back.
_DECODE_HANDICAP = 1.25
_FETCH_SECONDS = 0.002  # how long a store takes to answer a fetch, apart from reading
_ADAPTER_BYTES_PER_SECOND = 1e9  # how fast a worker is assumed to load an adapter into a slot
_STEPS_FOR_A_SLOT = 100  # how long a job is assumed to wait on a worker whose jobs use every slot


@dataclass
class Load:
    """The prefill and decode work that a worker has been given, and its speed at that work."""

    backlog: int = 0  # tokens to prefill
    short: int = 0  # the part of `backlog` that is in prompts of at most one chunk
    tower: float = 0.0  # the tower's work on the images in `backlog`, in tokens of text
    streams: int = 0  # samples that decode here, or will
    context: int = 0  # the total tokens of those samples
    speed: float = 1.0  # the worker's cores, with those that it can borrow, divided by its own
    # A heap of (priority, tokens) for the less urgent prompts, which `backlog` leaves out.
    overtaken: list[tuple[int, int]] = field(default_factory=list)

    @staticmethod
    def of(worker: WorkerState, priority: float = math.inf, speed: float = 1.0) -> "Load":
        """Returns a worker's load. The backlog leaves out prompts that a request of `priority` overtakes."""
        load = Load(speed=speed)
        for job in worker.jobs.values():
            if not job.prefill_tokens_left:
                if not job.hands_off and job.phase is not Phase.MOVING:
                    load.streams += len(job.samples)
                    load.context += len(job.samples) * job.length
            elif job.request.params.priority <= priority:
                load.add_prompt(job.prefill_tokens_left, worker)
                load.tower += job.tower_work_left
            else:
                heapq.heappush(load.overtaken, (job.request.params.priority, job.prefill_tokens_left))
        return load

    def count_up_to(self, priority: int, worker: WorkerState) -> None:
        """Adds to the backlog the prompts that a request of this less urgent `priority` would wait for."""
        while self.overtaken and self.overtaken[0][0] <= priority:
            self.add_prompt(heapq.heappop(self.overtaken)[1], worker)

    def add_prompt(self, tokens: int, worker: WorkerState) -> None:
        self.backlog += tokens
        self.short += tokens if tokens <= worker.info.chunk else 0


@dataclass(frozen=True)
class Decision:
    """The worker that is to compute a job, and where it gets the job's prefix."""

    worker: WorkerState
    prefill_tokens_left: int
    holder: PeerState | None  # a worker or store with a longer prefix, which is worth pulling first
    tower: float  # the tower's work, in tokens of text
    saved: float = 0.0  # the seconds that computing that prefix would take


def cached_tokens(peer: PeerState, request: Request) -> int:
    """Returns how many of a request's tokens a peer is believed to have. The peer checks the tokens."""
    if request.params.prompt_logprobs is not None and not request.answering:
        return 0
    if (size := peer.info.page_size) not in request.digests:
        request.digests[size] = page_digests(request.prefix[:-1], size, request.params.cache_salt)
    limit = peer.reusable(request, len(request.prefix))
    return peer.cached.usable(peer.groups, request.digests[size], request.prefix, limit)


def _adapter_seconds(worker: WorkerState, request: Request) -> float:
    """Returns about how long a worker would take to get a request's adapter into a slot."""
    if not (adapter := request.params.adapter):
        return 0.0
    in_use = {job.request.params.adapter for job in worker.jobs.values()} - {""}
    if adapter in worker.in_slots or (adapter in in_use and len(in_use) <= worker.info.adapter_slots):
        return 0.0
    steps = 1 if len(in_use) < worker.info.adapter_slots else _STEPS_FOR_A_SLOT
    return steps * worker.costs.step + worker.sync.adapters[adapter].nbytes / _ADAPTER_BYTES_PER_SECOND


def _current(workers: list[WorkerState]) -> list[WorkerState]:
    """Returns the workers that have the newest weights."""
    return [worker for worker in workers if not worker.outdated]


def _current_have_room(prefillers: list[WorkerState], decoders: list[WorkerState], length: int) -> bool:
    """Returns whether a worker with the newest weights could decode one more sequence of this length.

    Early in a rollout those workers are few. A job that they have no room for may go to an outdated worker.
    """
    for worker in _current(decoders) or _current(prefillers):
        load, info = Load.of(worker), worker.info
        if load.streams < info.max_num_seqs and info.holds(load.streams + 1, load.context + length):
            return True
    return False


class Placement:
    def __init__(self, workers: list[WorkerState], stores: list[StoreState], settings: ServerOptions) -> None:
        self._workers, self._stores = workers, stores
        self._settings = settings
        self._seconds_per_byte = 0.0
        self.towers = Towers()

    def observe_transfer(self, nbytes: int, seconds: float) -> None:
        if nbytes:
            self._seconds_per_byte += 0.25 * (seconds / nbytes - self._seconds_per_byte)

    def speeds(self) -> dict[WorkerState, float]:
        """Returns each worker's `Load.speed`. Only the adaptive policy lends cores."""
        if self._settings.policy == "adaptive":
            return speeds(self._workers)
        return dict.fromkeys(self._workers, 1.0)

    def serving(self, role: Role | None = None) -> list[WorkerState]:
        """Returns the workers that take new work."""
        return [worker for worker in self._workers if not worker.draining and role in (None, worker.role)]

    def eligible(self, request: Request, tokens: int, role: Role | None = None) -> list[WorkerState]:
        """Returns the serving workers that can compute `tokens` tokens of a request.

        A request that later outgrows its worker moves to another.
        """
        return [worker for worker in self.serving(role) if worker.fits(request, tokens)]

    def stop_for(self, request: Request, samples: set[int], worker: WorkerState) -> Stop:
        """Returns when `worker` should stop and export these samples.

        A prefill worker hands off whatever needs a second token, if a decode worker can take it.
        """
        goes_on = request.length(samples) < request.max_length
        handing = worker.role == "prefill" and goes_on and not request.pull_failed
        return (
            "prefill"
            if handing and self.eligible(request, request.next_length(samples), "decode")
            else "never"
        )

    def candidates(self, job: Job) -> list[WorkerState]:
        """Returns the workers that may compute a queued job."""
        request, length = job.request, job.length
        decoders = self.eligible(request, length, "decode")
        prefillers = [] if decoders and request.pull_failed else self.eligible(request, length, "prefill")
        prefer_current = not job.overdue and any(worker.outdated for worker in self._workers)
        if prefer_current and _current_have_room(prefillers, decoders, length):
            prefillers, decoders = _current(prefillers), _current(decoders)
        either = self._settings.policy == "adaptive" or request.continued
        # If no other worker can, a draining worker takes an answer that has begun, or a request that was
        # accepted before the worker's signal.
        return (prefillers + decoders if either else prefillers or decoders) or [
            worker
            for worker in self._workers
            if not worker.retired and worker.fits(request, length)
            if request.answering or request.submitted_at <= worker.signalled_at
        ]

    def has_room(self, worker: WorkerState, load: Load, tokens: int) -> bool:
        """Returns whether a worker can be given a prompt with `tokens` to prefill.

        It can while its backlog is under two steps' worth. For a prompt of at most one chunk, only other such
        prompts count.
        """
        return (load.short if tokens <= worker.info.chunk else load.backlog) < 2 * self.chunk(worker, load)

    @staticmethod
    def can_read(store: StoreState, tokens: int) -> bool:
        """Returns whether a store has the memory to read one more prefix, of `tokens` tokens.

        One prefix is always allowed. Several that are being read or pulled may take half of its memory.
        """
        held = [job.length for job in store.jobs.values()]
        held += [len(handoff.handle.tokens) for handoff in store.leases.values()]
        return not held or store.info.holds(2 * (len(held) + 1), 2 * (sum(held) + tokens))

    def store_for(self, worker: WorkerState, handle: RemoteHandle) -> StoreState | None:
        """Returns the store that is to save a worker's prefix, if there is one.

        Prefixes with the same first page go to the same store, so that no page is kept twice.
        """
        first = repr((handle.salt, handle.tokens[: handle.page_size])).encode()

        def rendezvous_hash(store: StoreState) -> bytes:
            return hashlib.blake2b(store.info.id.encode() + first, digest_size=8).digest()

        return max(
            (store for store in self._stores if store.serves(worker)), key=rendezvous_hash, default=None
        )

    def chunk(self, worker: WorkerState, load: Load, position: float = 0) -> float:
        """Returns how many tokens a worker is expected to prefill in one step.

        A prefill worker always takes a full chunk: it sheds its streams instead of pacing its prefill.
        """
        full = worker.info.chunk
        budget = worker.budget
        if worker.role == "prefill" or not (budget and budget.enabled and (load.streams or budget.expecting)):
            return full
        slack = worker.costs.slack(load.streams, load.context, budget.target, load.speed)
        aligned = worker.info.chunk_alignment if worker.info.two_forms else 0
        return min(full, max(full * SMALLEST_SHARE, aligned, slack / worker.costs.prefill_token(position)))

    def prefill_seconds(
        self, worker: WorkerState, load: Load, tokens_left: int, length: int, tower: float = 0.0
    ) -> float:
        """Returns the seconds until a worker would have prefilled the last `tokens_left` of `length` tokens.

        Its backlog comes first. `tower` is the work on those tokens' images, in tokens of text. Borrowed
        cores help a decode worker more than their owner, because one read of the weights then serves both the
        streams and the prompt.
        """
        position, tokens = length - tokens_left / 2, load.backlog + tokens_left
        costs, tower = worker.costs, load.tower + tower
        steps = math.ceil((tokens + tower) / self.chunk(worker, load, position))
        computing = tokens * costs.prefill_token(position) + tower * costs.token
        return (steps * costs.decode(load.streams, load.context) + computing) / load.speed

    def pull_seconds(self, holder: PeerState, tokens: int) -> float:
        nbytes = holder.info.prefix_bytes(tokens)
        if isinstance(holder, StoreState):
            return _FETCH_SECONDS + nbytes * max(self._seconds_per_byte, holder.seconds_per_byte)
        assert isinstance(holder, WorkerState)
        return holder.costs.step + nbytes * self._seconds_per_byte

    def decide(self, job: Job, candidates: list[WorkerState], loads: dict[WorkerState, Load]) -> Decision:
        """Chooses the worker that would draw a queued job's next token soonest, and any prefix to pull."""
        request, length = job.request, job.length
        cached: dict[PeerState, int] = {
            worker: cached_tokens(worker, request)
            for worker in self._workers
            if not worker.retired and worker.may_serve(request)
        }
        holders = {worker.variant: worker for worker in sorted(cached, key=cached.__getitem__)}
        may_pull = not request.pull_failed and not request.fetched
        cached |= {
            store: cached_tokens(store, request) for store in self._stores if may_pull and not store.draining
        }
        lending_groups = {
            worker.info.core_group
            for worker in candidates
            if worker.role == "prefill" and not is_busy(worker)
        }
        options = []
        for worker in candidates:
            borrows = loads[worker].speed > 1 and is_busy(worker) and worker.info.core_group in lending_groups
            ways: list[tuple[float, PeerState | None, int]] = [(0.0, None, cached[worker])]
            peers = [holders[worker.variant]] if may_pull and self._settings.policy == "adaptive" else []
            for holder in peers + [store for store in self._stores if store.variant == worker.variant]:
                if (more := cached.get(holder, 0) - cached[worker]) > 0:
                    ways.append((self.pull_seconds(holder, more), holder, cached[holder]))
            uncached = sum(self.towers.work(worker, request, cached[worker]).values())
            loading = _adapter_seconds(worker, request)
            for wait, source, have in ways:
                tower = sum(self.towers.work(worker, request, have).values()) if source else uncached
                seconds = wait + loading
                seconds += self.prefill_seconds(worker, loads[worker], length - have, length, tower)
                if worker.role == "prefill":
                    seconds += worker.costs.step  # what it computes must still be handed off
                elif not borrows:
                    seconds *= _DECODE_HANDICAP
                saved = (have - cached[worker] + uncached - tower) * worker.costs.token
                options.append((seconds, Decision(worker, length - have, source, tower, saved)))
        return min(options, key=lambda option: option[0])[1]

    def receiver(
        self, request: Request, samples: set[int], holder: PeerState, preferred: WorkerState | None
    ) -> WorkerState | None:
        """Returns the worker that should pull these samples from `holder`, or None if none can.

        That is `preferred`, if it is eligible. Otherwise decode workers come first, then those with room in
        their pool, and then the one that would finish the answer soonest.
        """
        if request.pull_failed:
            return None
        others = [
            worker for worker in self.eligible(request, request.next_length(samples)) if worker is not holder
        ]
        if preferred in others:
            return preferred
        if len(others) == 1:  # `Load.of` walks all of a worker's jobs
            return others[0]
        length = request.length(samples)

        def seconds(worker: WorkerState) -> tuple[bool, bool, float]:
            load = Load.of(worker)
            step = worker.costs.decode(load.streams + 1, load.context + length)
            moved = length - cached_tokens(worker, request)
            total = step * (request.max_length + 1 - length) + self.pull_seconds(holder, moved)
            total += _adapter_seconds(worker, request)
            full = not worker.info.holds(load.streams + 1, load.context + length)
            return worker.role != "decode", full, total

        return min(others, key=seconds, default=None)
