"""Sends a load. This code runs in a process of its own, so that sending delays no measurement."""

import asyncio
import contextlib
import json
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import uvloop

from disagg.bench.serve.client import open_session
from disagg.process import raise_file_limit

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
UNANSWERED = {"cut", "failed", "late", "500", "503"}  # outcomes that are neither an answer nor a refusal

_STALL_SECONDS = 3.0
_TIMEOUT_SECONDS = 60.0

Json = dict[str, Any]


@dataclass(frozen=True)
class Load:
    """The request bodies to send at once, and how their clients behave."""

    body: Json | list[Json]
    clients: int = 1  # the number of clients that send each body
    path: str = COMPLETIONS
    sent_share: float = 1.0  # the share of its body that a client sends; below 1, the client then stalls
    reads: bool = True  # whether a client reads its reply
    hangs_up_after: float | None = None  # in seconds; if None, a client waits for its whole answer


class Sent(NamedTuple):
    """The result of sending a load."""

    outcomes: Counter[str]  # how many clients got each outcome
    seconds: float
    label: str = ""  # a description of the request, if the search chose it


def send(url: str, load: Load) -> Sent:
    """Runs all of a load's clients at once, until each has an outcome."""
    raise_file_limit()
    bodies = load.body if isinstance(load.body, list) else [load.body]
    encoded = [json.dumps(body, separators=(",", ":")).encode() for body in bodies]

    async def run() -> Counter[str]:
        async with open_session(None) as session:
            clients = (
                _ask(session, url, load, data)
                if load.reads and load.sent_share == 1
                else _stall(url, load, data)
                for data in encoded * load.clients
            )
            return Counter(await asyncio.gather(*clients))

    began = time.perf_counter()
    return Sent(uvloop.run(run()), time.perf_counter() - began)


async def _ask(session: aiohttp.ClientSession, url: str, load: Load, data: bytes) -> str:
    """Sends one request, reads its reply, and returns the outcome.

    That is an HTTP status, or "cut" (the connection failed), "left" (the client hung up as planned), "late"
    (a timeout) or "failed" (a server error within a stream).
    """
    try:
        async with (
            asyncio.timeout(load.hangs_up_after or _TIMEOUT_SECONDS),
            session.post(url + load.path, data=aiohttp.BytesPayload(data)) as response,
        ):
            tail = b""
            async for block in response.content.iter_any():
                tail = (tail + block[-2048:])[-2048:]
    except aiohttp.ClientError:
        return "cut"
    except TimeoutError:
        return "left" if load.hangs_up_after else "late"
    if error := tail.partition(b'data: {"error"')[2]:  # an error event, after the stream's status of 200
        return "400" if b"invalid_request_error" in error else "failed"
    return str(response.status)


async def _stall(url: str, load: Load, data: bytes) -> str:
    """Sends `sent_share` of a request's body, reads nothing, and hangs up a few seconds later."""
    address = urlsplit(url)
    _, writer = await asyncio.open_connection(address.hostname, address.port)
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        writer.write(f"POST {load.path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n".encode())
        writer.write(memoryview(data)[: int(len(data) * load.sent_share)])
        await writer.drain()
        await asyncio.sleep(_STALL_SECONDS)
    return "left"
