"""Relays a request's generations to its client, and cancels them however the response ends.

However large a reply is, it is formatted and written in small pieces, one in each pass of the event loop.
Each prompt has a task for that, but a stream's usual token needs none: see `Reply._write_at_once`.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from disagg.api import chunked
from disagg.api.errors import Failure, report
from disagg.api.generation import Update
from disagg.api.reply_budget import ReplyBudget
from disagg.api.trail import Trail

KEEP_ALIVE_SECONDS = 10.0  # a stream is silent for less than twice this
ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's and Anthropic's
VERSION_HEADER = "x-weight-version"
_MAX_HEADER_BYTES = 1024  # proxies and clients refuse long headers
TOKENS_AT_ONCE = 64  # with 20 logprobs each, formatting them takes a few milliseconds
_BYTES_AT_ONCE = 256 << 10
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # otherwise nginx buffers the stream, which delays tokens
}


class Submitted(NamedTuple):
    """A request whose prompts have been submitted, with what its `Reply` needs from the front end."""

    trail: Trail
    model: str
    serving: Callable[[], bool]  # returns whether any worker is serving
    budget: ReplyBudget


class Reply(ABC):
    """The base of the ASGI responses that carry generated tokens.

    The status line is not sent before the first token, so an early failure gets its own HTTP status. But a
    stream that waits long begins with a keep-alive comment, provided that a worker is serving.
    """

    def __init__(self, submitted: Submitted, stream: bool) -> None:
        self._trail, self._model, self._serving, self._budget = submitted
        self._name, self._generations = self._trail.name, self._trail.generations
        self._streamed = stream
        self._writing = asyncio.Lock()  # lets one prompt's task write at a time
        self._started = self._wrote = False

    @abstractmethod
    async def _read(self, prompt: int) -> None:
        """Reads one prompt's generation to its end. If streaming, writes its events under `_writing`."""

    @abstractmethod
    def _events(self, prompt: int, updates: list[Update]) -> list[bytes]:
        """Takes the next updates of one prompt, and returns the stream's events for them."""

    @abstractmethod
    def _ending(self) -> Iterable[bytes]:
        """Returns a stream's last events, or the whole reply if it is not streamed."""

    @abstractmethod
    def _failure_event(self, failure: Failure) -> bytes: ...

    @abstractmethod
    def _tokens_out(self) -> int: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        self._body: chunked.ChunkedBody | None = scope.get(chunked.SCOPE_KEY)
        try:
            await self._respond(scope, receive)
        finally:
            self._budget.release(self)

    async def _respond(self, scope: Scope, receive: Receive) -> None:
        try:
            await self._relay(receive)
        except Exception as error:
            if not self._started:
                raise
            self._trail.failure = failure = report(error, self._name)
            await self._write(self._failure_event(failure), last=True)
            return
        finally:
            self._trail.tokens_out = self._tokens_out()
        pieces = list(self._ending())
        if not self._streamed:
            size = scope["reply_bytes"] = sum(map(len, pieces))
            self._budget.check_size(size)
            await self._start({"content-type": "application/json", "content-length": size})
        await self._write_pieces(pieces, last=True)

    async def _relay(self, receive: Receive) -> None:
        """Runs `_read` for every prompt, until all have ended, one fails or the client leaves."""
        readers = [asyncio.create_task(self._read(prompt)) for prompt in range(len(self._generations))]
        watcher = asyncio.create_task(_until_disconnected(receive))
        try:
            running = set(readers)
            while running:
                ended, _ = await asyncio.wait(
                    [*running, watcher], timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                running -= ended
                for task in ended:
                    task.result()
                if not ended and self._streamed:
                    await self._keep_alive()
        finally:
            for generation in self._generations:
                generation.cancel()
                generation.shortcut = None  # the shortcut refers back to this reply, which makes a cycle
            for task in (*readers, watcher):
                task.cancel()
            await asyncio.gather(*readers, watcher, return_exceptions=True)

    def _open_shortcut(self, prompt: int) -> None:
        """Lets a prompt's later updates skip its task. Call it once the stream's head has been sent."""
        if self._body:
            self._generations[prompt].shortcut = partial(self._write_at_once, self._body, prompt)

    def _write_at_once(self, body: chunked.ChunkedBody, prompt: int, updates: list[Update]) -> bool:
        """Writes the events of a few updates, if that needs no wait, and returns whether it did."""
        if len(updates) > TOKENS_AT_ONCE or self._writing.locked() or not body.writable():
            return False
        if events := self._events(prompt, updates):
            body.write(b"".join(events))
            self._wrote = True
        return True

    async def _keep_alive(self) -> None:
        if not (self._wrote or self._writing.locked()) and (self._started or self._serving()):
            async with self._writing:
                await self._write(b": keep-alive\n\n")
        self._wrote = False

    def _versions(self) -> list[str]:
        """Returns the versions of the weights that have drawn any of the reply's tokens so far."""
        samples = (starts for each in self._generations for starts in each.versions.values())
        return list(dict.fromkeys(version for starts in samples for version, _ in starts))

    async def _start(self, headers: dict[str, Any]) -> None:
        self._started = True
        named = headers | dict.fromkeys(ID_HEADERS, self._name)
        if versions := self._versions():
            named[VERSION_HEADER] = _version_header(versions)
        encoded = [(name.encode(), str(value).encode()) for name, value in named.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": encoded})

    async def _write(self, data: bytes, last: bool = False) -> None:
        if not self._started:
            await self._start(_STREAM_HEADERS)
        self._wrote = True
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _write_pieces(self, pieces: Iterable[bytes], last: bool = False) -> None:
        data = bytearray()
        for piece in pieces:
            data += piece
            if len(data) >= _BYTES_AT_ONCE:
                await self._write(bytes(data))
                data.clear()
                await asyncio.sleep(0)
        await self._write(bytes(data), last)


def _version_header(versions: list[str]) -> str:
    """Returns the versions for a header, percent-encoded. The oldest are left out if not all fit."""
    *earlier, header = (quote(version, safe=":/@") for version in versions)
    while earlier and len(earlier[-1]) + len(header) < _MAX_HEADER_BYTES:
        header = f"{earlier.pop()},{header}"
    return header


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect
