"""`disagg bench router`: a real router and front end between fake workers and streaming HTTP clients."""

import multiprocessing
import time
from typing import Annotated, get_args

import psutil
import typer
import uvloop

from disagg import cluster_key
from disagg.bench.presets import SMOLLM
from disagg.bench.serve.client import Client, open_session
from disagg.bench.serve.results import Stream
from disagg.bench.serve.workloads import closed_loop
from disagg.bench.spawn import Spawned, spawn
from disagg.checkpoint import hub
from disagg.checkpoint.config import Config
from disagg.checkpoint.identity import identify
from disagg.errors import DisaggError
from disagg.protocol.identity import DUMMY_WEIGHTS
from disagg.protocol.peers import Role
from disagg.simulation.worker import run_fake_worker

_PROMPT_TOKENS = 128
_JOIN_SECONDS = 60


def command(
    model: Annotated[str, typer.Argument(help="The model whose tokenizer the router uses.")] = SMOLLM,
    streams: Annotated[int, typer.Option(min=1, max=2048, help="The number of concurrent clients.")] = 160,
    requests: Annotated[int, typer.Option(min=1, help="The total number of requests.")] = 640,
    max_tokens: Annotated[int, typer.Option(min=2, help="The number of tokens in each answer.")] = 256,
    step_ms: Annotated[float, typer.Option(min=1, help="How long a fake worker's step takes, in ms.")] = 4.0,
) -> None:
    """Time the router, which hands off each request, and a front end, which streams each token as text."""
    checkpoint = hub.resolve(model)
    identity, vocab_size = identify(checkpoint, DUMMY_WEIGHTS), Config(checkpoint.folder).size("vocab_size")
    with spawn("router", model, "--control", "127.0.0.1:0", "--policy", "strict") as server:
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
            before = _processor_seconds(server)
            answers = uvloop.run(_load(server, model, vocab_size, streams, requests, max_tokens))
            after, status = _processor_seconds(server), server.status()
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
    if errors := [stream.error for stream in answers if stream.error]:
        raise DisaggError(f"{len(errors)} of {requests} requests failed; the first: {errors[0]}")
    if (status["handoffs"], status["handoff_failures"]) != (requests, 0):
        raise DisaggError(f"only {status['handoffs']} of {requests} requests were handed off")
    tokens, seconds = sum(len(s.times) for s in answers), max(s.times[-1] for s in answers)
    print(f"{tokens:,} tokens to {streams} clients in {seconds:.1f} s: {tokens / seconds:,.0f} tokens/s")
    for name in after:
        busy = after[name] - before[name]
        print(f"The {name} used {busy:.1f} s of processor time: {busy / tokens * 1e6:.0f} us a token")


def _processor_seconds(server: Spawned) -> dict[str, float]:
    """Returns the processor time that the router and the front end have each used so far."""
    status = server.status()
    pids = {"router": status["router"]["pid"], "front end": status["frontends"][0]["pid"]}
    return {name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in pids.items()}


async def _load(
    server: Spawned, model: str, vocab_size: int, streams: int, requests: int, max_tokens: int
) -> list[Stream]:
    async with open_session(None) as session:
        client = Client(session, server.url, model, vocab_size)
        return await closed_loop(client, streams, [_PROMPT_TOKENS] * requests, max_tokens)
