"""Real workers take new weights and sleep on all their ranks, and one that restarts catches up."""

import os
import signal

import psutil
import pytest
import torch

from disagg.client import call
from disagg.errors import DisaggError
from disagg.process import WEIGHTS_FILE, open_files
from tests.disagg.models.driving import TOKENS
from tests.e2e.cluster import serve, wait_for
from tests.updates import trained, write_tensors

KEY = "the admin key"
FLAGS = "--admin-key", KEY, "--weight-transfer-config", '{"backend": "gloo"}', "--enable-sleep-mode"


def post(server, path, **body):
    return call(server.url, path, KEY, body, timeout=None)


def answer(server, prompt=TOKENS[:20]):
    """The logprobs of a short answer, which needs a hand-off."""
    body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    return post(server, "/v1/completions", **body)["choices"][0]["logprobs"]["token_logprobs"]


def update(server, folder):
    post(server, "/update_weights_from_disk", model_path=str(folder))


def memory_files(server, prefix):
    """The bytes that the operating system has given each of the server's memfds, by name."""
    found = open_files(prefix, [child.pid for child in server.children()])
    sizes = {name: 512 * os.fstat(descriptor).st_blocks for name, descriptor in found.items()}
    for descriptor in found.values():
        os.close(descriptor)
    return sizes


def test_ranks_take_new_weights_sleep_and_catch_up(checkpoint, tmp_path):
    old = trained(checkpoint("qwen3_next"), tmp_path / "old", seed=2)
    new = trained(old, tmp_path / "new")
    with serve(old, *FLAGS, "--policy", "strict", "--decode-tp", 2, "--num-pages", 64) as server:
        first, first_copies = answer(server), memory_files(server, WEIGHTS_FILE)
        with pytest.raises(DisaggError, match=r"'model.norm.weight' has the shape \[3\]"):
            update(server, write_tensors({"model.norm.weight": torch.ones(3)}, tmp_path / "wrong"))
        assert answer(server) == first

        update(server, new)
        second, copies = answer(server), memory_files(server, WEIGHTS_FILE)
        assert second != first
        assert len(copies) == len(first_copies)
        assert copies.keys().isdisjoint(first_copies)

        pids = {worker["pid"] for worker in server.workers(2)}
        [victim] = [worker["pid"] for worker in server.workers(2) if worker["role"] == "decode"]
        psutil.Process(victim).send_signal(signal.SIGKILL)
        wait_for(lambda: {worker["pid"] for worker in server.workers(2)} != pids)
        handoffs = server.status()["handoffs"]
        while server.status()["handoffs"] == handoffs:  # until the new worker has caught up, and serves
            assert answer(server) == second

        assert all(memory_files(server, "transfer-").values())
        post(server, "/sleep?level=2")
        assert not any(memory_files(server, "transfer-").values())
        assert not memory_files(server, WEIGHTS_FILE)
        update(server, old)
        handoffs = server.status()["handoffs"]
        post(server, "/wake_up")
        assert answer(server) == first
        status = server.settled()
        assert status["handoffs"] == handoffs + 1
        assert status["handoff_failures"] == 0
