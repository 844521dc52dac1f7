"""The life of `disagg serve` and of the role commands."""

import os
import re
import signal
import socket
import urllib.error

import psutil
import pytest

from tests.e2e.cluster import Server, gone, refusal, router, run, serve, succeed, wait_for, worker
from tests.ports import free_port

POOL = ("--num-pages", 256, "--num-state-slots", 8)
KEY = {"DISAGG_CLUSTER_KEY": "a key of more than sixteen characters"}


def test_a_dry_run_prints_the_plan_and_needs_no_weights(dense_model, tmp_path):
    (tmp_path / "config.json").write_bytes((dense_model / "config.json").read_bytes())
    path = tmp_path / "topology.toml"
    path.write_text('version = 1\nmodel = "."\n[decode]\nworkers = 2\n')
    done = run("serve", "--config", path, "--dry-run", "--port", 0, "--load-format", "dummy")
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["prefill-0", "decode-0", "decode-1"]
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("flag", ["--port", "--control"])
def test_a_port_in_use_is_named(dense_model, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = ["--port", port] if flag == "--port" else ["--port", 0, flag, f"127.0.0.1:{port}"]
        done = run("serve", dense_model, *flags)
    assert done.returncode == 1
    assert re.fullmatch(f"error: .*{port}.* in use.*\n", done.stderr), done.stderr


def test_a_worker_that_cannot_start_stops_the_server_with_its_error(dense_model):
    done = run("serve", dense_model, "--port", 0, "--kernels", "native", "--dtype", "float32")
    assert done.returncode == 1
    assert re.fullmatch(
        r"error: worker \S+ could not start: the native kernels run bfloat16.*\n", done.stderr
    )


@pytest.mark.real_start
def test_a_dead_worker_is_restarted_and_sigterm_lets_requests_finish(hybrid_model):
    with serve(hybrid_model, "--policy", "strict", *POOL) as server:
        expected = server.tokens([5, 6, 7], 400)
        psutil.Process(server.workers(2)[1]["pid"]).kill()
        server.expect("restarting worker decode-0 in .* s: it was killed by SIGKILL")
        assert server.tokens([5, 6, 7], 400) == expected
        server.workers(2)
        workers = server.children()
        body = {"max_tokens": 400, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        chunks = server.stream(prompt=[5, 6, 7], **body)
        first = next(chunks)
        server.process.terminate()
        assert [chunk["choices"][0]["token_ids"][0] for chunk in (first, *chunks)] == expected
        assert server.wait() == 0
        assert all(map(gone, workers))


@pytest.mark.real_start
def test_a_killed_server_leaves_no_orphan_even_a_frozen_one(dense_model):
    with serve(dense_model, *POOL) as server:
        children = server.children()
        assert len(children) == 4  # the router, a front end and two workers
        for child in children:
            child.suspend()
        server.process.send_signal(signal.SIGKILL)
        wait_for(lambda: all(map(gone, children)), "the children to end")


def test_workers_start_first_and_outlive_their_router(hybrid_model):
    control = f"127.0.0.1:{free_port()}"
    with (
        worker("prefill", hybrid_model, control, *POOL) as first,
        worker("decode", hybrid_model, control, "--id", "second", *POOL) as second,
    ):
        first.expect("joining")
        answers = []
        for _ in range(2):
            with router(hybrid_model, "--policy", "strict", control=control) as server:
                assert {each["pid"] for each in server.workers(2)} == {first.pid, second.pid}
                server.settled()
                answers.append(server.tokens([5] * 40))
                assert (server.settled()["handoffs"], server.status()["handoff_failures"]) == (1, 0)
                probes = [
                    run("status", "--url", server.url, "--worker", name) for name in ("second", "third")
                ]
                assert [probe.returncode for probe in probes] == [0, 1]
                chunks = server.stream(prompt=[7] * 40, n=4, max_tokens=900, ignore_eos=True)
                next(chunks)
            chunks.close()
        assert answers[0] == answers[1]


def test_strangers_are_refused_and_the_server_goes_on(dense_model):
    with router(dense_model, env=KEY) as server:
        with pytest.raises(urllib.error.HTTPError, match="503"):
            server.request("/health")
        with worker("decode", dense_model, server.control, *POOL, env=KEY):
            server.workers(1)
            other_key = {name: key[::-1] for name, key in KEY.items()}
            with (
                worker("prefill", dense_model, server.control, *POOL, "--page-size", 32, env=KEY) as unlike,
                worker("prefill", dense_model, server.control, *POOL, env=other_key) as keyless,
            ):
                assert (unlike.wait(), keyless.wait()) == (1, 1)
            for side in (unlike, server):
                side.expect("differs in page_size: it has 32, and the server has 16")
            keyless.expect("error: .* the cluster key differs")
            assert len(server.tokens([5, 6])) == 8
            assert len(server.status()["workers"]) == 1


@pytest.mark.real_start
def test_by_default_only_commands_of_the_same_user_can_join(dense_model, tmp_path):
    with router(dense_model) as server, Server("frontend", dense_model, "--router", server.control):
        other_user = os.environ | {"XDG_STATE_HOME": str(tmp_path)}
        stranger = refusal("frontend", dense_model, "--port", 0, "--router", server.control, env=other_user)
        assert "the cluster key differs" in stranger
        assert len(server.status()["frontends"]) == 2


def test_listening_beyond_loopback_needs_a_key(dense_model):
    done = run("router", dense_model, "--port", 0, "--control", "0.0.0.0:0")
    assert (done.returncode, "needs a cluster key" in done.stderr) == (1, True)


def test_the_doctor_tries_every_transport():
    report = " ".join(succeed("doctor").stdout.split())
    for name in ("native", "torch", "shm", "tcp", "ucx", "gloo"):
        assert f" {name} yes " in report
