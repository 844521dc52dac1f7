"""Sends the same few requests repeatedly, and at intervals kills, freezes or drains a process."""

import asyncio
import contextlib
import itertools
import random
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import aiohttp
import psutil

from disagg.bench.chaos.workload import Request, Workload, has_image
from disagg.bench.serve.client import Answer, Client
from disagg.bench.serve.results import Stream
from disagg.bench.spawn import Spawned, private_bytes
from disagg.client import error_message
from disagg.errors import DisaggError
from disagg.router.dispatch.changes import LINGER_SECONDS

Kind = Literal[
    "kill", "freeze", "drain", "router kill", "router freeze", "front-end kill", "store kill", "store freeze"
]

_WORKERS = ("prefill-0", "decode-0")
_SWAPPED = "swapped"  # the name of the adapter that is loaded, replaced and unloaded during the run
_POLL_SECONDS = 0.025
_TIMEOUT_SECONDS = 120


@dataclass
class Fault:
    """One injected fault, and how the server reacted. Times are seconds on the client's clock."""

    kind: Kind
    at: float
    noticed_at: float = 0.0  # when /status no longer showed the process
    recomputing_at: float | None = None  # when /status first showed lost tokens being computed again
    migrations: int = 0


@dataclass
class Record:
    """All that a chaos run has observed."""

    streams: list[Stream] = field(default_factory=list)
    cut: int = 0  # the number of streams that died with their front end; they are not in `streams`
    handoffs: dict[int, tuple[int, int]] = field(default_factory=dict)  # (made, failed) by router pid
    different: int = 0  # the number of answers that differ from those before the first fault
    with_images: int = 0  # of the answers that were compared, the number that were about a picture
    with_adapters: int = 0  # of the answers that were compared, the number that came from an adapter
    adapter_changes: int = 0  # the loads, replacements and unloads that succeeded
    refused_changes: list[str] = field(default_factory=list)  # the errors of those that did not
    faults: list[Fault] = field(default_factory=list)
    # Samples of (private bytes, file descriptors), by the name of the process.
    footprints: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    status: dict[str, Any] = field(default_factory=dict)  # /status at the end of the run


