"""The clock, the network, and the router. Faults are attributes that a scenario replaces."""

import dataclasses
import heapq
import itertools
import random

from msgspec.structs import replace

from disagg.protocol import wire
from disagg.protocol.frontend import Drain, ServerState, SetRole
from disagg.protocol.link import HEARTBEAT
from disagg.protocol.sampling_params import SamplingParams
from disagg.router.dispatch.dispatcher import Dispatcher
from disagg.settings.options import ServerOptions
from disagg.settings.specs import RouterSpec
from tests.sim.frontend import Client, FrontEnd
from tests.sim.model import Forms, Parts
from tests.sim.store import Store
from tests.sim.worker import MODEL, Worker


class World:
    def __init__(
        self, shapes, seed=0, *, one_sided=True, lend_cores=False, forms=None, parts=None, **settings
    ):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.one_sided, self.core_group = one_sided, "host" * lend_cores
        self.hybrid, self.forms = bool(shapes[0].num_slots), forms or Forms()
        self.parts = parts or Parts()
        self.delays = lambda peer, frame: [0.001]  # one for each copy of a frame that arrives
        self.step_slowdown = lambda: 1.0
        self.block_seconds = lambda transfer: 0.001
        self.pixel_seconds = lambda: 0.002
        self.prepare_seconds = self.apply_seconds = lambda worker: 0.02
        self.mask_seconds = lambda: self.rng.choice([0, 0, 0, 0.03])
        self.stalls = self.breaks = lambda transfer: False
        self.disk_seconds, self.disk_is_full, self.platters = lambda: 0.003, lambda move: False, {}
        self.kills = lambda worker, step: False
        self.audit = lambda worker: worker.manager.check()
        self.on_exit = lambda worker: None
        self.router_weights = MODEL.weights  # what its folder holds
        self.clients, self.frontends, self.workers, self.by_address = [], [], {}, {}
        self.supervisor = None
        self.spares_bundles = False  # the supervisor gets each bundle whose last holder dies
        self._events, self._order = [], itertools.count()
        self._settings = ServerOptions(**{"policy": "strict"} | settings)
        self.restart_router(MODEL)
        self.start_frontend()
        self.after(HEARTBEAT, self._tick)
        for number, shape in enumerate(shapes):
            self.start(f"{shape.role}-{number}", shape)
        self.run_until(self._all_joined)

    @staticmethod
    def check(decider):
        """After every event."""
        decider.check()

    # Time.

    def after(self, delay, call, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._order), call, arguments))

    def run_until(self, condition, limit=600):
        deadline = self.now + limit
        while not condition():
            self.now, _, call, arguments = heapq.heappop(self._events)
            assert self.now < deadline, f"no progress for {limit} s: {self._describe()}"
            call(*arguments)

    def run_for(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self._events[0][0] > end, seconds + 1)
        self.now = end

    def _describe(self):
        usage = {name: worker.engine.usage() for name, worker in self.workers.items()}
        return f"{len(self.dispatcher.requests)} requests, {len(self.dispatcher.jobs.queue)} queued, {usage}"

    # Processes.

    def start(self, name, shape):
        worker = self.workers[name] = (Store if shape.role == "store" else Worker)(self, name, shape)
        self.by_address[worker.address] = worker
        return worker

    @property
    def has_had_other_weights(self):
        return any(worker.shape.weights for worker in self.by_address.values())

    @property
    def _members(self):
        return self.dispatcher.workers + self.dispatcher.stores

    def member(self, worker):
        members = self._members
        return next((member for member in members if member.info.pool.addresses == [worker.address]), None)

    def kill(self, worker, noticed_after=0.01):
        """The router notices through its connection, or else only by the silence."""
        if worker.alive:
            worker.alive = False
            del self.workers[worker.name]
            self._spare(worker.shelf)
            self.after(noticed_after, self._notice, worker)
            self.on_exit(worker)

    def start_frontend(self):
        self.frontends.append(FrontEnd(self, f"front-{next(self._order)}", self._settings.worker_wait))
        return self.frontends[-1]

    def start_supervisor(self):
        """Starts a process that never dies and submits nothing, but keeps the state and its bundles."""
        self.supervisor = FrontEnd(self, "", self._settings.worker_wait)
        self.run_until(self._all_joined)

    @property
    def _attached(self):
        return [*self.frontends, self.supervisor] if self.supervisor else self.frontends

    def kill_frontend(self, frontend, noticed_after=0.01):
        frontend.alive = False
        self.frontends.remove(frontend)
        self._spare(frontend.shelf)
        for client in self.clients:
            client.open -= client.open if client.frontend is frontend else set()
        self.after(noticed_after, self._notice, frontend)

    def _notice(self, peer):
        def notice():
            sessions = [session for session, route in self._routes.items() if route is peer]
            for member in filter(None, map(self.dispatcher.membership.by_session, sessions)):
                self.dispatcher.lose(member, "its connection closed")

        self._post(notice)

    def freeze_router(self):
        self._deferred = self._deferred or []

    def thaw_router(self):
        deferred, self._deferred = self._deferred or [], None
        for work in deferred:
            self._post(work)

    def restart_router(self, model=None, workers=()):
        """With no `model`, it is told the last one's weights, as under a supervisor.

        With `workers`, it is the first router of a new server that has started those.
        """
        pid = next(self._order)
        if model:
            self._spec = RouterSpec(settings=self._settings, model=model, born=1 + pid, workers=list(workers))
        else:
            last = self.supervisor.session.state if self.supervisor else ServerState()
            self._spec = self._spec.after_restart(replace(last, weights=self.dispatcher.membership.weights))
        self.dispatcher = Dispatcher(self._spec, self.rng, pid=pid)
        self._routes, self._deferred = {}, None

    def drain(self, name):
        self.frontends[0].ask(Drain, name)

    def set_role(self, name, role):
        self.frontends[0].ask(SetRole, name, role)

    def _all_joined(self):
        workers = all(self.member(worker) and worker.session.joined for worker in self.workers.values())
        frontends = all(each.session.connected(self.now) for each in self._attached)
        counts = len(self._members), len(self.dispatcher.frontends)
        return workers and frontends and counts == (len(self.workers), len(self._attached))

    # Changes of the desired state.

    def exists(self, bundle, sources=None):
        """Whether a live process holds a bundle: one of the `sources`, or the supervisor on this host."""
        holders = (*self.workers.values(), *self._attached)
        return any(bundle in each.shelf for each in holders if sources is None or each.name in ("", *sources))

    def _spare(self, bundles):
        if self.spares_bundles:
            self.supervisor.shelf.update([bundle for bundle in bundles if not self.exists(bundle)])

    def answer(self, asked, limit=600):
        self.run_until(lambda: asked.answer, limit)
        return asked.answer

    def change(self, kind, *arguments):
        """Asks for a change, which must be granted, and returns the answer's value."""
        answer = self.answer(self.frontends[0].ask(kind, *arguments))
        assert answer.refusal is None
        return answer.value

    def agrees(self):
        """Whether no change is under way, and every process has the router's state."""
        changes, sessions = self.dispatcher.changes, [each.session for each in self._attached]
        if any(each.questions or each.state.desired != changes.state for each in sessions):
            return False
        workers = [each for each in self.workers.values() if each.shape.role != "store"]
        applied = all(each.session.updates.applied == changes.state for each in workers)
        return applied and self._all_joined() and not changes.status()["changes"]

    # The network.

    def _carry(self, peer, frame, deliver):
        for delay in self.delays(peer, frame):
            self.after(delay, deliver, frame)

    def to_router(self, peer, frame):
        def receive(frame):
            self._routes[frame.sender] = peer
            self.dispatcher.receive(frame, self.now)

        self._carry(peer, frame, lambda data: self._post(lambda: receive(wire.unpack(data))))

    def _tick(self):
        if self._deferred is None:
            self._post(lambda: self.dispatcher.tick(self.now))
        self.after(HEARTBEAT, self._tick)

    def _post(self, work):
        """One turn of the router's loop. A frozen router keeps its events for later."""
        if self._deferred is not None:
            self._deferred.append(work)
            return
        work()
        if self.dispatcher.membership.begin_reading():
            self.dispatcher.membership.end_reading(self.router_weights)
        for frame in self.dispatcher.frames(self.now):
            peer = self._routes[frame.receiver]
            self._carry(peer, wire.pack(frame), peer.receive)
        self.check(self.dispatcher)

    # Clients.

    def submit(
        self, prompt, max_tokens=6, *, fills_context=False, frontend=None, place=0, marks=(), **params
    ):
        params = SamplingParams(**{"max_tokens": max_tokens, "seed": 1} | params)
        frontend = frontend or self.frontends[0]
        client = Client(frontend, f"r{len(self.clients)}", list(prompt), params, fills_context, place)
        client.marks = list(marks)
        self.clients.append(client)
        frontend.session.submit(client)
        frontend.pump()
        return client

    def cancel(self, client, sample=None):
        if client.open:
            client.open -= client.open if sample is None else {sample}
            client.frontend.session.cancel(client, sample)
            client.frontend.pump()

    def pause(self, client, seconds):
        """As for a client that does not read."""
        if client.open:
            client.frontend.session.pause(client)
            self.after(
                seconds, lambda: client.open and client.id is None and client.frontend.session.submit(client)
            )

    def serve(self, prompt, max_tokens=6, **params):
        client = self.submit(prompt, max_tokens, **params)
        self.run_until(lambda: not client.open)
        assert client.complete, client.error
        return client

    def idle(self):
        """Whether every request has ended, and nothing is held anywhere."""
        if self.dispatcher.requests or any(each.session.requests for each in self.frontends):
            return False
        if not self._all_joined() or self.dispatcher.changes.state.unloading:
            return False
        routed = any(member.jobs or member.leases for member in self._members)
        routed |= any(worker.engine.usage().unsaved for worker in self.workers.values())
        routed |= any(getattr(worker.session, "kept_orders", None) for worker in self.workers.values())
        routed |= any(each.pixel_pulls or each.memory.tower.unfinished for each in self.workers.values())
        return not routed and all(worker.manager.empty() for worker in self.workers.values())

    def finish(self):
        """How every scenario ends: all memory comes back, and a new request is served."""
        self.run_until(self.idle)
        assert not any(client.open for client in self.clients), "a request never ended"
        counters = dataclasses.replace(self.dispatcher.counters)
        self.serve([7, 8, 9])
        self.run_until(self.idle)
        for worker in self.workers.values():
            worker.manager.check()
            assert not worker.granted, "a grant outlives its lease"
        assert not any(each.session.pixels for each in self.frontends), "pixels outlive their request"
        return counters
