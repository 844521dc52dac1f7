"""Real processes die, freeze and leave under a hybrid model's streams, and the clients get the same bits."""

import itertools
import signal

import psutil
import pytest

from tests.e2e import rigged
from tests.e2e.cluster import run
from tests.e2e.failing import REQUESTS, ROLES, collect, rigged_cluster


@pytest.fixture(scope="module", params=["shm", "tcp", "ucx", "gloo"])
def cluster(request, hybrid_model, tmp_path_factory):
    with rigged_cluster(hybrid_model, tmp_path_factory.mktemp("rig"), request.param) as made:
        yield made


@pytest.mark.parametrize("phase", ["prefill", "transfer", "decode"])
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
def test_streams_outlive_a_worker(cluster, number, role, phase):
    victim, before = cluster.workers[role], cluster.server.status()
    rigged.arm(cluster.trigger, phase, victim.pid, number)
    assert cluster.ask() == cluster.reference
    assert not cluster.trigger.exists()
    cluster.wait_for_members(*set(ROLES) - {role})
    if role == phase:
        assert cluster.server.status()["failovers"] > before["failovers"]
    if number == signal.SIGKILL:
        victim.join()
        cluster.start(role)
    else:
        psutil.Process(victim.pid).resume()
    cluster.assert_healthy()


@pytest.mark.parametrize("cluster", ["shm"], indirect=True)
def test_a_worker_whose_step_never_returns_ends_itself_and_its_streams_go_on(cluster):
    victim = cluster.workers["decode"]
    rigged.arm(cluster.trigger, "decode", victim.pid, rigged.HANG)
    assert cluster.ask() == cluster.reference
    victim.join()
    assert victim.exitcode == 1
    cluster.start("decode")
    cluster.assert_healthy()


@pytest.mark.parametrize("how", ["drain", "SIGTERM"])
def test_a_leaving_worker_hands_its_stream_on_without_recomputing(cluster, how):
    body = REQUESTS[1] | {"max_tokens": 300}
    expected, victim = collect(cluster.stream(body)), cluster.workers["decode"]
    before = cluster.server.settled()
    if how == "SIGTERM":
        rigged.arm(cluster.trigger, "decode", victim.pid, signal.SIGTERM)
    chunks = cluster.stream(body)
    early = []
    while how == "drain" and cluster.server.status()["handoffs"] == before["handoffs"]:
        early.append(next(chunks))
    if how == "drain":
        cluster.server.call(f"/workers/decode-{victim.pid}/drain", {})
    assert collect(itertools.chain(early, chunks)) == expected
    victim.join()
    assert victim.exitcode == 0
    after = cluster.server.settled()
    counted = {
        name: after[name] - before[name] for name in ("recomputed_tokens", "handoff_failures", "migrations")
    }
    assert counted == {"recomputed_tokens": 0, "handoff_failures": 0, "migrations": 2}
    cluster.start("decode")
    cluster.assert_healthy()


@pytest.mark.parametrize("cluster", ["shm"], indirect=True)
def test_the_role_and_drain_commands(cluster):
    url, names = (
        ["--url", cluster.server.url],
        {role: f"{role}-{w.pid}" for role, w in cluster.workers.items()},
    )
    for role, other in zip(ROLES, reversed(ROLES), strict=True):
        assert run("role", names[role], other, *url).returncode == 0
    assert [worker["id"] for worker in cluster.server.workers(2)] == [names["decode"], names["prefill"]]
    cluster.assert_healthy()
    unknown = run("drain", "nobody", *url)
    assert unknown.returncode == 1
    assert "no worker is named 'nobody'" in unknown.stderr
    for role in ROLES:
        assert run("drain", names[role], *url).stdout == f"{names[role]} has left\n"
        cluster.workers.pop(role).join()
    for role in ROLES:
        cluster.start(role)
    cluster.assert_healthy()