class Chaos:
    """Injects faults into a server under load, and compares its answers with those from before any fault."""

    def __init__(
        self,
        server: Spawned,
        session: aiohttp.ClientSession,
        model: str,
        vocab_size: int,
        workload: Workload,
    ) -> None:
        self._server, self._session = server, session
        self._client = Client(session, server.url, model, vocab_size)
        self._rng = random.Random(0)
        self._workload = workload
        self._reference: list[list[int]] = []  # the answer to each of the workload's requests
        self._swapped_reference: list[list[int]] = []  # the answer of each of the swapped adapters
        self._front_end_kills = 0
        self._may_ask = asyncio.Event()
        self._over = False
        self._doomed: set[int] = set()  # the ids of the streams that were open on a killed front end
        self._ended: set[int] = set()  # the ids of the streams that have ended
        self._record = Record(self._client.streams)

    async def run(self, lanes: int, count: int, interval: float, done: Callable[[Fault], None]) -> Record:
        """Injects `count` faults, `interval` seconds apart, while `lanes` clients send requests.

        Calls `done` after each fault. Each worker, the router and the front end are spared for half of the
        faults, so that a leak in them has time to show.
        """
        await self._take_references()
        self._may_ask.set()
        clients = [asyncio.create_task(self._keep_asking(lane)) for lane in range(lanes)]
        if self._workload.swapped:
            clients.append(asyncio.create_task(self._keep_swapping(lanes)))
        start, kinds = self._client.now(), itertools.cycle(get_args(Kind))
        for number in range(count):
            first_half = 2 * number < count
            victim, spared = _WORKERS[:: 1 if first_half else -1]
            other = "front-end" if first_half else "router"
            kind = next(kind for kind in kinds if not kind.startswith(other))
            await self._client.wait_until(start + (number + 1) * interval)
            pids = _pids(await self._until(_all_present))
            for name in (spared, other):
                self._measure(name, pids[name])
            name = kind.rpartition(" ")[0] or victim
            self._record.faults.append(await self._harm(kind, name, psutil.Process(pids[name])))
            done(self._record.faults[-1])
        self._over = True
        await asyncio.gather(*clients)
        self._record.status = await self._until(
            lambda status: _all_present(status) and not held(status), or_give_up=True
        )
        cut = {id(stream) for stream in self._record.streams if stream.error} & self._doomed
        self._record.streams = [stream for stream in self._record.streams if id(stream) not in cut]
        self._record.cut = len(cut)
        return self._record

    async def _take_references(self) -> None:
        """Records the answers of the server before any fault."""
        self._reference = [(await self._ask(0, request)).token_ids for request in self._workload.requests]
        for folder in self._workload.swapped:
            await self._change_adapter(folder)
            answer = await self._ask(0, self._workload.swapper_request | {"model": _SWAPPED})
            self._swapped_reference.append(answer.token_ids)
        if errors := self._record.refused_changes + [s.error for s in self._client.streams if s.error]:
            raise DisaggError(f"the server failed before any fault: {errors[0]}")
        if any(first == second for first, second in itertools.pairwise(self._swapped_reference)):
            raise DisaggError("two adapters give the same answer, so a wrong adapter would go unnoticed")

    async def _ask(self, lane: int, request: Request) -> Answer:
        """Sends one request. Half of the requests share a cache salt, and so may hit the prefix cache."""
        salt = self._rng.choice(["shared", uuid.uuid4().hex])
        answer = await self._client.ask(lane, return_token_ids=True, cache_salt=salt, **request)
        self._ended.add(id(answer.stream))
        return answer

    async def _keep_asking(self, lane: int) -> None:
        while await self._may_ask.wait() and not self._over:
            number = self._rng.randrange(len(self._reference))
            await self._compare(lane, self._workload.requests[number], self._reference[number])

    async def _keep_swapping(self, lane: int) -> None:
        """Loads an adapter, replaces it with another and unloads that, over and over. It checks each one."""
        request = self._workload.swapper_request | {"model": _SWAPPED}
        for cycle in itertools.count():
            for folder, expected in zip(self._workload.swapped, self._swapped_reference, strict=True):
                await self._may_ask.wait()
                await self._change_adapter(folder)
                await self._may_ask.wait()
                await self._compare(lane, request, expected)
            await self._change_adapter(None)
            if self._over:
                return
            if cycle % 2:
                # The server keeps an unloaded adapter for a while. Once it has dropped both, the next loads
                # must copy them again.
                await asyncio.sleep(LINGER_SECONDS + 0.5)

    async def _compare(self, lane: int, request: Request, expected: list[int]) -> None:
        """Sends a request, and records whether its answer has the expected tokens."""
        answer = await self._ask(lane, request)
        if not answer.stream.error:
            self._record.different += answer.token_ids != expected
            self._record.with_images += has_image(request)
            self._record.with_adapters += "model" in request

    async def _change_adapter(self, folder: Path | None) -> None:
        """Loads `folder` as the swapped adapter, or with None unloads that adapter.

        A change whose front end was killed is asked for again. The first attempt may have been applied, so
        a repeated unload may find nothing to unload.
        """
        url = f"{self._server.url}/v1/{'load' if folder else 'unload'}_lora_adapter"
        body = {"lora_name": _SWAPPED} | ({"lora_path": str(folder), "load_inplace": True} if folder else {})
        for attempt in itertools.count():
            kills = self._front_end_kills
            try:
                async with self._session.post(url, json=body) as response:
                    if response.ok or (attempt and not folder and response.status == 404):
                        self._record.adapter_changes += 1
                        return
                    error = f"{response.status}: {error_message(await response.read())}"
            except (aiohttp.ClientError, TimeoutError) as failure:
                if self._front_end_kills > kills:
                    continue
                error = str(failure) or type(failure).__name__
            self._record.refused_changes.append(error)
            return

    async def _harm(self, kind: Kind, name: str, process: psutil.Process) -> Fault:
        """Injects one fault, and waits until the process has left /status and every stream has resumed."""
        if kind == "drain":
            # Hold back new requests: a prefill lengthens steps too, and would look like a migration's pause.
            self._may_ask.clear()
            await self._until(lambda _: all(s.error or len(s.times) > 2 for s in self._client.streams))
        before = await self._until(lambda _: True)
        fault = Fault(kind, self._client.now())

        def has_left(status: dict[str, Any]) -> bool:
            if fault.recomputing_at is None and status["recomputed_tokens"] > before["recomputed_tokens"]:
                fault.recomputing_at = self._client.now()
            return process.pid not in _pids(status).values()

        if kind == "drain":
            async with self._session.post(f"{self._server.url}/workers/{name}/drain", json={}) as response:
                response.raise_for_status()
        elif kind.endswith("freeze"):
            process.suspend()
        else:
            process.kill()
        if kind == "front-end kill":
            self._front_end_kills += 1
            self._doomed |= {id(stream) for stream in self._client.streams} - self._ended
        fault.migrations = (await self._until(has_left))["migrations"] - before["migrations"]
        fault.noticed_at = self._client.now()
        running = [s for s in self._client.streams if s.times and id(s) not in self._ended]

        def all_resumed(status: dict[str, Any]) -> bool:
            return has_left(status) and all(
                id(s) in self._ended or s.times[-1] > fault.noticed_at for s in running
            )

        await self._until(all_resumed)
        if kind.endswith("freeze"):
            with contextlib.suppress(psutil.NoSuchProcess):  # the launcher kills a process that stays frozen
                process.resume()
        self._may_ask.set()
        return fault

    async def _until(self, holds: Callable[[dict[str, Any]], bool], or_give_up: bool = False) -> Any:
        """Polls /status until `holds` is true of it, and returns that status.

        On a timeout it raises, or with `or_give_up` returns the last status.
        """
        deadline = self._client.now() + _TIMEOUT_SECONDS
        while True:
            async with self._session.get(f"{self._server.url}/status") as response:
                status = await response.json()
            self._record.handoffs[status["router"]["pid"]] = status["handoffs"], status["handoff_failures"]
            late = self._client.now() > deadline
            if holds(status) or (late and or_give_up):
                return status
            if late:
                raise DisaggError(f"the server has not recovered in {_TIMEOUT_SECONDS} s: {status}")
            await asyncio.sleep(_POLL_SECONDS)

    def _measure(self, name: str, pid: int) -> None:
        process = psutil.Process(pid)
        self._record.footprints.setdefault(name, []).append((private_bytes(process), process.num_fds()))


def _all_present(status: dict[str, Any]) -> bool:
    """Returns whether both workers and the store are present."""
    return len(status["workers"]) == len(_WORKERS) and bool(status["stores"])


def _pids(status: dict[str, Any]) -> dict[str, int]:
    named = {worker["id"]: worker["pid"] for worker in status["workers"]}
    named |= {"store": status["stores"][0]["pid"]} if status["stores"] else {}
    return named | {"router": status["router"]["pid"], "front-end": status["frontends"][-1]["pid"]}


def held(status: dict[str, Any]) -> int:
    """Returns the total number of requests, pages, slots and leases that the server still holds."""
    kinds = "pages_in_use", "slots_in_use", "window_pages_in_use", "leases"
    return int(
        status["requests"]
        + sum(worker[kind] for worker in status["workers"] + status["stores"] for kind in kinds)
    )
