"""Fetches a picture over HTTP, from the hosts that the operator allows."""

import asyncio
import functools
import ssl
from collections.abc import Collection
from urllib.parse import SplitResult, quote, urljoin, urlsplit

import h11

from disagg.errors import InvalidRequestError

SECONDS = 10.0  # for a whole download, with its redirects
MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_PORTS = {"http": 80, "https": 443}
_READ_BYTES = 256 << 10

_tls = functools.cache(ssl.create_default_context)


async def download(url: str, hosts: Collection[str], max_bytes: int) -> bytes:
    """Returns the file at `url`. Its host, and that of each redirect, must be among the lowercase `hosts`."""
    try:
        async with asyncio.timeout(SECONDS):
            for _ in range(MAX_REDIRECTS + 1):
                answer = await _get(_allowed(url, hosts), max_bytes)
                if isinstance(answer, bytes):
                    return answer
                url = urljoin(url, answer)
    except InvalidRequestError:
        raise
    except TimeoutError:
        raise InvalidRequestError(f"its download took over {SECONDS:g} s") from None
    except h11.ProtocolError:  # the error's text may quote what the host sent
        raise InvalidRequestError("its host's answer is cut short, or is not HTTP") from None
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"its URL cannot be fetched: {error!s:.200}") from None
    raise InvalidRequestError(f"its URL redirects more than {MAX_REDIRECTS} times")


def _allowed(url: str, hosts: Collection[str]) -> SplitResult:
    """Returns the URL's parts, or refuses it. The host that is checked here is the one connected to."""
    parts = urlsplit(url)
    if parts.scheme not in _PORTS:
        raise InvalidRequestError("its URL redirects to one that is not http or https")
    if parts.hostname not in hosts:
        raise InvalidRequestError(
            f"the server may not fetch from the host {(parts.hostname or '')[:100]!r}: send a data: URL, or "
            "start the server with --allowed-media-domains"
        )
    return parts


async def _get(url: SplitResult, max_bytes: int) -> bytes | str:
    """Returns the body at `url`, or the location to which it redirects."""
    tls = await asyncio.to_thread(_tls) if url.scheme == "https" else None
    target = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), safe="%/?&=+:;,@!$'()*[]")
    headers = {"host": url.netloc.rpartition("@")[2], "user-agent": "disagg", "connection": "close"}
    headers |= {"accept": "image/png, image/jpeg, image/webp, image/gif", "accept-encoding": "identity"}
    http = h11.Connection(h11.CLIENT)
    request = http.send(h11.Request(method="GET", target=target, headers=[*headers.items()]))
    reader, writer = await asyncio.open_connection(url.hostname, url.port or _PORTS[url.scheme], ssl=tls)
    try:
        writer.write(request + http.send(h11.EndOfMessage()))
        return await _answer(http, reader, max_bytes)
    finally:
        writer.transport.abort()


async def _answer(http: h11.Connection, reader: asyncio.StreamReader, max_bytes: int) -> bytes | str:
    body, announced = bytearray(), 0
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            http.receive_data(await reader.read(_READ_BYTES))
        elif isinstance(event, h11.Data):
            body += event.data
        elif isinstance(event, h11.Response):
            headers = dict(event.headers)
            if event.status_code in _REDIRECTS and b"location" in headers:
                return headers[b"location"].decode(errors="replace")
            if event.status_code != 200:
                raise InvalidRequestError(f"its host answered with the status {event.status_code}")
            announced = int(headers.get(b"content-length", 0))
        if max(announced, len(body)) > max_bytes:
            raise InvalidRequestError(f"its file is over the limit of {max_bytes:,} bytes")
        await asyncio.sleep(0)  # a host may send thousands of tiny chunks at once
    return bytes(body)
