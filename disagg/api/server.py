"""A front end's life on a listening socket."""

import asyncio
import contextlib
import logging
import os
import socket
from pathlib import Path

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from disagg.api.access import across_origins, tls_context
from disagg.api.app import Api
from disagg.api.connections import Acceptor
from disagg.api.frontend import FrontEnd
from disagg.options import FrontEndSpec
from disagg.process import first_of
from disagg.protocol.frontend import Attach, frontend_name
from disagg.router.client import RouterClient

_JOIN_SECONDS = 2.0  # until then connections wait, so that they meet the server's real limits
_LAST_WORDS_SECONDS = 0.5  # in which requests that were ended tell their clients so

log = logging.getLogger(__name__)


class HttpServer:
    """Make it on a running loop."""

    def __init__(self, spec: FrontEndSpec) -> None:
        options, pid = spec.options, os.getpid()
        hello = Attach(frontend_name(socket.gethostname(), pid), spec.model, pid)
        self._timeout, self._patience = options.shutdown_timeout, options.body_timeout
        self._client = RouterClient(spec.router, spec.key, hello, options.worker_wait)
        self.frontend = FrontEnd(Path(spec.folder), self._client, options)
        self.app = Api(self.frontend, options, spec.keys)
        self._outermost, self._tls = across_origins(self.app, options), tls_context(options)
        self._linger, self._leaving = spec.linger, False
        self._finishing: asyncio.Future[None] = asyncio.Future()
        self._ending: asyncio.Future[None] = asyncio.Future()

    def leave(self) -> None:
        """Serve for `linger` seconds more, in which a load balancer turns away, and then `finish`."""
        if not self._linger:
            self.finish()
        elif not self._leaving:
            self._leaving = True
            asyncio.get_running_loop().call_later(self._linger, self.finish)
            log.info("accepting connections for %g s more; signal again to end now", self._linger)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The app. While it is leaving, `/health` fails and each reply tells its client to connect anew."""

        async def send_closing(message: Message) -> None:
            if self._leaving and message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
            await send(message)

        app = Response(status_code=503) if self._leaving and scope["path"] == "/health" else self._outermost
        await app(scope, receive, send_closing)

    def finish(self) -> None:
        """Accept nothing more, and give accepted requests `shutdown_timeout` seconds."""
        if not self._finishing.done():
            self._finishing.set_result(None)
            asyncio.get_running_loop().call_later(self._timeout, self.end)
            if running := len(self._client.session.requests):
                log.info("finishing %d running requests; signal again to end them", running)

    def end(self) -> None:
        if not self._ending.done():
            self._ending.set_result(None)
            self.finish()

    async def serve(self, sock: socket.socket) -> None:
        """Raises if the router refuses this front end. Clients that still dawdle are left to the exit."""
        with contextlib.closing(self._client):
            http = asyncio.create_task(self._serve_http(sock))
            await first_of(http, self._ending, self._client.ended)
            error = self._client.ended.result() if self._client.ended.done() else None
        self.finish()
        if (await asyncio.wait([http], timeout=_LAST_WORDS_SECONDS))[0]:
            http.result()
        self.app.close()
        if error:
            raise error

    async def _serve_http(self, sock: socket.socket) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_JOIN_SECONDS):
                while not (self._client.session.joined or self._finishing.done()):
                    await asyncio.sleep(0.005)
        app = self._answer if self._linger else self._outermost
        self.acceptor = Acceptor(app, sock, self._finishing, self._patience, self._tls)
        await self.acceptor.serve([])
