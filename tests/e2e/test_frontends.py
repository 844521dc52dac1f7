"""Routers and front ends as real processes: their deaths, their number, and the end of a server."""

import contextlib
import http.client
import json
import resource
import signal
import socket
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest

from disagg.process import raise_file_limit
from tests.e2e import rigged
from tests.e2e.cluster import Server, gone, router, run, serve, wait_for
from tests.e2e.failing import FIXED, REQUESTS, ROLES, collect, rigged_cluster
from tests.ports import free_port

POOL = ("--num-pages", 256, "--num-state-slots", 8)
LONG = {"prompt": [5, 6, 7], "max_tokens": 900, "temperature": 0} | FIXED


@pytest.fixture(scope="module")
def cluster(hybrid_model, tmp_path_factory):
    with rigged_cluster(hybrid_model, tmp_path_factory.mktemp("rig"), "shm") as made:
        yield made


def router_pid(server):
    return server.status()["router"]["pid"]


@pytest.mark.parametrize("phase", ["prefill", "transfer", "decode"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
def test_streams_outlive_the_router(cluster, number, phase):
    """There are more requests than the workers have state slots, so some are queued in every phase."""
    victim = psutil.Process(router_pid(cluster.server))
    with ThreadPoolExecutor(24) as pool:
        rigged.arm(cluster.trigger, phase, victim.pid, number)
        answers = list(pool.map(collect, [cluster.stream(body) for body in REQUESTS * 12]))
    assert answers == cluster.reference * 12
    assert gone(victim)
    cluster.assert_healthy()


def test_a_peer_that_dies_with_the_router_is_unmapped(cluster):
    def pools():
        maps = psutil.Process(cluster.workers["decode"].pid).memory_maps(grouped=False)
        return sum("memfd:" in each.path for each in maps)

    cluster.assert_healthy()
    before, old = pools(), psutil.Process(router_pid(cluster.server))
    old.suspend()
    cluster.workers["prefill"].kill()
    cluster.workers.pop("prefill").join()
    old.kill()
    wait_for(lambda: pools() == before - 1, "the dead peer's pool to be unmapped")
    cluster.start("prefill")
    cluster.assert_healthy()


def test_a_further_front_end_serves_the_same_server_and_its_death_frees_its_requests(cluster, hybrid_model):
    first = cluster.server
    with Server("frontend", hybrid_model, "--router", first.control) as second:
        assert collect(second.stream(**FIXED | REQUESTS[0])) == cluster.reference[0]
        status = first.settled()
        assert (second.status(), len(status["frontends"])) == (status, 2)
        with second.request("/metrics") as metrics:
            assert f"disagg_handoffs_total {status['handoffs']}.0".encode() in metrics.read()
        for worker in cluster.workers.values():
            psutil.Process(worker.pid).suspend()
        with contextlib.closing(send(second, LONG)):
            wait_for(lambda: first.status()["requests"])
            psutil.Process(status["frontends"][1]["pid"]).kill()
            wait_for(lambda: not first.status()["requests"])
        for worker in cluster.workers.values():
            psutil.Process(worker.pid).resume()
        assert first.settled()["generated_tokens"] == status["generated_tokens"]
        second.expect("restarting front end 0")
        assert collect(second.stream(**FIXED | REQUESTS[0])) == cluster.reference[0]
    cluster.wait_for_members(*ROLES)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_after_sigterm_a_front_end_serves_while_its_load_balancer_turns_away(cluster, hybrid_model, number):
    with Server("frontend", hybrid_model, "--router", cluster.server.control) as frontend:
        frontend.process.send_signal(number)
        if number == signal.SIGTERM:
            frontend.expect("accepting connections for 10 s more")
            with contextlib.closing(send(frontend, {"prompt": [5], "max_tokens": 1})) as late:
                with pytest.raises(urllib.error.HTTPError, match="503"):
                    frontend.request("/health")
                response = late.getresponse()
                assert response.status == 200
                assert response.getheader("connection") == "close"
        assert frontend.wait() == 0
        assert ("accepting connections" in frontend.output) == (number == signal.SIGTERM)


def test_a_front_end_of_another_model_is_refused(cluster, dense_model):
    done = run("frontend", dense_model, "--port", 0, "--router", cluster.server.control)
    assert done.returncode == 1
    assert f"It runs {dense_model}" in done.stderr.splitlines()[-1]


def test_a_front_end_outlives_a_router_that_is_replaced_whole(hybrid_model, tmp_path):
    control = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        old = stack.enter_context(router(hybrid_model, control=control))
        stack.callback((worker := rigged.start("decode", hybrid_model, control, tmp_path / "trigger")).kill)
        frontend = stack.enter_context(Server("frontend", hybrid_model, "--router", control))
        expected = collect(frontend.stream(**LONG))
        rigged.arm(tmp_path / "trigger", "decode", old.pid, signal.SIGKILL)
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(collect, frontend.stream(**LONG))
            old.wait()
            stack.enter_context(router(hybrid_model, control=control))
            assert answer.result() == expected
        assert [each["pid"] for each in frontend.workers(1)] == [worker.pid]


def send(server, body):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


def test_several_front_ends_share_a_port(dense_model):
    with serve(dense_model, "--api-server-count", 2, "--prefill", 0, *POOL) as server:
        frontends, answers = [psutil.Process(each["pid"]) for each in server.status()["frontends"]], []
        for other in frontends:
            other.suspend()
            answers.append(server.tokens([5, 6, 7]))
            other.resume()
        assert len(answers) == 2
        assert answers[0] == answers[1]
        assert server.settled()["generated_tokens"] == 16


def test_1500_streams_are_served_at_a_soft_limit_of_1024_files(dense_model):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2048:
        pytest.skip("the hard limit on files is too low")
    raise_file_limit()
    limited = ["sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "sh"]
    with serve(dense_model, "--prefill", 0, "--worker-timeout", 60, *POOL, prefix=limited) as server:
        worker = psutil.Process(server.workers(1)[0]["pid"])
        worker.suspend()
        connections = [send(server, {"prompt": [5], "max_tokens": 2, "stream": True}) for _ in range(1500)]
        wait_for(lambda: server.status()["requests"] == 1500)
        worker.kill()
        for connection in connections:
            with contextlib.closing(connection):
                events = connection.getresponse().read()
                assert (b"finish_reason" in events, b"error" in events) == (True, False)


def test_sigterm_to_every_process_lets_the_queue_finish_on_the_loaded_workers(hybrid_model):
    with serve(hybrid_model, "--policy", "strict", "--worker-timeout", 60, *POOL) as server:
        body = {"prompt": [5] * 300, "max_tokens": 40, "temperature": 0, "ignore_eos": True}
        expected, children = server.call("/v1/completions", body)["choices"], server.children()
        workers = [psutil.Process(each["pid"]) for each in server.workers(2)]
        for worker in workers:
            worker.suspend()
        connections = [send(server, body | {"cache_salt": str(salt)}) for salt in range(30)]
        wait_for(lambda: server.status()["requests"] == 30)
        assert server.status()["waiting"]
        for process in (psutil.Process(server.pid), *children):
            process.terminate()
            process.resume()
        assert [json.load(each.getresponse())["choices"] for each in connections] == [expected] * 30
        for connection in connections:
            connection.close()
        assert server.wait() == 0
        assert server.output.count("ready on native kernels") == 2
        assert all(map(gone, children))


@pytest.mark.parametrize("how", ["second signal", "timeout"])
def test_no_client_keeps_a_server_from_ending(dense_model, how):
    with router(dense_model, "--shutdown-timeout", 0.2 if how == "timeout" else 600) as server:
        address, children = urlsplit(server.url), server.children()
        with (
            socket.create_connection((address.hostname, address.port)) as half_sent,
            contextlib.closing(send(server, {"prompt": "a"})) as waiting,
        ):
            half_sent.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
            wait_for(lambda: server.status()["requests"])
            server.process.terminate()
            server.expect("finishing 1 running requests")
            if how == "second signal":
                server.process.terminate()
            assert (server.wait(), waiting.getresponse().status) == (0, 503)
        assert all(map(gone, children))
        assert "accepting connections" not in server.output
        assert "Traceback" not in server.output
