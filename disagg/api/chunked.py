"""Writes a stream's body straight to its connection, which costs a token far less than ASGI's `send`."""

import asyncio

from uvicorn.protocols.http.flow_control import FlowControl

SCOPE_KEY = "chunked_body"  # a request's ASGI scope has a `ChunkedBody` here, if its connection allows one


class ChunkedBody:
    """The body of an HTTP/1.1 response with no content length. Its head and its end must go through `send`.

    Writes may be mixed with those of `send`, because h11 keeps no state between a body's chunks.
    """

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self._transport, self._flow = transport, flow

    def writable(self) -> bool:
        """Returns whether the client is still connected, and is not behind with its reading."""
        return not (self._flow.write_paused or self._transport.is_closing())

    def write(self, data: bytes) -> None:
        """Writes one chunk. `data` must not be empty, since an empty chunk ends the body."""
        self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
