import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Queue

import pytest

from cache_manager import KVCacheManager, OutOfPages


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("slots", [0, 24], ids=["dense", "hybrid"])
def test_one_thread_allocates_while_others_release_and_acknowledge(slots):
    manager, rng = KVCacheManager(64, 4, slots), random.Random(0)
    queues = [Queue(), Queue()]

    def end_all(queue):
        """Both threads get everything, and race to end it."""
        return sum(bool(end()) for end in iter(queue.get, None))

    def allocate():
        a = manager.acquire([rng.randint(0, 3)] * rng.randint(1, 20))
        endings.append(a.release)
        endings.append(manager.take_copies(hold=True).release)
        a.mark_computed(len(a.tokens))
        a.publish()
        handle = a.export()
        endings.append(lambda: manager.acknowledge(handle))
        leases.append(handle.lease)
        endings.append(a.fork(rng.randint(0, len(a.tokens))).release)
        a.extend([1])

    leases = []
    with ThreadPoolExecutor(2) as threads:
        acknowledged = [threads.submit(end_all, queue) for queue in queues]
        try:
            while len(leases) < 1000 and not any(future.done() for future in acknowledged):
                endings = []
                with suppress(OutOfPages):
                    allocate()
                for queue in queues:
                    for ending in endings:
                        queue.put(ending)
                manager.check()
        finally:
            for queue in queues:
                queue.put(None)
    assert sum(future.result() for future in acknowledged) == len(leases) == 1000
    manager.check()
    assert manager.empty()
