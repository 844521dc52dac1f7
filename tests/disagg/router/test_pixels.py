"""Pulls of pixels over real sockets."""

import contextlib
import queue
import random

import pytest

from disagg import net
from disagg.errors import DisaggError
from disagg.protocol.images import Pixels
from disagg.router.pixels import PixelPuller, PixelServer, listening_host

KEY = b"k" * 16
ROUTER = "127.0.0.1:7100"  # only its host is read
LARGE = Pixels(1024, 2048, random.Random(0).randbytes(1024 * 2048 * 3))
SMALL = Pixels(1, 2, b"abcdef")


@pytest.fixture
def server():
    held = {each.digest(): each for each in (LARGE, SMALL)} | {b"misnamed": SMALL}
    with contextlib.closing(PixelServer("127.0.0.1", KEY, held)) as server:
        yield server


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("disagg.router.pixels._SILENCE_SECONDS", 0.3)


def test_concurrent_pulls_each_get_their_pixels_in_order(server):
    results = queue.SimpleQueue()
    for _ in range(4):
        PixelPuller(ROUTER, KEY).start(server.address, [LARGE.digest(), SMALL.digest()], results.put)
    for _ in range(4):
        assert results.get(timeout=30) == [LARGE, SMALL]


@pytest.mark.parametrize(("digest", "cause"), [(b"gone", "no longer has"), (b"misnamed", "other pixels")])
def test_a_failed_pull_says_why(server, digest, cause):
    results = queue.SimpleQueue()
    PixelPuller(ROUTER, KEY).start(server.address, [digest], results.put)
    assert cause in results.get(timeout=30)


@pytest.mark.parametrize("key", [b"", b"x" * 16])
def test_pixels_need_the_cluster_key(server, impatient, key):
    with pytest.raises(DisaggError, match=f"{server.address} does not answer"):
        PixelPuller(ROUTER, key).pull(server.address, [SMALL.digest()])


def test_an_advertised_host_replaces_the_bound_one():
    with contextlib.closing(PixelServer("127.0.0.1", KEY, {SMALL.digest(): SMALL}, "localhost")) as server:
        assert server.address.startswith("localhost:")
        assert PixelPuller(ROUTER, KEY).pull(server.address, [SMALL.digest()]) == [SMALL]


def test_a_wildcard_source_is_on_the_routers_host(server):
    source = net.join_address("0.0.0.0", net.split_address(server.address)[1])
    assert PixelPuller(ROUTER, KEY).pull(source, [SMALL.digest()]) == [SMALL]


@pytest.mark.parametrize(
    ("own", "control", "host"),
    [
        ("127.0.0.1", "", "127.0.0.1"),
        ("127.0.0.1", "127.0.0.1:7100", "127.0.0.1"),
        ("127.0.0.1", "0.0.0.0:7100", "0.0.0.0"),
        ("192.0.2.7", "0.0.0.0:7100", "192.0.2.7"),
    ],
)
def test_a_front_end_listens_where_its_routers_workers_can_reach_it(monkeypatch, own, control, host):
    monkeypatch.setattr(net, "address_towards", lambda _: own)
    assert listening_host(ROUTER, control) == host
