"""Choosing a transport, keys, leases and checksums, and the library on its own."""

import contextlib
import logging
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest

import transfer
from tests.transfer.peers import BLANK, WAIT, Case, Cluster, expected
from transfer import Endpoint, TransferError, TransportUnavailable, allocate
from transfer.address import Address
from transfer.memory import HostMemory
from transfer.shm import MappedLink

FIRST = [[0, 0, 4096]]


@pytest.fixture
def cluster():
    with contextlib.closing(Cluster(Case("auto"))) as made:
        yield made


def test_auto_takes_the_best_that_both_offer_and_logs_it(cluster, caplog):
    caplog.set_level(logging.INFO, "transfer")
    node = cluster.local()
    elsewhere = Address.decode(cluster.local(seed=1).address)._replace(place="another host").encode()
    for address, name in (
        (cluster.local(seed=1).address, "shm"),
        (elsewhere, "tcp"),
        (cluster.local(seed=1, transport="gloo").address, "gloo"),
    ):
        node.fill()
        node.endpoint.pull(address, 1, FIRST).result(WAIT)
        assert np.array_equal(node.read(), expected(1, FIRST))
        assert f"pulling from {Address.decode(address)} over {name}" in caplog.text


def test_auto_falls_back_when_its_choice_fails_to_start(cluster, monkeypatch, caplog):
    def refuse(*_):
        raise TransportUnavailable("not allowed here")

    monkeypatch.setattr("transfer.shm.Shm.connect", refuse)
    node, named, peer = cluster.local(), cluster.local(transport="shm"), cluster.local(seed=1)
    node.pull(peer, FIRST).result(WAIT)
    assert node.endpoint.choose(peer.address) == "tcp"
    assert "cannot use shm" in caplog.text
    with pytest.raises(TransferError, match="not allowed here"):
        named.pull(peer, FIRST).result(WAIT)


def test_a_named_transport_never_falls_back(cluster):
    with pytest.raises(TransferError, match="it offers tcp, and this side shm"):
        cluster.local(transport="shm").pull(cluster.local(seed=1, transport="tcp"), FIRST).result(WAIT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transport": "nccl"}, "needs a pool on an NVIDIA GPU"),
        ({"transport": "rdma"}, "unknown transport 'rdma'"),
        ({"host": "0.0.0.0"}, "needs a key"),
        ({"port": 70000}, "cannot listen"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(TransferError, match=message):
        Endpoint(allocate(4096), **options)


def test_a_lease_covers_only_its_ranges(cluster, monkeypatch):
    monkeypatch.setattr("transfer.grants.GRACE_SECONDS", 0)
    node, peer = cluster.local(transport="tcp"), cluster.local(seed=1)
    peer.grant(2, [[100, 100], [300, 100]])
    for spans in ([[99, 0, 2]], [[150, 0, 200]], [[100, 0, 100], [399, 100, 2]]):
        with pytest.raises(TransferError, match="lease 2 does not cover"):
            node.pull(peer, spans, lease=2).result(WAIT)
    assert (node.read() == BLANK).all()
    peer.grant(2, [[200, 100]])
    node.pull(peer, [[150, 0, 200]], lease=2).result(WAIT)
    assert np.array_equal(node.read(), expected(1, [[150, 0, 200]]))


def test_verify_finds_one_flipped_bit(cluster, monkeypatch):
    node, peer, receive = cluster.local(verify=True), cluster.local(seed=1), MappedLink.receive

    def flip(link, spans):
        receive(link, spans)
        node.memory.array[9000] ^= 1

    monkeypatch.setattr(MappedLink, "receive", flip)
    node.pull(peer, FIRST).result(WAIT)
    with pytest.raises(TransferError, match="checksums differ"):
        node.pull(peer, [*FIRST, [50_000, 8192, 4096]]).result(WAIT)


def test_copies_work_without_the_c_library(monkeypatch):
    assert transfer.memory._native
    monkeypatch.setattr("transfer.memory._native", None)
    memory = HostMemory(8)
    memory.array[:] = range(8)
    memory.copy(np.array([[0, 6, 2], [3, 0, 1]]) + np.array([memory.pointer, memory.pointer, 0]))
    assert memory.array.tolist() == [3, 1, 2, 3, 4, 5, 0, 1]


def test_the_documented_example_runs_on_the_library_alone(tmp_path):
    page = (Path(__file__).parents[2] / "docs/transports.md").read_text()
    code, printed = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", page, re.DOTALL).groups()
    alone = "import sys; assert not {'disagg', 'cache_manager', 'linear_attn', 'torch'} & set(sys.modules)"
    (tmp_path / "example.py").write_text(code + alone)
    done = subprocess.run(
        [sys.executable, tmp_path / "example.py"], capture_output=True, text=True, timeout=WAIT
    )
    assert (done.returncode, done.stdout) == (0, printed), done.stderr


def test_a_copy_library_with_another_struct_is_refused(monkeypatch):
    monkeypatch.setattr("transfer.memory._MOVE_BYTES", 32)
    with pytest.raises(TransferError, match=r"libcopy\.so is out of date\. Rebuild"):
        transfer.allocate(4096)


def test_an_endpoint_can_wait_until_its_pool_is_unmapped(cluster, monkeypatch):
    unmapping, may_unmap, unmap = threading.Event(), threading.Event(), MappedLink.close

    def slowly(link):
        unmapping.set()
        may_unmap.wait(WAIT)
        unmap(link)

    monkeypatch.setattr(MappedLink, "close", slowly)
    node, owner = cluster.local(transport="shm"), cluster.local(seed=1, transport="shm")
    node.pull(owner, FIRST).result(WAIT)
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(owner.endpoint.close, after_peers=True)
        node.endpoint.forget(owner.address)
        assert unmapping.wait(WAIT)
        assert not wait([closing], timeout=0.2).done
        may_unmap.set()
        closing.result(WAIT)
