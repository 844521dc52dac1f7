"""Orders a worker's changes of the desired state: the host prepares and applies one state at a time."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from disagg.protocol import messages as m
from disagg.protocol.desired import DesiredState
from disagg.worker.engine.engine import Engine


class UpdateHost(Protocol):
    """The owner of a worker's bundles, weights and pool. No call of `prepare` or `apply` overlaps another."""

    def prepare(self, state: DesiredState, sources: list[str], done: Callable[[str | None], None]) -> None:
        """Obtains a state's bundles and validates them, in the background and without changing anything.

        The host then calls `done` on the main thread, with the reason if the state cannot be applied.
        """

    def apply(self, state: DesiredState, done: Callable[[], None]) -> None:
        """Applies the state that was last prepared, and drops the bundles that it lacks.

        If it changes the weights or the sleep, no step, pull or lease is live until `done` is called on the
        main thread. A host whose pool has moved sets `engine.info.pool` first. A failure ends the worker.
        """

    def bundle_address(self) -> str:
        """Returns the address at which other hosts can pull this worker's bundles."""


class Updates:
    """Queues the router's `Prepare` and `Apply` messages, passes them to the host, and sends the replies.

    Work that has begun outlives the session with the router, and only its reply is dropped.
    """

    def __init__(self, engine: Engine, host: UpdateHost, perform_actions: Callable[[], None]) -> None:
        self._engine, self._host, self._perform_actions = engine, host, perform_actions
        # The two differ from the arrival of an `Apply` until the host has finished it.
        self.committed = self.applied = DesiredState()
        self.source = ""  # the address of this worker's bundles, once it has had any
        self.holds_extra = False  # the host has prepared a state since it last applied one
        self._waiting: deque[m.Prepare | m.Apply] = deque()
        self._busy = False  # the host is preparing or applying
        self._stale = 0  # how many of the next replies are for an earlier session

    def take(self, message: m.Prepare | m.Apply) -> None:
        self._waiting.append(message)
        if isinstance(message, m.Apply):
            self.committed = message.state

    def end_session(self) -> None:
        """Drops the waiting `Prepare` messages, and the replies that the old router was still owed."""
        self._waiting = deque(message for message in self._waiting if isinstance(message, m.Apply))
        self._stale = len(self._waiting) + self._busy

    def advance(self) -> None:
        """Hands the host its next work, once the engine is ready for that."""
        engine = self._engine
        while self._waiting and not self._busy:
            message = self._waiting[0]
            state = self._own_part(message.state)
            if isinstance(message, m.Apply):
                if state.empties_caches(self.applied) and not engine.clear():
                    return
                # Sleep may free the slots' memory too.
                if not engine.keep_adapters(set() if state.sleep_level else set(state.adapter_bundles)):
                    return
            self._waiting.popleft()
            self._busy = True
            if isinstance(message, m.Apply):
                self._perform_actions()  # the transport must hear of the leases that `clear` has ended
                self._host.apply(state, self._applied)
            else:
                self.holds_extra = True
                if state.bundles and not self.source:
                    self.source = self._host.bundle_address()
                self._host.prepare(state, message.sources, self._prepared)

    def _own_part(self, state: DesiredState) -> DesiredState:
        return state if self._engine.info.adapter_slots else replace(state, adapters=(), unloading=())

    def _prepared(self, refusal: str | None) -> None:
        self._reply(m.Prepared(refusal, self.source))

    def _applied(self) -> None:
        self.applied, self.holds_extra = self.committed, False
        self._engine.clearing = False
        self._reply(m.Applied(self._engine.info.pool))

    def _reply(self, message: m.Prepared | m.Applied) -> None:
        self._busy = False
        if self._stale:
            self._stale -= 1
        else:
            self._engine.outbox.append(message)
