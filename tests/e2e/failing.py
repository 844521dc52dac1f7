"""A router with two rigged workers, and requests whose undisturbed answers are known."""

import contextlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

from tests.e2e import rigged
from tests.e2e.cluster import router, wait_for
from tests.ports import free_port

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
    def __init__(self, server, model, trigger, transport, **options):
        self.server, self.trigger, self.workers = server, trigger, {}
        self.options = options | {"transport": transport}
        self._start = lambda role: rigged.start(role, model, server.control, trigger, **self.options)

    def start(self, role):
        self.workers[role] = self._start(role)
        self.wait_for_members(*self.workers)

    def stop(self):
        while self.workers:
            _, worker = self.workers.popitem()
            worker.kill()
            worker.join()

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


@contextlib.contextmanager
def rigged_cluster(model, folder, transport):
    flags = ["--policy", "strict", "--worker-timeout", 1.5]
    with router(model, *flags, control=f"127.0.0.1:{free_port()}") as server:
        made = Cluster(server, model, folder / "trigger", transport)
        try:
            made.start("decode")
            made.reference = made.ask()
            assert [result[1:] for result in made.reference] == [(150, 30), (110, 60)]
            made.start("prefill")
            yield made
        finally:
            made.stop()
