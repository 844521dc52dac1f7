"""One client must not hurt another: what is refused before any work, and what is served within a bound."""

import contextlib
import http.client
import json
import socket
import sys
import threading

import pytest
from uvicorn.protocols.http.h11_impl import H11Protocol

from disagg.api import connections, generation, intake, limits
from disagg.api.openai.formats import TOKENS_AT_ONCE, CompletionFormat
from disagg.protocol.sampling_params import SamplingParams
from disagg.text import TextStream
from tests.disagg.api.served import until

COMPLETE = "/v1/completions"
ECHO = {"echo": True, "logprobs": 20, "max_tokens": 1}
EVERY_TOKEN = dict.fromkeys(range(49152), 1)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": ["a"] * 64, "logit_bias": EVERY_TOKEN}, "entries of logit_bias"),
        ({"prompt": ["a"] * 33, "n": 128}, "4096 samples"),
        ({"prompt": [5] * 2000, "n": 128, "stream": True} | ECHO, "--max-reply-bytes"),
        ({"prompt": "a", "n": 128, "max_tokens": 2000, "logprobs": 20}, "--max-reply-bytes"),
    ],
    ids=["biases", "samples", "echo", "logprobs"],
)
def test_a_product_that_is_too_large_is_refused_before_any_work(server, body, cause):
    status, answer = server.ask(COMPLETE, body)
    assert (status, server.submitted) == (400, [])
    assert cause in answer["error"]["message"]


def test_each_factor_alone_is_served(server):
    for body in (
        {"logit_bias": EVERY_TOKEN},
        {"n": 128},
        {"prompt": ["a"] * 256},
        {"prompt": [5] * 2000} | ECHO,
    ):
        assert server.ask(COMPLETE, {"prompt": "a", "max_tokens": 2} | body)[0] == 200


def test_an_answer_without_a_limit_gets_the_one_that_fits_the_reply(serve):
    server = serve(max_reply_bytes=2 * 30 * limits.TOKEN_BYTES)
    _, answer = server.ask("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "n": 2})
    assert answer["usage"]["completion_tokens"] == 60


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_echo_is_formatted_once_in_small_blocks_with_others_served_between(serve, monkeypatch, stream):
    server, sizes, turns, logprobs = serve(max_model_len=8192), [], [], CompletionFormat._logprobs

    def counted(form, choices, offsets):
        sizes.append(len(choices))
        turns.append(0)
        server._loop.call_soon(turns.clear)
        assert len(turns) <= 2, "the event loop had no turn"
        return logprobs(form, choices, offsets)

    monkeypatch.setattr(CompletionFormat, "_logprobs", counted)
    status, answer = server.ask(COMPLETE, {"prompt": [5] * 8000, "n": 3, "stream": stream} | ECHO)
    choices = [event["choices"][0] for event in answer] if stream else answer["choices"]
    assert (status, [len(choice["logprobs"]["tokens"]) for choice in choices]) == (200, [8001] * 3)
    assert (sum(sizes), max(sizes)) == (8003, TOKENS_AT_ONCE)


@pytest.mark.parametrize("path", [COMPLETE, "/tokenize"])
def test_a_huge_text_is_refused_after_a_small_part_is_tokenized(server, monkeypatch, path):
    tokenizer, seen = server.frontend.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, special: seen.append(len(text)) or encode(text, special)
    )
    monkeypatch.setattr(limits, "MAX_TOKENIZED", 4096)
    status, answer = server.ask(path, {"prompt": "word " * 800_000})
    assert (status, answer["error"]["param"]) == (400, "prompt")
    assert sum(seen) < 40_000


def test_the_work_of_stop_strings_is_linear_in_the_answer(tokenizer):
    def calls(length):
        stops = ["a" * (length - 2) + f"{number:02}" for number in range(64)]
        stream, count = TextStream(tokenizer, [5], SamplingParams(stop=stops)), []
        [letter] = tokenizer.encode("a")
        sys.setprofile(lambda *_: count.append(0))
        try:
            text = "".join([stream.push(letter, None) for _ in range(2 * length)])
        finally:
            sys.setprofile(None)
        assert len(text) == length + 2  # the rest may yet be a stop string
        return len(count)

    assert calls(1000) < 11 * calls(100)


def half_send(server, size):
    sock = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    sock.sendall(f"POST {COMPLETE} HTTP/1.1\r\nHost: x\r\nContent-Length: {2 * size}\r\n\r\n".encode())
    sock.sendall(b" " * size)
    return sock


def test_a_body_that_does_not_arrive_in_time_gets_a_408_and_is_freed(serve):
    server = serve(body_timeout=0.05)
    with half_send(server, 1000) as sock, sock.makefile("rb") as reply:
        assert reply.read().startswith(b"HTTP/1.1 408")  # and the connection is closed
    assert server.http.app.intake.held == 0


