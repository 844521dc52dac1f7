"""`disagg bench router`: a real router and front end between fake workers and streaming HTTP clients."""

import multiprocessing
import time
from typing import Annotated, get_args

import psutil
import typer
import uvloop

from disagg import cluster_key
from disagg.bench.presets import SMOLLM
from disagg.bench.router_clients import CHAT_TEMPLATE, Api, request_for, send_all
from disagg.bench.spawn import Spawned, spawn
from disagg.checkpoint import hub
from disagg.checkpoint.config import Config
from disagg.checkpoint.identity import identify
from disagg.errors import DisaggError
from disagg.protocol.identity import DUMMY_WEIGHTS
from disagg.protocol.peers import Role
from disagg.simulation.worker import run_fake_worker

_JOIN_SECONDS = 60


def command(
    model: Annotated[str, typer.Argument(help="The model whose tokenizer the router uses.")] = SMOLLM,
    streams: Annotated[int, typer.Option(min=1, max=2048, help="The number of concurrent clients.")] = 160,
    requests: Annotated[int, typer.Option(min=1, help="The total number of requests.")] = 640,
    max_tokens: Annotated[int, typer.Option(min=2, help="The number of tokens in each answer.")] = 256,
    step_ms: Annotated[float, typer.Option(min=1, help="How long a fake worker's step takes, in ms.")] = 1.0,
    api: Annotated[
        Api, typer.Option(help="The API to stream from. In a chat, calls and reasoning are parsed.")
    ] = "completions",
) -> None:
    """Time the router, which hands off each request, and a front end, which streams each token as text."""
    checkpoint = hub.resolve(model)
    identity, vocab_size = identify(checkpoint, DUMMY_WEIGHTS), Config(checkpoint.folder).size("vocab_size")
    chats = "--chat-template", CHAT_TEMPLATE, "--reasoning-parser", "auto"
    bodies = (request_for(api, vocab_size, max_tokens) for _ in range(requests))
    with spawn("router", model, "--control", "127.0.0.1:0", "--policy", "strict", *chats) as server:
        arguments = server.control, cluster_key.find(None), identity, vocab_size, step_ms / 1000
        context = multiprocessing.get_context("spawn")
        workers = [context.Process(target=run_fake_worker, args=(r, *arguments)) for r in get_args(Role)]
        for worker in workers:
            worker.start()
        try:
            deadline = time.monotonic() + _JOIN_SECONDS
            while len(server.status()["workers"]) < len(workers):
                if time.monotonic() > deadline:
                    raise DisaggError("the fake workers did not join")
                time.sleep(0.05)
            before, began = _processor_seconds(server), time.perf_counter()
            tokens = uvloop.run(send_all(server.url, streams, bodies))
            seconds = time.perf_counter() - began
            after, status = _processor_seconds(server), server.status()
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
    if tokens != requests * max_tokens:
        raise DisaggError(f"the clients received {tokens:,} tokens, and asked for {requests * max_tokens:,}")
    if (status["handoffs"], status["handoff_failures"]) != (requests, 0):
        raise DisaggError(f"only {status['handoffs']} of {requests} requests were handed off")
    print(f"{tokens:,} tokens to {streams} clients in {seconds:.1f} s: {tokens / seconds:,.0f} tokens/s")
    for name in after:
        busy = after[name] - before[name]
        print(f"The {name} used {busy:.1f} s of processor time: {busy / tokens * 1e6:.1f} us a token")


def _processor_seconds(server: Spawned) -> dict[str, float]:
    """Returns the processor time that the router and the front end have each used so far."""
    status = server.status()
    pids = {"router": status["router"]["pid"], "front end": status["frontends"][0]["pid"]}
    return {name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in pids.items()}
