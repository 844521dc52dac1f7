"""The loop that drives an engine or a store, also in the simulator, and its session with the router."""

import logging
import random
from typing import Protocol

from msgspec.structs import replace

from cache_manager import CacheEvent
from disagg.protocol import messages as m
from disagg.protocol import wire
from disagg.protocol.cache_index import CacheIndex, changes_of
from disagg.protocol.costs import Costs
from disagg.protocol.link import HEARTBEAT, WINDOW_BYTES, Link, Unreadable
from disagg.protocol.step import Step
from disagg.worker.engine.actions import Action

ROUTER_PATIENCE = 10.0
_CHANGES_AT_ONCE = 2048
_SAVING_SECONDS = 30.0  # how long a drained worker or store has to save its cache

log = logging.getLogger(__name__)


class Peer(Protocol):
    """What a session drives: a worker's `Engine`, or a store's `Keeper`."""

    info: m.WorkerInfo
    costs: Costs
    outbox: list[m.FromWorker]
    actions: list[Action]

    @property
    def steps_in_flight(self) -> int: ...

    def handle(self, message: m.ToEngine, now: float) -> None: ...

    def advance(self, now: float, *, launch: bool) -> Step | None: ...

    def tick(self, now: float) -> None: ...

    def reset(self) -> None: ...

    def retire(self) -> None:
        """Begins to save the cached prefixes that would otherwise be lost when the process exits."""

    def usage(self) -> m.Usage: ...

    def take_events(self) -> list[CacheEvent]: ...


class Host(Protocol):
    """A session's access to the runner, the transport and the socket. No call waits for its work to end."""

    depth: int  # steps that may be in flight at once

    def launch(self, step: Step) -> None:
        """Starts a step. The host passes the outputs to `Engine.finish`, in the order of the steps."""

    def perform(self, action: Action) -> None:
        """Performs an action. The host reports the end of a pull to `Engine.pull_ended`."""

    def transmit(self, frame: bytes) -> None: ...


class _Order(wire.Value, tag="Order"):
    """An order's ticket alone, which is enough to fail an order that cannot be decoded."""

    ticket: int


class Session:
    """Connects an engine or a keeper to the router and to its host.

    The host calls `run_once` after every event, and at `next_tick`.
    """

    def __init__(self, engine: Peer, host: Host, rng: random.Random, now: float) -> None:
        self.engine = engine
        self.next_tick = now
        self.refusal: str | None = None
        self.retired = False
        self._host, self._rng = host, rng
        self._leaving = False
        self._retire_by: float | None = None
        self._cached = CacheIndex()
        self._served = ""  # the model of the last router that admitted this peer
        self._join(now)

    def _join(self, now: float) -> None:
        self.joined = False
        self._link = Link(self._rng.getrandbits(62) + 1, m.ToWorker, now)
        self._link.send(m.Hello(self.engine.info, self.engine.costs, self._served))
        self._usage, self._costs = m.Usage(), self.engine.costs
        self.kept_orders: dict[int, m.Order] = {}  # by ticket
        self._unreported, self._reported = CacheIndex(self._cached), False

    def _rejoin(self, why: str, now: float) -> None:
        log.warning("%s: dropping all requests", why)
        self.engine.reset()
        self.retired = self._leaving
        self._join(now)

    def receive(self, data: bytes, now: float) -> None:
        try:
            frame = wire.unpack(data)
        except wire.VersionError as error:
            self.refusal = str(error)
            return
        if not self._link.owns(frame):
            return
        if frame.closed:
            self._rejoin("the router has ended this session", now)
            return
        for message in self._link.receive(frame, now):
            match message:
                case m.Welcome(model):
                    self.joined, self._served = True, model
                case m.Refused(reason):
                    self.refusal = reason
                case m.Remember(role, drain):
                    self.engine.info.role = role
                    self._leaving |= drain
                case m.Retire():
                    self._leaving, self._retire_by = True, now + _SAVING_SECONDS
                    self.engine.retire()
                case m.Order(keep=True):
                    self.kept_orders[message.ticket] = message
                    self.engine.handle(message, now)
                case m.RepeatOrder():
                    self._repeat(message, now)
                case m.ForgetOrder(ticket):
                    self.kept_orders.pop(ticket, None)
                # An unreadable order is failed; any other unreadable message raises.
                case Unreadable(raw, reason):
                    self.engine.outbox.append(m.OrderFailed(wire.decode(raw, _Order).ticket, reason))
                case _:
                    self.engine.handle(message, now)

    def _repeat(self, repeat: m.RepeatOrder, now: float) -> None:
        if kept := self.kept_orders.get(repeat.kept):
            own = {name: getattr(repeat, name) for name in ("ticket", "outputs", "stop", "source")}
            self.engine.handle(replace(kept, **own), now)
        else:
            self.engine.outbox.append(m.OrderFailed(repeat.ticket, "its first order was unreadable"))

    def leave(self) -> None:
        """Asks the router to drain this peer. `retired` becomes true once the process may exit."""
        self._leaving = True
        self._link.send(m.Leaving())
        self.retired = not self.joined

    def run_once(self, now: float) -> None:
        """Advances the engine, and passes its actions, messages and steps to the host."""
        engine, host, steps = self.engine, self._host, []
        if now >= self.next_tick:
            self._tick(now)
        while step := engine.advance(now, launch=engine.steps_in_flight < host.depth):
            steps.append(step)
        # Actions go before messages, so that a peer may read exported pages by the time it hears of them.
        for action in engine.actions:
            host.perform(action)
        engine.actions.clear()
        self._report()
        for frame in self._link.frames(now):
            host.transmit(wire.pack(frame))
        for step in steps:
            host.launch(step)
        if self._retire_by is not None and (not self._usage.unsaved or now > self._retire_by):
            self.retired = True

    def _tick(self, now: float) -> None:
        self.next_tick = now + HEARTBEAT
        if self._link.peer and self._link.broken(now, ROUTER_PATIENCE):
            self._rejoin("the router is silent", now)
        self.engine.tick(now)
        if self.joined and self._costs != self.engine.costs:
            self._costs = self.engine.costs
            self._link.send(self._costs)

    def _report(self) -> None:
        """Sends the router the cache's changes, the usage, and then the engine's outbox.

        With that order, whoever sees a request end sees its effects too.
        """
        engine, link = self.engine, self._link
        if changes := list(changes_of(engine.take_events())):
            self._cached.apply(changes)
            self._unreported.apply(changes)
        # A new router learns of a large cache a piece at a time, so that no token waits behind it.
        while self.joined and (self._unreported or not self._reported) and link.backlog < WINDOW_BYTES // 2:
            link.send(m.CacheChanges(self._unreported.take(_CHANGES_AT_ONCE), bool(self._unreported)))
            self._reported = not self._unreported
        if (usage := engine.usage()) != self._usage:
            self._usage = usage
            link.send(usage)
        for message in engine.outbox:
            link.send(message)
        engine.outbox.clear()