def test_half_sent_bodies_hold_a_bounded_sum_and_keep_nobody_out(server, monkeypatch):
    reader, peaks = server.http.app.intake, []
    make_room = reader._make_room
    monkeypatch.setattr(reader, "_make_room", lambda: (make_room(), peaks.append(reader.held)))
    with contextlib.ExitStack() as stack:
        socks = [stack.enter_context(half_send(server, 2 << 20)) for _ in range(48)]
        assert socks[0].recv(12) == b"HTTP/1.1 429"
        assert server.ask(COMPLETE, json.dumps({"prompt": "a"}) + " " * (3 << 20))[0] == 200
        assert 60 << 20 < max(peaks) <= intake.BODIES_IN_FLIGHT * (4 << 20)
    until(lambda: reader.held == 0)


@pytest.mark.parametrize(("bound", "value"), [("MAX_UNREAD_TOKENS", 4), ("MAX_UNREAD_ENTRIES", 4 * 16 * 3)])
def test_a_slow_readers_request_is_paused_and_then_goes_on_where_it_was(serve, monkeypatch, bound, value):
    monkeypatch.setattr(generation, bound, value)
    server, n, length = serve(), 16, 1500
    body = {"prompt": "a", "n": n, "max_tokens": length, "logprobs": 2, "return_token_ids": True}
    stalled = threading.Event()
    pause = H11Protocol.pause_writing
    monkeypatch.setattr(H11Protocol, "pause_writing", lambda protocol: (pause(protocol), stalled.set()))
    with contextlib.closing(server.send(COMPLETE, body | {"stream": True})) as connection:
        until(stalled.is_set)
        server.until_nothing_is_held()
        assert server.dispatcher.counters.generated_tokens < n * length
        events = connection.getresponse().read().split(b"\n\n")[:-2]
    tokens = [[] for _ in range(n)]
    for event in events:
        [choice] = json.loads(event[6:])["choices"]
        tokens[choice["index"]] += choice["token_ids"]
    assert tokens == [(server.worker.answer * length)[:length]] * n


def test_a_burst_is_parsed_a_few_requests_a_turn_and_a_probe_does_not_wait_for_it(server, monkeypatch):
    parsed, this_turn, most, parse = [], [], [], H11Protocol.data_received

    def counted(protocol, data):
        parsed.append(data[:3])
        this_turn.append(0)
        most.append(len(this_turn))
        server._loop.call_soon(this_turn.clear)
        parse(protocol, data)

    monkeypatch.setattr(H11Protocol, "data_received", counted)
    with contextlib.ExitStack() as stack:
        socks = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(101)
        ]
        sent, stalled = threading.Event(), threading.Event()
        server._loop.call_soon_threadsafe(lambda: (stalled.set(), sent.wait()))
        stalled.wait()
        for sock in socks[:100]:
            sock.sendall(b"PUT / HTTP/1.1\r\nHost: x\r\n\r\n")
        socks[100].sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        sent.set()
        assert [sock.recv(12)[-3:] for sock in socks] == [b"404"] * 100 + [b"200"]
    assert (max(most) < 20, parsed.index(b"GET") < 50) == (True, True)


def unread(server, body):
    return contextlib.closing(server.send(COMPLETE, body))


def test_a_stream_that_is_not_read_gives_its_place_to_a_new_request(serve, monkeypatch):
    monkeypatch.setattr(generation, "MAX_UNREAD_TOKENS", 4)
    server = serve(max_requests=1)
    with unread(server, {"prompt": "a", "n": 32, "max_tokens": 2000, "logprobs": 2, "stream": True}) as first:
        until(lambda: server.http.acceptor._readers.behind)
        until(lambda: server.ask(COMPLETE, {"prompt": "a"})[0] == 200)
        assert b"was not being read" in first.getresponse().read()[-300:]


@pytest.mark.parametrize("bound", ["seconds", "bytes"])
def test_a_reply_that_is_not_read_is_dropped(serve, monkeypatch, bound):
    monkeypatch.setattr(connections, "_WATCH_SECONDS", 0.02)
    monkeypatch.setattr(connections, "_UNREAD_BYTES", 1 << (20 if bound == "bytes" else 40))
    server = serve(body_timeout=0.1 if bound == "seconds" else 600)
    with unread(
        server, {"prompt": [5] * 2000, "n": 64} | ECHO | {"logprobs": 2, "return_tokens_as_token_ids": True}
    ) as first:
        response = first.getresponse()
        until(lambda: not server.http.acceptor.server_state.connections)
        with pytest.raises((ConnectionError, http.client.IncompleteRead)):
            response.read()


def test_a_head_that_trickles_in_has_one_deadline(serve, monkeypatch):
    monkeypatch.setattr(connections, "_IDLE_SECONDS", 0.2)
    with socket.create_connection(("127.0.0.1", serve().port)) as sock:
        sock.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert sock.recv(999).startswith(b"HTTP/1.1 200")
        sock.sendall(b"GET /")
        with pytest.raises(ConnectionError):
            until(lambda: sock.sendall(b"a"))


def test_too_many_tokens_to_detokenize_are_refused(server):
    assert server.ask("/detokenize", {"tokens": [5] * (limits.MAX_TOKENIZED + 1)})[0] == 400
