"""HTTP connections on uvicorn. A pass of the event loop stays short, however many clients send at once."""

import asyncio
import contextlib
import errno
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from disagg.api import chunked

# Longer than clients keep an idle connection, so that no client sends a request as the server closes it.
_IDLE_SECONDS = 120
_HEAD_BYTES = 64 << 10
_ACCEPTS_AT_ONCE = 128
_READS_AT_ONCE = 8
_UNREAD_BYTES = 256 << 20  # if unread replies total more, stalled clients are dropped sooner
_WATCH_SECONDS = 1.0


class _Pacer:
    """Runs a few callbacks in each pass of the event loop, and defers the rest to later passes, in order."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()
        self._made = 0

    def call(self, call: Callable[[], None]) -> None:
        self._waiting.append(call)
        self._call_some()

    def _call_some(self) -> None:
        while self._waiting and self._made < _READS_AT_ONCE:
            if not self._made:
                asyncio.get_running_loop().call_soon(self._next_pass)
            self._made += 1
            self._waiting.popleft()()

    def _next_pass(self) -> None:
        self._made = 0
        self._call_some()


class _Readers:
    """Drops a connection whose client has read nothing of its reply for `seconds`.

    While unread replies total more than `_UNREAD_BYTES`, the limit is `_WATCH_SECONDS` instead.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        # For each connection whose writing is paused: when its client last read, and the bytes then unsent.
        self.behind: dict[_Connection, tuple[float, int]] = {}

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            now, held = time.monotonic(), sum(each.reply_bytes for each in self.behind)
            for each, (since, unsent) in list(self.behind.items()):
                if (left := each.transport.get_write_buffer_size()) < unsent:
                    self.behind[each] = now, left
                elif now - since > (_WATCH_SECONDS if held > _UNREAD_BYTES else self._seconds):
                    held -= each.reply_bytes
                    each.transport.abort()


class _Connection(H11Protocol):
    """One HTTP connection, with paced parsing and a timeout for each request's head.

    It uses h11, which bounds the size of a head and, unlike httptools, keeps the body of a request that
    offers a protocol upgrade.
    """

    def __init__(self, config: uvicorn.Config, state: ServerState, pacer: _Pacer, readers: _Readers) -> None:
        super().__init__(config, state, {})
        self._pacer, self._readers = pacer, readers
        self._unparsed = b""
        self._idle: asyncio.TimerHandle | None = None

    @property
    def reply_bytes(self) -> int:
        """The bytes that this connection's reply holds in memory.

        A reply that is written in pieces records its whole size in the ASGI scope.
        """
        scope: Mapping[str, Any] = self.scope or {}
        return max(int(scope.get("reply_bytes", 0)), self.transport.get_write_buffer_size())

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._readers.behind.pop(self, None)
        self._stop_waiting()

    def handle_events(self) -> None:
        """Parses what has arrived, and puts a `ChunkedBody` into the scope of a request that it begins."""
        super().handle_events()
        if self.scope and self.scope["http_version"] == "1.1":  # HTTP/1.0 has no chunks
            scope: Any = self.scope
            scope[chunked.SCOPE_KEY] = chunked.ChunkedBody(self.transport, self.flow)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._readers.behind[self] = time.monotonic(), self.transport.get_write_buffer_size()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._readers.behind.pop(self, None)

    def data_received(self, data: bytes) -> None:
        waiting, self._unparsed = bool(self._unparsed), self._unparsed + data
        if data.startswith(b"GET /health ") and len(data) < 1024 and not waiting:
            self._parse()  # probes skip the pacer: a late answer would get a busy server restarted
        elif not waiting:
            self._pacer.call(self._parse)
        if self._unparsed:
            self.flow.pause_reading()

    def _parse(self) -> None:
        data, self._unparsed = self._unparsed, b""
        if not self.transport.is_closing():
            self.flow.resume_reading()
            before = self.cycle
            super().data_received(data)
            if self.cycle is not before:
                self._stop_waiting()
            elif not self._idle and before.response_complete:
                self._await_head()

    def _await_head(self) -> None:
        """Starts the timeout for a request's head. uvicorn times only the silence right after a response."""
        self._idle = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._idle:
            self._idle.cancel()
        self._idle = None

    def _unsupported_upgrade_warning(self) -> None:
        """Silences uvicorn's warning, since Java's client offers HTTP/2 with every request."""


class Acceptor(uvicorn.Server):
    """A uvicorn server that runs until `finishing` is done and its requests have ended.

    It leaves signals to its caller. It accepts connections itself, because libuv accepts only one in each
    pass of the event loop, which would delay a health probe when the loop is busy.
    """

    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        finishing: asyncio.Future[None],
        patience: float,
        tls: ssl.SSLContext | None,
    ) -> None:
        """`patience` is the seconds for which a client may read nothing before it is disconnected."""
        config = uvicorn.Config(
            app,
            interface="asgi3",  # uvicorn would take a bound method for an older interface
            http="h11",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_IDLE_SECONDS,
            h11_max_incomplete_event_size=_HEAD_BYTES,
        )
        super().__init__(config)
        self._listener, self._finishing, self._tls = listener, finishing, tls
        self._readers = _Readers(patience)
        self._connecting: set[asyncio.Task[None]] = set()
        self._connection = partial(_Connection, config, self.server_state, _Pacer(), self._readers)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        self._watching = asyncio.create_task(self._readers.watch())
        self._listen()
        await self._finishing
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()
        if self._connecting:
            await asyncio.wait(self._connecting, timeout=_WATCH_SECONDS)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        self._watching.cancel()

    def _listen(self) -> None:
        if not self._finishing.done():
            asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            for _ in range(_ACCEPTS_AT_ONCE):
                task = loop.create_task(self._connect(self._listener.accept()[0]))
                self._connecting.add(task)
                task.add_done_callback(self._connecting.discard)
        except OSError as error:
            if error.errno != errno.EAGAIN:  # out of file descriptors: clients wait in the kernel's backlog
                loop.remove_reader(self._listener)
                loop.call_later(0.1, self._listen)

    async def _connect(self, accepted: socket.socket) -> None:
        connecting = asyncio.get_running_loop().connect_accepted_socket(
            self._connection, accepted, ssl=self._tls
        )
        with contextlib.suppress(OSError):  # a failed TLS handshake
            await connecting
