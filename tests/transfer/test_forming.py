"""A source dies or freezes after each frame that it sends while a pair forms."""

import contextlib
import itertools
import signal

import numpy as np
import psutil
import pytest

from tests.transfer.peers import WAIT, Case, Cluster, expected, until
from transfer import TransferError

FIRST = [[0, 0, 4096]]
NEVER = 10 * WAIT  # a timeout longer than any test waits
# Gloo's side with the greater address dials, so these give the source each part.
HOSTS = {"source-dials": ("127.0.0.1", "127.0.0.2"), "source-listens": ("127.0.0.2", "127.0.0.1")}
each_step = pytest.mark.parametrize(
    ("cluster", "hosts", "frames"),
    [
        pytest.param("tcp", HOSTS["source-dials"], 1, id="tcp-1"),
        *(
            pytest.param("gloo", hosts, frames, id=f"gloo-{name}-{frames}")
            for name, hosts in HOSTS.items()
            for frames in (1, 2, 3)
        ),
    ],
    indirect=["cluster"],
)


@pytest.fixture
def cluster(request):
    with contextlib.closing(Cluster(Case(request.param))) as made:
        yield made


@each_step
def test_a_death_is_noticed_at_once(cluster, hosts, frames):
    node, peer = cluster.local(host=hosts[0], timeout=NEVER), cluster.peer(host=hosts[1])
    peer.signal_after(frames, signal.SIGKILL)
    assert isinstance(node.pull(peer, FIRST).exception(WAIT), TransferError)
    node.pull(cluster.peer(seed=2, host=hosts[1]), FIRST).result(WAIT)
    assert np.array_equal(node.read(), expected(2, FIRST))


def freeze_during_a_pull(node, peer, frames):
    process = psutil.Process(peer.process.pid)
    peer.signal_after(frames, signal.SIGSTOP)
    future = node.pull(peer, FIRST)
    until(lambda: process.status() == psutil.STATUS_STOPPED)
    return process, future


def assert_fails_and_recovers(node, peer, process, future, reason):
    with pytest.raises(TransferError, match=reason):
        future.result(WAIT)
    process.resume()
    node.pull(peer, FIRST).result(WAIT)
    assert np.array_equal(node.read(), expected(1, FIRST))


@each_step
def test_forgetting_a_frozen_source_ends_the_pull(cluster, hosts, frames):
    node, peer = cluster.local(host=hosts[0], timeout=NEVER), cluster.peer(host=hosts[1])
    process, future = freeze_during_a_pull(node, peer, frames)
    node.endpoint.forget(peer.address)
    assert_fails_and_recovers(node, peer, process, future, "forgotten")


@pytest.mark.parametrize("cluster", ["gloo"], indirect=True)
def test_a_source_that_dials_after_the_timeout_does_no_harm(cluster):
    ours, theirs = HOSTS["source-dials"]
    node, peer = cluster.local(host=ours, timeout=3), cluster.peer(host=theirs)
    process, future = freeze_during_a_pull(node, peer, frames=2)
    assert_fails_and_recovers(node, peer, process, future, "no progress for 3 s")


@pytest.mark.parametrize("cluster", ["gloo"], indirect=True)
def test_gloo_pairs_form_whichever_port_is_greater(cluster):
    """Were the dialler taken for the listener, each would wait for the other. Gloo picks its own ports."""
    nodes = [cluster.local(seed=1) for _ in range(5)]
    for node, peer in itertools.product(nodes, repeat=2):
        assert node.pull(peer, FIRST).exception(WAIT) is None
