"""A worker's session with the router, which also drives the engine's steps."""

import random
from typing import Any, Protocol

from msgspec.structs import replace

from disagg.peer.session import Host, Session
from disagg.protocol import messages as m
from disagg.protocol import wire
from disagg.protocol.link import Unreadable
from disagg.protocol.step import Step
from disagg.worker.engine.engine import Engine
from disagg.worker.engine.updates import UpdateHost, Updates


class WorkerHost(Host, UpdateHost, Protocol):
    """A host that also has a runner."""

    depth: int  # steps that may be in flight at once

    def launch(self, step: Step) -> None:
        """Starts a step. The host passes the outputs to `Engine.finish`, in the order of the steps."""


class _Order(wire.Value, tag="Order"):
    """An order's ticket alone, which is enough to fail an order that cannot be decoded."""

    ticket: int


class WorkerSession(Session):
    """Connects an engine to the router and to its host."""

    kind, accepts = "worker", m.ToWorker

    def __init__(self, engine: Engine, host: WorkerHost, rng: random.Random, now: float) -> None:
        self._engine, self._runner = engine, host
        self.updates = Updates(engine, host, self._perform_actions)
        super().__init__(engine, host, rng, now)

    def _hello(self) -> m.Hello:
        self._costs = self._engine.costs  # as the router last heard them
        # The router is sent these only when a step has changed them.
        self._tower_costs = self._engine.embeddings.costs
        self.kept_orders: dict[int, m.Order] = {}  # by ticket
        self._in_slots: list[str] = []
        updates = self.updates
        updates.end_session()
        progress = (
            updates.committed,
            updates.applied is updates.committed,
            updates.holds_extra,
            updates.source,
        )
        return m.Hello(self._engine.info, self._costs, self._served, *progress)

    def _handle(self, message: Any, now: float) -> None:
        engine = self._engine
        match message:
            case m.Remember(role, drain):
                engine.info.role = role
                self._leaving |= drain
            case m.Prepare() | m.Apply():
                self.updates.take(message)
            case m.Order(keep=True):
                self.kept_orders[message.ticket] = message
                engine.handle(message, now)
            case m.RepeatOrder() if kept := self.kept_orders.get(message.kept):
                own = {name: getattr(message, name) for name in ("ticket", "outputs", "stop", "source")}
                engine.handle(replace(kept, **own), now)
            case m.RepeatOrder(ticket):
                engine.outbox.append(m.OrderFailed(ticket, "its first order was unreadable"))
            case m.ForgetOrder(ticket):
                self.kept_orders.pop(ticket, None)
            # An unreadable order is failed; any other unreadable message raises.
            case Unreadable(raw, reason):
                engine.outbox.append(m.OrderFailed(wire.decode(raw, _Order).ticket, reason))
            case _:
                engine.handle(message, now)

    def _tick(self, now: float) -> None:
        super()._tick(now)
        if self.joined and self._costs != self._engine.costs:
            self._costs = self._engine.costs
            self._link.send(self._costs)
        if self.joined and self._tower_costs != self._engine.embeddings.costs:
            self._tower_costs = self._engine.embeddings.costs
            self._link.send(self._tower_costs)

    def _advance(self, now: float) -> None:
        engine, host, steps = self._engine, self._runner, []
        self.updates.advance()
        if engine.evicting:  # the rest of a large cache is dropped in the next pass, after a heartbeat
            self.next_tick = now
        while step := engine.advance(now, launch=engine.steps_in_flight < host.depth):
            steps.append(step)
        if engine.info.adapter_slots and self._in_slots != (adapters := engine.slots.adapters):
            self._in_slots = adapters
            engine.outbox.append(m.AdaptersInSlots(adapters))
        self._flush(now)
        for step in steps:
            host.launch(step)
