"""A store's session with the router."""

import random

from disagg.peer.session import Host, Session
from disagg.protocol import messages as m
from disagg.protocol.link import Unreadable
from disagg.store.keeper import Keeper


class StoreSession(Session):
    """Connects a keeper to the router and to its host."""

    kind, accepts = "store", m.ToStore

    def __init__(self, keeper: Keeper, host: Host, rng: random.Random, now: float) -> None:
        self._keeper = keeper
        super().__init__(keeper, host, rng, now)

    def _hello(self) -> m.StoreHello:
        return m.StoreHello(self._keeper.info)

    def _handle(self, message: m.ToKeeper | Unreadable, now: float) -> None:
        if isinstance(message, Unreadable):
            raise ValueError(f"the router sent a malformed message: {message.reason}")
        self._keeper.handle(message, now)

    def _advance(self, now: float) -> None:
        self._keeper.advance(now)
        self._flush(now)
