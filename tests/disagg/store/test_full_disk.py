"""A real keeper, disk and folder on a real file system of 6 MB."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from cache_manager import Groups, RemoteHandle
from disagg.net import Inbox
from disagg.protocol import messages as m
from disagg.protocol.peers import Numerics, PoolMap, StoreInfo
from disagg.store.catalog import Catalog
from disagg.store.disk import ThreadedDisk
from disagg.store.folder import Folder
from disagg.store.keeper import Keeper
from tests.sim.worker import MODEL

PAGE, PAGES = 4500, 40  # the bytes of a page of 4 tokens, and the pages of a prefix
POOL = PoolMap([b"pool"], [PAGE, 0], [0, 0])
# SQLite resolves links in a path, so the folder cannot be reached from outside the mount's namespace.
MOUNTED = [
    "unshare",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs -o size=6m x "$0" && exec "$@"',
]


def prefix(number):
    return tuple(range(1000 * number, 1000 * number + 4 * PAGES))


@contextlib.contextmanager
def opened(path):
    with contextlib.closing(Folder(path / "store")) as folder:
        folder.open({}, Groups(4), [PAGE, 0], None)
        yield folder, Catalog(folder.geometry, folder.blocks())


@contextlib.contextmanager
def store(path):
    """Gives a function that has the store keep the prefixes of some numbers, one after another."""
    info = StoreInfo(id="s", pid=0, transport="", pool=POOL, model=MODEL, page_size=4, num_pages=4 * PAGES)
    memory = memoryview(os.urandom(info.num_pages * PAGE))
    with opened(path) as (folder, catalog), contextlib.closing(Inbox()) as inbox:
        disk = ThreadedDisk(folder, memory, POOL, inbox.post)
        disk.keeper = keeper = Keeper(info, info.manager(), (catalog, disk))

        def keep(numbers):
            for number in numbers:
                handle = RemoteHandle(0, 0, prefix(number), "", tuple(range(PAGES)), None, 4, PAGES, 0)
                keeper.handle(m.Save(number, m.Source(POOL, handle, True, m.YOUNGEST), Numerics("a")), 0)
                keeper.advance(0)
                keeper.pull_ended(keeper.actions.pop().id, None, 0)
                keeper.advance(0)
                keeper.handle(m.LeaseStatus(number, True), 0)
                while keeper.usage().unsaved:
                    inbox.run_next()

        with contextlib.closing(disk):
            yield keep


def assert_hits(path, numbers):
    with opened(path) as (folder, catalog):
        for number in numbers:
            length, blocks = catalog.find(prefix(number), "")
            assert length == 4 * PAGES, f"prefix {number} hits {length} tokens"
            for block in blocks:
                folder.read(block, [memoryview(bytearray(PAGE))])


def take_all_room(path):
    descriptor, _ = tempfile.mkstemp(dir=path)
    with contextlib.suppress(OSError):
        while True:
            os.write(descriptor, bytes(4096))
    os.close(descriptor)


def the_store_fills_it(path):
    for run in range(2):
        with store(path) as keep:
            keep(range(100 * run, 100 * run + 60))
        assert_hits(path, range(100 * run + 51, 100 * run + 60))


def another_program_fills_it(path):
    with store(path) as keep:
        keep(range(20))
    with store(path) as keep:
        take_all_room(path)
        keep(range(20, 80))
    assert_hits(path, range(71, 80))


def it_is_full_at_the_start(path):
    with store(path) as keep:
        keep(range(20))
    take_all_room(path)
    with store(path) as keep:
        keep(range(20, 80))
    assert_hits(path, range(71, 80))


@pytest.mark.parametrize("scenario", [the_store_fills_it, another_program_fills_it, it_is_full_at_the_start])
def test_recent_prefixes_hit_after_a_full_disk_and_a_restart(tmp_path, scenario):
    if subprocess.run([*MOUNTED, tmp_path, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    command = [*MOUNTED, tmp_path, sys.executable, "-m", __name__, scenario.__name__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3], timeout=120)
    assert done.returncode == 0, done.stderr
    assert "the index cannot be written" not in done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
