"""The receiver's side of a hand-off: it pulls what the source has leased, and reports when all is here."""

import itertools

from disagg.protocol.messages import FromWorker, Pulled, WorkerInfo
from disagg.worker.engine.actions import Action, StartPull
from disagg.worker.engine.phases import Event
from disagg.worker.engine.sequence import Inbound, Sequence

PULL_SECONDS = 60.0


class Pulls:
    def __init__(self, info: WorkerInfo, outbox: list[FromWorker], actions: list[Action]) -> None:
        self._info = info
        self._outbox = outbox
        self._actions = actions
        # The pulls in flight by sequence id, abandoned ones too.
        self.open: dict[int, tuple[Sequence, Inbound]] = {}
        self.sources: set[bytes] = set()  # the addresses that the transport may have mapped

    def advance(self, seq: Sequence, inbound: Inbound, now: float) -> None:
        """Starts a RECEIVING sequence's next pull, or tells the router that its whole prefix has arrived."""
        source = inbound.source
        pages = list(itertools.islice(seq.allocation.page_map.items(), inbound.pages_asked, None))
        slots = list(seq.allocation.slot_map.items())[inbound.slots_asked :]
        if pages or slots:
            if inbound.since is None:
                inbound.since = now
            if self._may_pin(seq, inbound):
                seq.on(Event.START_PULL)
                inbound.pages_asked += len(pages)
                inbound.slots_asked += len(slots)
                self.open[seq.id] = seq, inbound
                self.sources.update(source.pool.addresses)
                self._actions.append(StartPull(seq.id, source.pool, source.handle.lease, pages, slots))
        elif source.final:
            seq.on(Event.ALL_PULLED)
            nbytes = self._info.pool.nbytes(inbound.pages_asked, inbound.slots_asked)
            self._outbox.append(
                Pulled(seq.ticket, inbound.pages_asked, nbytes, inbound.seconds, inbound.transport)
            )

    def ended(self, pull: int, transport: str, now: float) -> Sequence:
        """Records the end of a pull, and returns its sequence."""
        seq, inbound = self.open.pop(pull)
        seq.on(Event.PULL_ENDED)
        assert inbound.since is not None
        inbound.seconds += now - inbound.since
        inbound.since, inbound.transport = None, transport
        return seq

    @staticmethod
    def overdue(inbound: Inbound, now: float) -> bool:
        return inbound.since is not None and now - inbound.since > PULL_SECONDS

    def _may_pin(self, seq: Sequence, inbound: Inbound) -> bool:
        """Returns whether a sequence may start a pull, which pins its memory until the pull ends.

        A pull from a frozen peer does not end. So several pulls from one peer may pin at most half of the
        pool, though a single pull may pin more.
        """
        peer = inbound.source.pool
        pinned = [other for other, theirs in self.open.values() if theirs.source.pool == peer]
        pages = sum(len(each.allocation.pages) for each in (seq, *pinned))
        slots = len(pinned) + 1 if self._info.num_slots else 0
        return not pinned or (2 * pages <= self._info.num_pages and 2 * slots <= self._info.num_slots)
