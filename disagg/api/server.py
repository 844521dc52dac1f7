"""Runs a front end on a listening socket, from joining the router to shutting down."""

import asyncio
import contextlib
import logging
import os
import socket

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from disagg.api.access import across_origins, tls_context
from disagg.api.app import Api
from disagg.api.connections import Acceptor
from disagg.api.frontend import FrontEnd
from disagg.checkpoint import hub
from disagg.process import first_of
from disagg.protocol.frontend import Attach, frontend_name
from disagg.router.client import RouterClient
from disagg.settings.specs import FrontEndSpec

# Connections wait up to this long for the front end to join the router, so that their requests are checked
# against the server's real limits.
_JOIN_SECONDS = 2.0
_LAST_WORDS_SECONDS = 0.5  # time for the requests aborted at shutdown to tell their clients

log = logging.getLogger(__name__)


class HttpServer:
    """A front end with its HTTP server and its router client. It must be created on a running event loop."""

    def __init__(self, spec: FrontEndSpec) -> None:
        options, pid = spec.options, os.getpid()
        hello = Attach(frontend_name(socket.gethostname(), pid), spec.model, pid)
        self._timeout, self._patience = options.shutdown_timeout, options.body_timeout
        self._client = RouterClient(
            spec.router, spec.key, hello, options.worker_wait, advertise=spec.advertise
        )
        self.frontend = FrontEnd(hub.resolve(spec.folder, None, spec.files), self._client, options)
        if pictures := self.frontend.pictures:
            pictures.library.sandbox.start()  # so that the first picture does not wait for Pillow's import
        self.app = Api(self.frontend, options, spec.keys)
        self._outermost, self._tls = across_origins(self.app, options), tls_context(options)
        self._linger, self._leaving = spec.linger, False
        self._finishing: asyncio.Future[None] = asyncio.Future()
        self._ending: asyncio.Future[None] = asyncio.Future()

    def leave(self) -> None:
        """Serves for `linger` more seconds, while a load balancer stops routing here, then calls `finish`."""
        if not self._linger:
            self.finish()
        elif not self._leaving:
            self._leaving = True
            asyncio.get_running_loop().call_later(self._linger, self.finish)
            log.info("accepting connections for %g s more; signal again to end now", self._linger)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Calls the app. After `leave`, `/health` fails and every response has `connection: close`."""

        async def send_closing(message: Message) -> None:
            if self._leaving and message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
            await send(message)

        app = Response(status_code=503) if self._leaving and scope["path"] == "/health" else self._outermost
        await app(scope, receive, send_closing)

    def finish(self) -> None:
        """Stops accepting connections, and gives running requests `shutdown_timeout` seconds to finish."""
        if not self._finishing.done():
            self._finishing.set_result(None)
            asyncio.get_running_loop().call_later(self._timeout, self.end)
            if running := len(self._client.session.requests):
                log.info("finishing %d running requests; signal again to end them", running)

    def end(self) -> None:
        """Shuts down now, aborting the running requests."""
        if not self._ending.done():
            self._ending.set_result(None)
            self.finish()

    async def serve(self, sock: socket.socket) -> None:
        """Serves on `sock` until shutdown. Raises if the router refuses this front end.

        Connections that are still open at the end are left for the process's exit to close.
        """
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
