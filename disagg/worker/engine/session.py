"""A worker's session with the router, which also drives the engine's steps."""

import random
from collections.abc import Callable
from typing import Any, Protocol

from msgspec.structs import replace

from disagg.peer.session import Host, Session
from disagg.protocol import messages as m
from disagg.protocol import wire
from disagg.protocol.desired import DesiredState
from disagg.protocol.link import Unreadable
from disagg.protocol.step import Step
from disagg.worker.engine.engine import Engine


class WorkerHost(Host, Protocol):
    """A host that also has a runner."""

    depth: int  # steps that may be in flight at once

    def launch(self, step: Step) -> None:
        """Starts a step. The host passes the outputs to `Engine.finish`, in the order of the steps."""

    def prepare(self, state: DesiredState, sources: list[str], done: Callable[[str | None], None]) -> None:
        """Obtains a state's bundles and validates them, in the background and without changing anything.

        The host then calls `done` on the main thread, with the reason if the state cannot be applied.
        """

    def apply(self, state: DesiredState, done: Callable[[], None]) -> None:
        """Applies the state that was last prepared, and drops the bundles that it lacks.

        If it changes the weights or the sleep, no step, pull or lease is live until `done` is called on the
        main thread. A host whose pool has moved sets `engine.info.pool` before that. A failure ends the worker.
        """

    def bundle_address(self) -> str:
        """Returns the address at which other hosts can pull this worker's bundles."""


class _Order(wire.Value, tag="Order"):
    """An order's ticket alone, which is enough to fail an order that cannot be decoded."""

    ticket: int


class WorkerSession(Session):
    """Connects an engine to the router and to its host."""

    kind, accepts = "worker", m.ToWorker

    def __init__(self, engine: Engine, host: WorkerHost, rng: random.Random, now: float) -> None:
        self._engine, self._runner = engine, host
        super().__init__(engine, host, rng, now)

    def _hello(self) -> m.Hello:
        self._costs = self._engine.costs  # as the router last heard them
        self._tower_costs = self._engine.embeddings.costs  # sent only when a step has changed them
        self.kept_orders: dict[int, m.Order] = {}  # by ticket
        return m.Hello(self._engine.info, self._costs, self._served)

    def _handle(self, message: Any, now: float) -> None:
        engine = self._engine
        match message:
            case m.Remember(role, drain):
                engine.info.role = role
                self._leaving |= drain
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
        while step := engine.advance(now, launch=engine.steps_in_flight < host.depth):
            steps.append(step)
        self._flush(now)
        for step in steps:
            host.launch(step)
