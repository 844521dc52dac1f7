"""The source's side of a hand-off: it leases a prefix, and frees it on acknowledgement or expiry."""

from cache_manager import KVCacheManager, RemoteHandle
from disagg.peer.actions import Action, Grant, Revoke
from disagg.protocol.messages import YOUNGEST, Acknowledge, Age, FromPeer, LeaseStatus, Revoked

LEASE_SECONDS = 10.0


class Leases:
    """The leases of one worker or store."""

    def __init__(self, manager: KVCacheManager, outbox: list[FromPeer], actions: list[Action]) -> None:
        self._manager = manager
        self._outbox = outbox
        self._actions = actions
        self.finished: dict[int, Age] = {}  # the age of each final lease, which no sequence extends any more

    def lease_cached(self, tokens: list[int], salt: str, now: float) -> RemoteHandle:
        """Leases `tokens`, which must be a usable prefix of the cache. The lease gets the youngest age."""
        with self._manager.acquire(tokens, salt=salt, need_logits=False) as allocation:
            handle = allocation.export(deadline=now + LEASE_SECONDS)
        self._grant(handle)
        self.finished[handle.lease] = YOUNGEST
        return handle

    def _grant(self, new: RemoteHandle) -> None:
        self._actions.append(Grant(new.lease, [list(blocks) for blocks in new.by_group]))

    def free(self, lease: int) -> bool:
        """Ends a lease, and returns whether it was live."""
        self.finished.pop(lease, None)
        self._actions.append(Revoke(lease))
        return self._manager.acknowledge(lease)

    def acknowledge(self, message: Acknowledge) -> None:
        """Frees a final lease and, if the message has a ticket, replies whether the lease was live.

        A lease that is still growing is left alone: its sequence frees it.
        """
        live = message.lease in self.finished and self.free(message.lease)
        if message.ticket is not None:
            self._outbox.append(LeaseStatus(message.ticket, live))

    def revoke(self, lease: int) -> None:
        """Ends a lease and tells the router, since a receiver may be waiting for it."""
        self.free(lease)
        self._outbox.append(Revoked(lease))

    def renew(self, leases: list[int], now: float) -> None:
        for lease in self.finished.keys() & leases:
            self._manager.renew(lease, now + LEASE_SECONDS)

    def expire(self, now: float) -> None:
        for lease in self._manager.expire(now):
            self.revoke(lease)

    def free_all(self) -> None:
        for lease in list(self.finished):
            self.free(lease)
