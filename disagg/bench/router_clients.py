"""The clients of `disagg bench router`. They share the server's cores, so they do as little as they can.

A client takes its stream's bytes in large reads, and parses only the final usage. A general HTTP client that
wakes for each event would take as much processor time as the front end that it measures.
"""

import asyncio
import json
import random
import re
import socket
from collections.abc import Iterable
from typing import Any, Literal
from urllib.parse import urlsplit

from disagg.errors import DisaggError

Api = Literal["completions", "chat", "responses", "messages"]

# A chat template that shows tools, and names the tags that turn on the parsers of calls and of reasoning.
CHAT_TEMPLATE = (
    "Think in <think></think>, and call these in <tool_call></tool_call>: {{ tools | tojson }}\n"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
)
_PROMPT_TOKENS = 128
_ANSWER_SECONDS = 600
_READ_BYTES = 16 << 10  # the kernel wakes a client once this much has arrived, or the stream has ended
_TOKENS_OUT = re.compile(rb'"(?:completion|output)_tokens":(\d+)')
_LAST_CHUNK = b"\r\n0\r\n\r\n"


def request_for(api: Api, vocab_size: int, max_tokens: int) -> tuple[str, dict[str, Any]]:
    """Returns the path and the body of a streamed request. Its prompt is random, so no cache has seen it."""
    body: dict[str, Any] = {"stream": True, "ignore_eos": True, "temperature": 0}
    usage = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    if api == "completions":
        prompt = random.choices(range(vocab_size), k=_PROMPT_TOKENS)
        return "/v1/completions", body | usage | {"prompt": prompt, "max_tokens": max_tokens}
    messages = [{"role": "user", "content": random.randbytes(32).hex()}]
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    if api == "responses":
        body["tools"] = [{"type": "function", "name": "read", "parameters": schema, "strict": False}]
        return "/v1/responses", body | {"input": messages, "max_output_tokens": max_tokens}
    body |= {"messages": messages, "max_tokens": max_tokens}
    if api == "messages":
        return "/v1/messages", body | {"tools": [{"name": "read", "input_schema": schema}]}
    body["tools"] = [{"type": "function", "function": {"name": "read", "parameters": schema}}]
    return "/v1/chat/completions", body | usage


async def send_all(url: str, clients: int, requests: Iterable[tuple[str, dict[str, Any]]]) -> int:
    """Sends the requests, each client one after another, and returns how many tokens they received."""
    remaining = iter(requests)

    async def client() -> int:
        return sum([_tokens_in(await _post(url, path, body)) for path, body in remaining])

    return sum(await asyncio.gather(*(client() for _ in range(clients))))


class _Response(asyncio.Protocol):
    """Collects all that a server sends, until it closes the connection."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.whole: asyncio.Future[bytes] = asyncio.Future()

    def data_received(self, data: bytes) -> None:
        self._pieces.append(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.whole.cancelled():
            self.whole.set_result(b"".join(self._pieces))


async def _post(url: str, path: str, body: dict[str, Any]) -> bytes:
    """Sends a request on a new connection, and returns the raw HTTP response."""
    server, data = urlsplit(url), json.dumps(body).encode()
    assert server.hostname
    assert server.port
    head = (
        f"POST {path} HTTP/1.1\r\nhost: {server.netloc}\r\nconnection: close\r\ncontent-length: {len(data)}"
    )
    try:
        loop = asyncio.get_running_loop()
        transport, response = await loop.create_connection(_Response, server.hostname, server.port)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _READ_BYTES)
        transport.write(head.encode() + b"\r\n\r\n" + data)
        return await asyncio.wait_for(response.whole, _ANSWER_SECONDS)
    except OSError as error:
        raise DisaggError(f"a request failed: {str(error) or 'it timed out'}") from None


def _tokens_in(response: bytes) -> int:
    """Returns the output tokens that a stream's last usage reports. Raises unless the stream ended well."""
    counted = _TOKENS_OUT.search(response, max(0, response.rfind(b'"usage":')))
    failed = b'"error":{' in response
    if failed or not (counted and response.startswith(b"HTTP/1.1 200") and response.endswith(_LAST_CHUNK)):
        raise DisaggError(f"a request failed; its response ends with {response[-300:]!r}")
    return int(counted[1])
