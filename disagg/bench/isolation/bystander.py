"""Measures what other clients experience while a server carries a heavy load."""

import asyncio
import itertools
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

import aiohttp
import psutil

from disagg.bench.isolation.memory import Growth
from disagg.bench.isolation.sender import Sent
from disagg.bench.serve.client import Answer, Client
from disagg.bench.spawn import Spawned
from disagg.errors import DisaggError

_PROBE_SECONDS, _MEMORY_SECONDS, _ASKING_SECONDS = 0.02, 0.1, 0.2
_AFTERMATH_SECONDS = 10.0  # the longest wait for the small requests that follow a load
_STREAM_TOKENS = 8192


@dataclass
class Observed:
    """What a bystander saw during one load. Each latency is the worst seen, in seconds."""

    outcomes: Counter[str] = field(default_factory=Counter)  # how many of the load's clients got each
    seconds: float = 0.0  # how long the load took
    label: str = ""  # a description of the request, for a case of the search
    health: float = 0.0  # the latency of /health
    gap: float = 0.0  # the time between two tokens of the bystander's stream
    small_request: float = 0.0
    small_schema: float = 0.0
    growth: int = 0  # the max growth of any one process, in bytes
    errors: list[str] = field(default_factory=list)


async def ask_small(client: Client, *, schema: bool) -> Answer:
    """Asks for four tokens. The schema is new each time, so that the server must compile it."""
    wanted = {"json": {"enum": ["yes", uuid.uuid4().hex]}} if schema else None
    return await client.ask(0, 4, prompt=client.random_prompt(16), structured_outputs=wanted)


class Bystander:
    """The ordinary clients that run beside one load, and measure how it delays them.

    They are a long stream, a probe of /health, and two series of small requests, with and without a schema.
    """

    def __init__(self, server: Spawned, session: aiohttp.ClientSession, model: str) -> None:
        self._server, self._session = server, session
        self._streaming, self._asking = (Client(session, server.url, model, 1000) for _ in range(2))
        self._seen = Observed()
        self._growth = Growth(psutil.Process(server.pid))
        # When the latest answered small request was sent, by whether it had a schema.
        self._answered = {False: 0.0, True: 0.0}

    async def watch(self, load: Callable[[], Awaitable[Sent]], drained: int = 0) -> Observed:
        """Runs a load, and returns what the bystander saw during it and in its aftermath.

        `drained` is the number of workers that the load drains. That many processes may end without an error.
        """
        seen, streams, before = self._seen, self._streaming.streams, self._server.status()
        processes = self._server.children()
        actions: list[tuple[Callable[[], Awaitable[None]], float]] = [
            (self._stream, _PROBE_SECONDS),
            (partial(self._ask, schema=False), _ASKING_SECONDS),
            (partial(self._ask, schema=True), _ASKING_SECONDS),
            (self._probe, _PROBE_SECONDS),
            (partial(asyncio.to_thread, self._growth.sample), _MEMORY_SECONDS),
        ]
        tasks = [asyncio.create_task(self._repeat(*each)) for each in actions]
        while not (streams and (streams[0].times or streams[0].error)):
            await asyncio.sleep(_PROBE_SECONDS)
        seen.outcomes, seen.seconds, seen.label = await load()
        await self._aftermath()
        ended = self._streaming.now()
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        streams[-1].times.append(ended)  # so that a stall which has not ended yet counts as a gap
        seen.gap = max((b - a for each in streams for a, b in itertools.pairwise(each.times)), default=0)
        seen.growth = self._growth.max_bytes
        seen.errors += [repr(result) for result in results if isinstance(result, Exception)]
        if sum(not each.is_running() for each in processes) > drained:
            seen.errors.append("a process of the server has ended")
        try:
            after = self._server.status()
            if any(after[name] != before[name] for name in ("router", "failovers", "handoff_failures")):
                seen.errors.append("a worker, a hand-off or the router was lost")
        except DisaggError as error:
            seen.errors.append(f"/status failed: {error}")
        seen.errors += [stream.error for stream in streams + self._asking.streams if stream.error]
        return seen

    async def _aftermath(self) -> None:
        """Waits for a small request of each kind that was sent after the load's clients had gone."""
        gone, now = self._asking.now(), self._asking.now
        while min(self._answered.values()) < gone and now() < gone + _AFTERMATH_SECONDS:
            await asyncio.sleep(_PROBE_SECONDS)

    @staticmethod
    async def _repeat(action: Callable[[], Awaitable[None]], pause: float) -> None:
        while True:
            await action()
            await asyncio.sleep(pause)

    async def _stream(self) -> None:
        await self._streaming.ask(0, _STREAM_TOKENS, prompt=self._streaming.random_prompt(16))

    async def _ask(self, *, schema: bool) -> None:
        seen, began = self._seen, self._asking.now()
        try:
            await ask_small(self._asking, schema=schema)
            self._answered[schema] = began
        finally:
            took = self._asking.now() - began
            if schema:
                seen.small_schema = max(seen.small_schema, took)
            else:
                seen.small_request = max(seen.small_request, took)

    async def _probe(self) -> None:
        seen, began = self._seen, self._asking.now()
        try:
            async with self._session.get(f"{self._server.url}/health") as response:
                response.raise_for_status()
        finally:
            seen.health = max(seen.health, self._asking.now() - began)
