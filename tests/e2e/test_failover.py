"""Real processes die, freeze and leave under a hybrid model's streams, and the clients get the same bits."""

import itertools
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.e2e import rigged
from tests.e2e.cluster import free_port, router, run, wait_for

ROLES = ("prefill", "decode")
FIXED = {
    "ignore_eos": True,
    "logprobs": 1,
    "return_token_ids": True,
    "stream_options": {"include_usage": True},
}
REQUESTS = [
    {"prompt": random.Random(1).choices(range(3, 512), k=150), "max_tokens": 30, "temperature": 0},
    {
        "prompt": random.Random(2).choices(range(3, 512), k=110),
        "max_tokens": 30,
        "seed": 3,
        "top_p": 0.9,
        "n": 2,
    },
]
SALTS = map(str, itertools.count())  # so that no run finds the last one's pages


def collect(chunks):
    """Each sample's tokens and logprobs, and the usage."""
    samples, usage = {}, None
    for chunk in chunks:
        usage = chunk.get("usage") or usage
        for choice in chunk["choices"]:
            pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
            samples.setdefault(choice["index"], []).extend(pairs)
    return samples, usage["prompt_tokens"], usage["completion_tokens"]


class Cluster:
    def __init__(self, server, model, trigger, transport):
        self.server, self.trigger, self.workers = server, trigger, {}
        self._start = lambda role: rigged.start(role, model, server.control, trigger, transport=transport)

    def start(self, role):
        self.workers[role] = self._start(role)
        self.wait_for_members(*self.workers)

    def wait_for_members(self, *roles):
        pids = {self.workers[role].pid for role in roles}
        wait_for(
            lambda: {w["pid"] for w in self.server.status()["workers"]} == pids, f"only {roles} to be members"
        )

    def stream(self, body):
        return self.server.stream(**FIXED | body, cache_salt=next(SALTS))

    def ask(self):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(collect, [self.stream(body) for body in REQUESTS]))

    def assert_healthy(self):
        """Recomputing would hide a pair of workers that no longer reach each other."""
        self.wait_for_members(*ROLES)
        before = self.server.settled()
        assert self.ask() == self.reference
        after = self.server.settled()
        counted = [
            after[name] - before[name] for name in ("handoffs", "handoff_failures", "recomputed_tokens")
        ]
        assert counted == [len(REQUESTS), 0, 0]


@pytest.fixture(scope="module", params=["shm", "tcp", "ucx", "gloo"])
def cluster(request, hybrid_model, tmp_path_factory):
    flags = ["--policy", "strict", "--worker-timeout", 1.5]
    with router(hybrid_model, *flags, control=f"127.0.0.1:{free_port()}") as server:
        made = Cluster(server, hybrid_model, tmp_path_factory.mktemp("rig") / "trigger", request.param)
        try:
            made.start("decode")
            made.reference = made.ask()
            assert [result[1:] for result in made.reference] == [(150, 30), (110, 60)]
            made.start("prefill")
            yield made
        finally:
            for worker in made.workers.values():
                worker.kill()
                worker.join()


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
