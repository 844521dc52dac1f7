"""A pool's part in transfers: it serves its leased pages and slots, and pulls its heads of its peers'."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

import transfer
from disagg.models.parallel import sharding
from disagg.protocol.messages import PeerGone, PoolMap
from disagg.worker.engine.actions import Action, Grant, Revoke, StartPull

_Runs = Sequence[tuple[int, int]]


class Exchange:
    """Performs the engine's transfer actions on the pool of rank `index` of `size`.

    `runs` gives the layout of a whole page and of a whole slot, each as a list of (heads, bytes of each).
    """

    def __init__(
        self,
        endpoint: transfer.Endpoint,
        pool: PoolMap,
        runs: tuple[_Runs, _Runs],
        index: int = 0,
        size: int = 1,
    ) -> None:
        self.endpoint, self.pool, self._runs, self._index, self._size = endpoint, pool, runs, index, size

    def perform(self, action: Action) -> list[Future[None]]:
        """Performs an action. For a pull, returns a future for each source rank that it reads from."""
        pool = self.pool
        match action:
            case Grant(lease, pages, slots):
                ranges = [(page * pool.page_bytes, pool.page_bytes) for page in pages if pool.page_bytes]
                ranges += [(pool.slot_offset + slot * pool.slot_bytes, pool.slot_bytes) for slot in slots]
                self.endpoint.grant(lease, np.array(ranges, np.int64).reshape(-1, 2))
            case Revoke(lease):
                self.endpoint.revoke(lease)
            case PeerGone(addresses):
                for address in addresses:
                    self.endpoint.forget(address)
            case StartPull(source=source):
                spans = self._spans(action)
                return [
                    self.endpoint.pull(address, action.lease, spans[spans[:, 0] == rank, 1:])
                    for rank, address in enumerate(source.addresses)
                    if rank in spans[:, 0]
                ]
        return []

    def transport_from(self, source: PoolMap) -> str:
        try:
            return self.endpoint.choose(source.addresses[0])
        except transfer.TransferError:  # the endpoint has been closed since the pull
            return ""

    def _spans(self, pull: StartPull) -> NDArray[np.int64]:
        """Returns the byte ranges that hold this rank's heads of each page and slot of a pull.

        Each row is (source rank, remote offset, local offset, nbytes).
        """
        ours, theirs = self.pool, pull.source
        slot_bases = theirs.slot_offset, ours.slot_offset
        tables = []
        for blocks, runs, bases, strides in (
            (pull.pages, self._runs[0], (0, 0), (theirs.page_bytes, ours.page_bytes)),
            (pull.slots, self._runs[1], slot_bases, (theirs.slot_bytes, ours.slot_bytes)),
        ):
            if blocks and strides[1]:
                pieces = sharding.pieces(runs, len(theirs.addresses), self._index, self._size)
                table = np.tile(np.array(pieces, np.int64), (len(blocks), 1, 1))
                table[:, :, 1:3] += (np.array(blocks, np.int64) * strides + bases)[:, None, :]
                tables.append(table.reshape(-1, 4))
        return np.concatenate(tables) if tables else np.empty((0, 4), np.int64)


def when_all_end(futures: list[Future[None]], report: Callable[[str | None], None]) -> None:
    """Calls `report` once every transfer has ended, with the first error or None."""
    if not futures:
        report(None)
        return

    def then(first: Future[None]) -> None:
        error = first.exception()
        when_all_end(futures[1:], report if error is None else lambda _: report(str(error) or repr(error)))

    futures[0].add_done_callback(then)
