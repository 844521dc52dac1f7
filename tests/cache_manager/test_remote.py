import json
from dataclasses import asdict, replace

import pytest

from cache_manager import CacheError, InvalidHandle, KVCacheManager, LeaseLost, OutOfPages, RemoteHandle
from tests.cache_manager.engine import Engine

TOKENS = list(range(14))


@pytest.fixture(params=[0, 12], ids=["dense", "hybrid"])
def pair(request):
    source, receiver = Engine(48, num_slots=request.param), Engine(8, num_slots=request.param)
    yield source, receiver
    source.assert_recovered()
    receiver.assert_recovered()


def finish(source, receiver, handle, local):
    receiver.pull(source, local)
    assert source.manager.acknowledge(handle)
    local.commit()
    assert local.num_computed == len(handle.tokens)
    local.extend([99])
    receiver.prefill(local)


def test_only_what_the_receiver_lacks_is_pulled(pair):
    source, receiver = pair
    receiver.serve([*TOKENS[:9], 50])
    handle = RemoteHandle(**json.loads(json.dumps(asdict(source.export(TOKENS)))))
    with receiver.manager.receive(handle) as local:
        assert local.page_map == dict(zip(handle.pages[2:], local.pages[2:], strict=True))
        assert local.slot_map == ({} if handle.slot is None else {handle.slot: local.slot})
        finish(source, receiver, handle, local)


def test_chunks_stream_under_one_lease_into_a_full_pool(pair):
    source, receiver = pair
    with source.manager.acquire(TOKENS) as a:
        source.compute(a, 6)
        first = handle = a.export(partial=True, deadline=5)
        with receiver.manager.receive(first, TOKENS) as local, receiver.manager.acquire([0] * 16):
            sizes = [len(local.page_map)]
            for end in (9, 14):
                source.compute(a, end)
                handle = a.export(partial=end < 14, extending=handle)
                for repeat in (handle, first, handle):
                    local.follow(repeat)
                sizes.append(len(local.page_map))
            assert sizes == [1, 2, 4]
            assert (source.manager.num_leases, source.manager.expire(4)) == (1, [])
            finish(source, receiver, handle, local)
        with pytest.raises(LeaseLost):
            a.export(extending=first)


def test_follow_refuses_what_does_not_continue_the_pull(pair):
    source, receiver = pair
    with source.manager.acquire(TOKENS) as a:
        source.compute(a, 4)
        first = a.export(partial=True, deadline=0)
        source.compute(a)
        other, final = a.export(deadline=0), a.export(extending=first)
    with receiver.manager.receive(first, TOKENS[:13]) as local:
        for handle, message in ((other, "does not continue"), (final, "not the start")):
            with pytest.raises(InvalidHandle, match=message):
                local.follow(handle)
        assert len(local.page_map) == 1
    assert len(source.manager.expire(0)) == 2


def test_each_receiver_has_its_own_lease(pair):
    source, receiver = pair
    with source.manager.acquire(TOKENS) as a:
        source.compute(a)
        handles = [a.export(), a.export()]
    for handle in handles:
        assert source.manager.pages_in_use == 4
        with receiver.manager.receive(handle) as local:
            finish(source, receiver, handle, local)


def test_nothing_pulled_is_usable_before_the_commit(pair):
    source, receiver = pair
    handle = source.export(TOKENS)
    with receiver.manager.receive(handle) as local:
        for use in (local.publish, local.fork, local.export, lambda: local.pop_n(1)):
            with pytest.raises(CacheError, match="before commit"):
                use()
        with pytest.raises(CacheError, match="before commit"):
            local.mark_computed(14)
        assert local.num_computed == 0
    # The pull has failed, leaving NaN in its pages, and the same prompt comes again.
    assert receiver.serve(TOKENS) == 0
    assert source.manager.acknowledge(handle)


def test_a_refusal_frees_the_source_at_once(pair):
    source, receiver = pair
    handle = source.export(range(40))
    with pytest.raises(OutOfPages):
        receiver.manager.receive(handle)
    assert source.manager.revoke(handle.lease)
    assert source.manager.empty()


def test_abandoned_leases_expire_behind_a_renewed_one(pair):
    source, _ = pair
    old, *abandoned = [source.export([i] * 5, deadline=10 + i) for i in range(11)]
    assert source.manager.renew(old, 100)
    assert source.manager.expire(20) == [handle.lease for handle in abandoned]
    assert not source.manager.renew(abandoned[0], 100)
    assert source.manager.pages_in_use == 2
    assert source.manager.expire(100) == [old.lease]


def test_cancelled_pulls_give_their_pages_back(pair):
    source, receiver = pair
    handle = source.export(TOKENS)
    for _ in range(50):
        receiver.manager.receive(handle).release()
    assert source.manager.acknowledge(handle)


@pytest.mark.parametrize("ending", ["consumed", "expired", "restarted"])
def test_a_stale_handle_is_refused_and_frees_nothing_else(pair, ending):
    source, receiver = pair
    stale = source.export(TOKENS, deadline=1)
    if ending == "restarted":
        source.manager = KVCacheManager(48, 4, stale.num_slots)
    else:
        assert source.manager.acknowledge(stale) if ending == "consumed" else source.manager.expire(1)
    flood = source.export([7] * 48 * 4)
    with receiver.manager.receive(stale) as local:
        receiver.pull(source, local)  # of recycled pages, and without complaint
        assert not source.manager.acknowledge(stale)
    assert receiver.serve(TOKENS) == 0
    assert source.manager.acknowledge(flood)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pages": (0, 1, 2, 48)}, "outside its pool"),
        ({"pages": (0, 1, 2, -1)}, "outside its pool"),
        ({"slot": 12}, "outside its pool"),
        ({"pages": (0, 1, 2)}, "do not fit"),
        ({"pages": (0, 1, 2, 2)}, "do not fit"),
        ({"page_size": 8}, "page_size"),
        ({"tokens": (9,) * 14}, "not the start"),
        ({"pages": (40, 41, 42, 43)}, None),
        ({"salt": "other"}, None),
        ({"lease": 99}, None),
    ],
)
def test_an_altered_handle_is_never_acknowledged(pair, change, message):
    source, receiver = pair
    handle = source.export(TOKENS)
    altered = replace(handle, **change)
    if message:
        with pytest.raises(InvalidHandle, match=message):
            receiver.manager.receive(altered, TOKENS)
    assert not source.manager.acknowledge(altered)
    assert source.manager.acknowledge(handle)


def test_dense_and_hybrid_managers_refuse_each_other(pair):
    source, _ = pair
    handle = source.export(TOKENS)
    with pytest.raises(InvalidHandle, match="state slots"):
        KVCacheManager(8, 4, 0 if handle.num_slots else 1).receive(handle)
    assert source.manager.acknowledge(handle)
