import pytest

from cache_manager import KVCacheManager
from disagg.bench.cache import churn, footprint


@pytest.mark.parametrize("slots", [0, 12], ids=["dense", "hybrid"])
def test_bookkeeping_does_not_grow_with_requests(slots):
    manager = KVCacheManager(64, 4, slots, record_events=True)
    bare = footprint(manager)
    churn(manager, range(1000))
    warm = footprint(manager)
    churn(manager, range(1000, 5000))
    assert bare < warm
    assert footprint(manager) - warm < 2 * 4000  # a leak of one pointer a request would be 8 bytes each
    manager.expire(10**6)
    manager.check()
    assert manager.empty()
