"""A hybrid model's roles on different hosts give the tokens of one unsplit server."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.disagg.models.driving import random_tokens
from tests.e2e import ray_nodes
from tests.e2e.cluster import gone, router, serve, wait_for, worker
from tests.e2e.namespaces import OWN_SYSFS, Host, needs_namespaces, two_hosts

pytestmark = needs_namespaces

FLAGS = ("--num-pages", 256, "--num-state-slots", 16, "--max-num-batched-tokens", 64, "--verify-transfers")
KEY = {"DISAGG_CLUSTER_KEY": "a key of more than sixteen characters"}
PROMPTS = [random_tokens(length, seed=length) for length in (1, 17, 300)]


def answers(server):
    return [server.tokens(prompt, 12, temperature=1, seed=3) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def colocated(hybrid_model):
    with serve(hybrid_model, "--prefill", 0, *FLAGS) as server:
        return answers(server)


def check(server, colocated, transport, rounds=1):
    assert answers(server) == colocated
    status = server.settled()
    counted = [status[name] for name in ("handoffs", "handoff_failures", "recomputed_tokens")]
    assert counted == [rounds * len(PROMPTS), 0, 0]
    assert [each["transport"] for each in status["workers"]] == [transport] * 2


@pytest.mark.parametrize("transport", ["auto", "ucx", "gloo"])
def test_in_two_network_namespaces(hybrid_model, colocated, transport):
    flags, options = (*FLAGS, "--transport", transport), {"env": KEY, "prefix": OWN_SYSFS}
    with two_hosts() as (near, far), near.entered(), contextlib.ExitStack() as stack:
        server = stack.enter_context(
            router(hybrid_model, "--policy", "strict", control=f"{near.address}:0", env=KEY)
        )
        stack.enter_context(worker("decode", hybrid_model, server.control, *flags, **options))
        if transport == "auto":
            flags += "--host", "0.0.0.0", "--advertise", far.address
        with far.entered():
            stack.enter_context(worker("prefill", hybrid_model, server.control, *flags, **options))
        server.workers(2)
        check(server, colocated, "tcp" if transport == "auto" else transport)


@contextlib.contextmanager
def ray_cluster():
    # Ray puts sockets in its folder, and pytest's paths are too long for that.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environment = ray_nodes.ENVIRONMENT | {
            "RAY_TMPDIR": folder,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }
        command, pipe = [sys.executable, ray_nodes.__file__], subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, env=os.environ | environment
        ) as nodes:
            yield environment | {"RAY_ADDRESS": nodes.stdout.readline().strip()}


def test_on_a_ray_cluster_of_two_nodes(hybrid_model, colocated):
    flags = *FLAGS, "--backend", "ray", "--policy", "strict", "--transport", "tcp"
    with Host() as host, host.entered(), ray_cluster() as environment:
        with serve(hybrid_model, *flags, env=environment) as server:
            assert len(set(re.findall(r"-0 +node (\w+)", server.output))) == 2
            check(server, colocated, "tcp")
            workers = [psutil.Process(each["pid"]) for each in server.workers(2)]
            workers[0].kill()
            workers[1].parent().kill()  # its actor
            server.expect("restarting worker prefill-0 .* killed by SIGKILL")
            server.expect("restarting worker decode-0 .* its Ray actor ended")
            workers = [psutil.Process(each["pid"]) for each in server.workers(2)]
            check(server, colocated, "tcp", rounds=2)
        wait_for(lambda: all(map(gone, workers)), "the workers to end with their killed server")
