"""A stream's usual token is written from a template, straight to the connection. No client can tell."""

import contextlib
import json
import re
import socket
import time

import anthropic
import openai
import pytest
from uvicorn.protocols.http.h11_impl import RequestResponseCycle

from disagg.api.chunked import ChunkedBody
from disagg.api.openai.formats import Format
from tests.disagg.api.served import until
from tests.disagg.api.test_agents import CALLING, HI, TOOLS, agent, connect, say  # noqa: F401

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
AWKWARD = 'A 100%s "%b" %% \\n\n\n\r\t\x00\x1f\x7f\u2028 data: é 🦩 </b>.'
COUNTING = {"include_usage": True, "continuous_usage_stats": True}


def events_of(server, path, body):
    """The stream's events as bytes, without the values that differ between requests."""
    headers = {"x-request-id": "same", "x-api-key": "key"}
    with contextlib.closing(server.send(path, body | {"stream": True}, headers)) as connection:
        data = connection.getresponse().read()
    return re.sub(rb'"created":\d+|"call_\w+"', b"", data).split(b"\n\n")


def assert_templates_change_no_byte(server, monkeypatch, path, body):
    templated = events_of(server, path, body)
    monkeypatch.setattr(Format, "only_deltas", property(lambda _: False, lambda *_: None), raising=False)
    assert len(templated) > 20
    assert sorted(templated) == sorted(events_of(server, path, body | {"cache_salt": "no hit"}))


@pytest.mark.parametrize("options", [{}, COUNTING])
@pytest.mark.parametrize("echo", [False, True])
def test_templates_change_no_byte_of_completions(serve, monkeypatch, options, echo):
    server = serve(served_model_name='100%s"%b')
    say(server, AWKWARD)
    body = {"prompt": ["a", "b c"], "n": 2, "max_tokens": 99, "echo": echo, "stream_options": options}
    assert_templates_change_no_byte(server, monkeypatch, COMPLETE, body)


@pytest.mark.parametrize("options", [{}, COUNTING])
def test_templates_change_no_byte_of_a_chat_with_reasoning_and_a_call(agent, monkeypatch, options):  # noqa: F811
    say(agent, AWKWARD + CALLING.replace("São Paulo", AWKWARD))
    body = {"messages": HI, "tools": TOOLS, "n": 2, "stream_options": options}
    assert_templates_change_no_byte(agent, monkeypatch, CHAT, body)


def test_awkward_text_reaches_anthropics_client(agent):  # noqa: F811
    say(agent, f"{AWKWARD}</think>{AWKWARD}")
    with (
        connect(anthropic, agent) as client,
        client.messages.stream(model="tiny", messages=HI, max_tokens=200) as stream,
    ):
        thinking, text = stream.get_final_message().content
    assert thinking.thinking == AWKWARD
    assert text.text == AWKWARD


def test_awkward_text_reaches_openais_client_in_numbered_events(agent):  # noqa: F811
    say(agent, f"{AWKWARD}</think>{AWKWARD}")
    with connect(openai, agent) as client:
        events = list(client.responses.create(model="tiny", input="Hi", stream=True))
    assert "".join(each.delta for each in events if each.type == "response.reasoning_text.delta") == AWKWARD
    assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == AWKWARD
    assert [each.sequence_number for each in events] == list(range(len(events)))


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
def test_only_a_streams_ends_go_through_asgi(server, monkeypatch, path):
    sent, send = [], RequestResponseCycle.send
    monkeypatch.setattr(RequestResponseCycle, "send", lambda *both: sent.append(both) or send(*both))
    server.worker.answer = server.frontend.tokenizer.encode(" word")
    server.worker.before_token = lambda count: time.sleep(0.001)
    body = (
        {"input": HI, "max_output_tokens": 60} if "responses" in path else {"messages": HI, "max_tokens": 60}
    )
    assert len(events_of(server, path, body)) > 60
    assert len(sent) <= 4  # the head, the first tokens, the last tokens and the ending


def test_no_token_waits_for_the_next(server, hold):
    hold(server, 6)
    with contextlib.closing(server.send(COMPLETE, {"prompt": "a", "stream": True})) as connection:
        response = connection.getresponse()
        lines = [response.readline() for _ in range(2 * 5)]
    assert b"".join(lines).count(b"data: {") == 5


def test_nothing_is_written_to_a_client_that_is_behind(server, hold, monkeypatch):
    """Otherwise a client that reads slowly would have its whole answer buffered, and never be paused."""
    release, written, write = hold(server, 6), [], ChunkedBody.write
    with contextlib.closing(server.send(COMPLETE, {"prompt": "a", "stream": True})) as connection:
        response = connection.getresponse()
        for _ in range(2 * 5):
            response.readline()
        [protocol] = server.http.acceptor.server_state.connections
        server._loop.call_soon_threadsafe(protocol.pause_writing)
        until(lambda: protocol.flow.write_paused)
        monkeypatch.setattr(ChunkedBody, "write", lambda *both: written.append(both) or write(*both))
        server.worker.before_token = lambda count: time.sleep(0.005)
        release.set()
        until(lambda: not server.frontend.client.session.requests)
        assert written == []
        server._loop.call_soon_threadsafe(protocol.resume_writing)
        assert response.read().count(b"data: {") == 16 - 5


def test_a_client_of_http_1_0_gets_no_chunk_sizes(server):
    server.worker.before_token = lambda count: time.sleep(0.001)
    body = json.dumps({"prompt": "a", "stream": True})
    with (
        socket.create_connection(("127.0.0.1", server.port), timeout=30) as sock,
        sock.makefile("rb") as file,
    ):
        sock.sendall(f"POST {COMPLETE} HTTP/1.0\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        _, _, stream = file.read().partition(b"\r\n\r\n")
    assert re.fullmatch(rb"(data: \{.*\}\n\n){16}data: \[DONE\]\n\n", stream)


def test_a_connection_serves_another_stream_after_one(server):
    server.worker.before_token = lambda count: time.sleep(0.001)
    body = {"prompt": "a", "stream": True}
    with contextlib.closing(server.send(COMPLETE, body)) as connection:
        connection.getresponse().read()
        first_socket = connection.sock
        connection.request("POST", COMPLETE, json.dumps(body))
        assert connection.getresponse().read().count(b"data: {") == 16
        assert connection.sock is first_socket
