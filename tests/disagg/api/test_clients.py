"""What real clients and proxies need of the server."""

import contextlib
import re
import socket

import pytest

from disagg.api import reply
from tests.disagg.api.served import until

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"


def test_an_offer_of_http2_is_declined_and_the_body_kept(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABkAAQCAAAA"}
    status, answer = server.ask(COMPLETE, {"prompt": "a"}, offer)
    assert (status, answer["usage"]["completion_tokens"]) == (200, 16)


@pytest.mark.parametrize("position", [1, 3])
def test_a_stream_that_waits_is_kept_alive_and_unbuffered(server, hold, monkeypatch, position):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.01)
    release = hold(server, position)
    with contextlib.closing(server.send(COMPLETE, {"prompt": "a", "stream": True})) as connection:
        response = connection.getresponse()
        assert (response.status, response.getheader("x-accel-buffering")) == (200, "no")
        early = list(iter(response.readline, b": keep-alive\n"))
        release.set()
        assert (b"".join(early) + response.read()).count(b"data: {") == 16


def test_with_no_worker_a_stream_keeps_its_status_for_the_error(serve, monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.01)
    server = serve(worker_wait=0.3)
    server.worker.stop()
    until(lambda: not server.frontend.healthy)
    assert server.ask(COMPLETE, {"prompt": "a", "stream": True})[0] == 503


@pytest.mark.parametrize("words", [3000, 100_000])
def test_an_overlong_chat_has_openais_code_and_words(server, words):
    status, answer = server.ask(CHAT, {"messages": [{"role": "user", "content": "word " * words}]})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    langchain, litellm = "prompt is too long", "This model's maximum context length is 2048 tokens"
    assert re.search(f"{langchain}.*{litellm}", answer["error"]["message"])


def test_an_answer_that_cannot_fit_is_blamed_on_max_tokens(server):
    status, answer = server.ask(COMPLETE, {"prompt": [5] * 21, "max_tokens": 2028})
    message = answer["error"]["message"]
    assert status == 400
    assert answer["error"]["code"] == "context_length_exceeded"
    assert message.startswith("max_tokens is too large: it is 2028, and only 2027 tokens fit")
    assert "This model's maximum context length is 2048 tokens" in message


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True


@pytest.mark.skipif(not has_ipv6(), reason="this host has no IPv6")
def test_the_ipv6_wildcard_takes_both_families(serve):
    server = serve(host="::")
    for host in ("127.0.0.1", "::1"):
        with socket.create_connection((host, server.port)) as sock:
            sock.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
            assert sock.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_index_the_text(server, tokenizer, as_ids):
    prompt = "猫🙂 is a cat"
    body = {"prompt": tokenizer.encode(prompt) if as_ids else prompt, "echo": True, "logprobs": 0}
    [choice] = server.ask(COMPLETE, body | {"max_tokens": len(server.worker.answer)})[1]["choices"]
    offsets = dict(zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True))
    assert (offsets[" cat"], offsets[" world"]) == (7, choice["text"].index(" world"))
