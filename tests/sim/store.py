"""A simulated store: the real session, keeper and catalog, around a fake transport and disk."""

from disagg.protocol.peers import StoreInfo
from disagg.store.catalog import Catalog, Geometry
from disagg.store.keeper import Keeper
from disagg.store.session import StoreSession
from tests.sim.worker import Worker


class Platter:
    """What outlives a store's process."""

    def __init__(self):
        self.cells = {}  # number: (key, contents)
        self.index = {}  # key: block, the least recently used first
        self.writes = []  # of keys
        self.filled_by = []


class Store(Worker):
    cell_bytes = 100

    session_class = StoreSession

    def describe(self, **common):
        self.platter = self.world.platters.setdefault(self.name, Platter())
        return StoreInfo(**common, filled_by=[*self.platter.filled_by])

    def make_engine(self, info):
        shape, self._writing_until = self.shape, 0
        states = (each * bool(shape.num_slots) for each in (2, 3))
        geometry = Geometry(info.groups, shape.disk_cells, *states, dict.fromkeys(info.windows, 2))
        return Keeper(
            info,
            self.manager,
            (Catalog(geometry, self.platter.index.values()), self) if shape.disk_cells else None,
        )

    def record_numerics(self, numerics):
        self.platter.filled_by.append(numerics)

    def read(self, job, moves):
        def end():
            bad = []
            for move in moves:
                self._may_write(set(move.places), "the disk")
                found = [self.platter.cells.get(cell, (None, None)) for cell in move.block.cells]
                sound = all(key == move.block.key for key, _ in found)
                for at, block in enumerate(move.places):
                    self.memory.blocks[block] = list(found[0][1][at]) if sound else self.memory.rubbish()
                bad += [] if sound else [move.block]
            self.engine.read_ended(job, bad, self.world.now)

        self._after(self.world.disk_seconds(), end)

    def write(self, job, moves, used, dropped):
        def end():
            written = next((n for n, move in enumerate(moves) if self.world.disk_is_full(move)), len(moves))
            for move in moves[:written]:
                contents = [list(self.memory.blocks[block]) for block in move.places]
                self.platter.cells |= dict.fromkeys(move.block.cells, (move.block.key, contents))
                self.platter.writes.append(move.block.key)
            for key in (*dropped, *(block.key for block in used)):
                self.platter.index.pop(key, None)
            self.platter.index |= {block.key: block for block in reversed(used)}
            self.engine.write_ended(job, written, full=written < len(moves))

        self._writing_until = max(self._writing_until, self.world.now) + self.world.disk_seconds()
        self._after(self._writing_until - self.world.now, end)
