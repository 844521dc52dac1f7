"""Runs each workload on several servers alternately, so that a machine's drift affects all alike."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from disagg.bench.serve.client import Client, open_session
from disagg.bench.serve.results import Run, Settings
from disagg.bench.serve.trace import Arrival
from disagg.bench.serve.workloads import WORKLOADS, Trial, closed_loop
from disagg.client import base_url, call
from disagg.errors import DisaggError


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    model: str
    api_key: str | None
    ours: bool  # whether it is a disagg server

    @staticmethod
    def find(target: str, model: str | None, api_key: str | None) -> "Server":
        """Returns the server at `target` (URL or NAME=URL). `model` defaults to the first that it lists."""
        name, _, url = target.rpartition("=")
        url = base_url(url)
        match call(url, "/v1/models", api_key):
            case {"data": [{"id": str(listed)} as card, *_]}:
                ours = card.get("owned_by") == "disagg"
                return Server(name or url.partition("://")[2], url, model or listed, api_key, ours)
        raise DisaggError(f"{url}/v1/models lists no model")

    def counters(self) -> dict[str, int]:
        """Returns a disagg server's counters from /status, or nothing for another kind of server.

        Only these show a failed hand-off: its request is computed again, so no client sees the failure.
        """
        status = call(self.url, "/status", self.api_key) if self.ours else {}
        names = "handoffs", "handoff_failures", "drafted_tokens", "accepted_tokens", "store_hit_tokens"
        return {name: status[name] for name in names if name in status}


async def compare(
    servers: list[Server], workloads: list[str], repeats: int, settings: Settings, trace: list[Arrival]
) -> AsyncIterator[Run]:
    """Warms up the servers, then yields a run for each repeat, workload and server."""
    for server in servers:
        async with open_session(server.api_key) as session:
            client = Client(session, server.url, server.model, settings.vocab_size)
            for stream in await closed_loop(client, 4, [16, 64, 128, 256], 8):  # warm-up
                if stream.error:
                    hint = "; see --vocab-size" if "vocab" in stream.error else ""
                    raise DisaggError(f"{server.name} failed a first request: {stream.error}{hint}")
    for repeat in range(repeats):
        for workload in workloads:
            for server in servers[::-1] if repeat % 2 else servers:
                run, before = Run(server.name, workload), server.counters()
                async with open_session(server.api_key) as session:
                    connect = partial(Client, session, server.url, server.model, settings.vocab_size)
                    await WORKLOADS[workload](Trial(run, settings, repeat, connect, trace))
                run.metrics |= {name: count - before[name] for name, count in server.counters().items()}
                run.metrics["failed_requests"] = sum(bool(stream.error) for stream in run.streams)
                yield run
