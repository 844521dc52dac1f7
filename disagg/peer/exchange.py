"""Moves a pool's bytes: it lets peers read leased blocks, and pulls this rank's heads of their blocks."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

import transfer
from disagg.models.parallel import sharding
from disagg.peer.actions import Action, Grant, Revoke, StartPull
from disagg.protocol.messages import PeerGone
from disagg.protocol.peers import PoolMap


class Exchange:
    """Performs the transfer actions on the pool of rank `index` of `size`.

    `runs` gives the layout of a whole block of each group, as a list of (heads, bytes of each).
    """

    def __init__(
        self,
        endpoint: transfer.Endpoint,
        pool: PoolMap,
        runs: Sequence[Sequence[tuple[int, int]]],
        index: int = 0,
        size: int = 1,
    ) -> None:
        self.endpoint, self.pool, self._runs, self._index, self._size = endpoint, pool, runs, index, size

    def perform(self, action: Action) -> list[Future[None]]:
        """Performs an action. For a pull, returns a future for each source rank that it reads from."""
        match action:
            case Grant(lease, by_group):
                self.endpoint.grant(lease, self.ranges(enumerate(by_group)))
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

    def ranges(self, listed: Iterable[tuple[int, Sequence[int]]]) -> NDArray[np.int64]:
        """Returns a row of (offset, nbytes) for each block of these (group, blocks) pairs."""
        offsets, sizes = self.pool.offsets, self.pool.block_bytes
        rows = [
            (offsets[group] + block * sizes[group], sizes[group])
            for group, blocks in listed
            for block in blocks
            if sizes[group]
        ]
        return np.array(rows, np.int64).reshape(-1, 2)

    def transport_from(self, source: PoolMap) -> str:
        try:
            return self.endpoint.choose(source.addresses[0])
        except transfer.TransferError:  # the endpoint has been closed since the pull
            return ""

    def _spans(self, pull: StartPull) -> NDArray[np.int64]:
        """Returns the byte ranges that hold this rank's heads of each block of a pull.

        Each row is (source rank, remote offset, local offset, nbytes).
        """
        ours, theirs = self.pool, pull.source
        tables = []
        for group, (blocks, runs) in enumerate(zip(pull.blocks, self._runs, strict=True)):
            if blocks and ours.block_bytes[group]:
                bases = theirs.offsets[group], ours.offsets[group]
                strides = theirs.block_bytes[group], ours.block_bytes[group]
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
