"""Bad requests, failures, and clients that leave or dawdle."""

import asyncio
import json
import logging
import socket
import subprocess
import sys
import threading

import pytest

from disagg.api import bind
from disagg.errors import DisaggError, UnavailableError
from tests.disagg.api.fake import until

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
REFUSED = [
    *(
        (COMPLETE, "prompt", value)
        for value in (None, "", [], [1, "a"], [1.5], [True], ["a"] * 257, ["a", ""])
    ),
    *((COMPLETE, "n", value) for value in (0, 129, 1.5)),
    *((COMPLETE, "stop", value) for value in ([""], ["a"] * 65, "a" * 1025, 5)),
    (COMPLETE, "best_of", 2),
    (COMPLETE, "suffix", "x"),
    (COMPLETE, "temprature", 0),
    (COMPLETE, "temperature", -1),
    (COMPLETE, "top_p", "high"),
    (COMPLETE, "max_tokens", 0),
    (COMPLETE, "min_tokens", 17),
    (COMPLETE, "seed", 2**64),
    (COMPLETE, "logprobs", 21),
    (COMPLETE, "logit_bias", {"cat": 1}),
    *(
        (CHAT, "messages", value)
        for value in ([], IMAGE, [{"content": "x"}], [{"role": "user", "content": [1]}])
    ),
    (CHAT, "tools", [{"type": "function"}]),
    (CHAT, "response_format", {"type": "json_object"}),
    (CHAT, "echo", True),
    (CHAT, "top_logprobs", 2),
    (CHAT, "max_completion_tokens", 0),
    (CHAT, "continue_final_message", True),
    (CHAT, "chat_template_kwargs", {"messages": []}),
    *(("/detokenize", "tokens", value) for value in ([-1], [49152], "a")),
    ("/workers/decode-0/role", "role", "both"),
]


def test_a_bad_field_gets_a_400_that_names_it(server):
    for path, field, value in REFUSED:
        valid = {COMPLETE: {"prompt": "a"}, CHAT: {"messages": HI}}.get(path, {})
        status, body = server.ask(path, valid | {field: value})
        assert status == 400, (field, value)
        assert (body["error"]["param"], body["error"]["type"]) == (field, "invalid_request_error")
        assert field in body["error"]["message"]
    assert not server.router.generations


def test_other_errors_have_the_same_shape(serve):
    server = serve(max_body_bytes=100)
    for expected, path, body in [
        (404, "/v1/embeddings", {}),
        (404, "/v1/models/other", None),
        (404, COMPLETE, {"model": "other", "prompt": "a"}),
        (405, COMPLETE, None),
        (400, COMPLETE, b'{"prompt": '),
        (400, COMPLETE, b"[]"),
        (400, COMPLETE, b'{"prompt": "\\ud800"}'),
        (400, COMPLETE, b'{"prompt": "a", "temperature": NaN}'),
        (400, "/workers/nobody/drain", {}),
        (413, COMPLETE, {"prompt": "a" * 100}),
        (413, COMPLETE, iter([b" " * 60] * 2)),  # chunked, so with no length to go by
    ]:
        status, answer = server.ask(path, body)
        assert (status, answer["error"]["code"]) == (expected, expected)
        assert answer["error"].keys() == {"message", "type", "param", "code"}


def test_the_key_guards_all_but_health_and_metrics(serve):
    server = serve(api_key="secret")
    guarded = [("/status", None), ("/v1/models", None), (COMPLETE, {"prompt": "a"}), (CHAT, {"messages": HI})]
    guarded += [("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": [1]})]
    guarded += [("/workers/decode-0/drain", {}), ("/workers/decode-0/role", {"role": "prefill"})]
    for header in ({}, {"Authorization": "Bearer sécret"}, {"Authorization": "secret"}):
        assert {server.ask(path, body, header)[0] for path, body in guarded} == {401}
    [worker] = server.router.workers
    assert (worker["draining"], worker["role"]) == (False, "decode")
    assert {server.ask(path, body, {"Authorization": "Bearer secret"})[0] for path, body in guarded} == {200}
    assert (worker["draining"], worker["role"]) == (True, "prefill")
    assert server.ask("/health")[0] == server.ask("/metrics")[0] == 200


def test_a_list_that_does_not_fit_the_queue_is_refused_whole(server):
    server.router.capacity = 2
    assert server.ask(COMPLETE, {"prompt": ["a", "b", "c"]})[0] == 429
    assert [generation.cancelled for generation in server.router.generations] == [True, True]


def fail_at(position, error):
    async def before_token(generation, count):
        if count == position:
            raise error

    return before_token


@pytest.mark.parametrize(("stream", "position"), [(True, 1), (False, 1), (False, 3)])
def test_a_failure_before_anything_is_sent_has_its_own_status(server, stream, position):
    server.router.before_token = fail_at(position, UnavailableError("no worker"))
    status, body = server.ask(COMPLETE, {"prompt": ["a", "b"], "stream": stream})
    assert (status, body["error"]["message"]) == (503, "no worker")
    assert all(generation.cancelled for generation in server.router.generations)


@pytest.mark.parametrize(("error", "code"), [(UnavailableError("no worker"), 503), (KeyError("a bug"), 500)])
def test_a_later_failure_ends_the_stream_with_an_error_event(server, error, code):
    server.router.before_token = fail_at(3, error)
    status, events = server.ask(COMPLETE, {"prompt": "a", "stream": True})
    assert (status, len(events), events[-1]["error"]["code"]) == (200, 3, code)
    assert "a bug" not in events[-1]["error"]["message"]


def hold_at(position, release):
    async def before_token(generation, count):
        while count == position and not release.is_set():
            await asyncio.sleep(0.002)

    return before_token


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("position", [1, 3])
def test_a_client_that_leaves_cancels_its_prompts(server, stream, position):
    server.router.before_token = hold_at(position, threading.Event())
    connection = server.send(COMPLETE, {"prompt": ["a", "b"], "stream": stream})
    until(lambda: len(server.router.generations) == 2)
    assert not any(generation.cancelled for generation in server.router.generations)
    connection.close()
    until(lambda: all(generation.cancelled for generation in server.router.generations))


def test_a_client_that_does_not_read_stalls_nobody(server):
    counts = []

    async def count_tokens(generation, count):
        counts.append(count)
        await asyncio.sleep(0)

    def blocked():
        seen = len(counts)
        return server.ask("/health")[0] == 200 and len(counts) == seen > 0

    server.router.before_token = count_tokens
    connection = server.send(COMPLETE, {"prompt": "a", "n": 128, "max_tokens": 10**6, "stream": True})
    until(blocked)
    assert server.ask(COMPLETE, {"prompt": "b"})[0] == 200
    connection.close()
    until(lambda: server.router.generations[0].cancelled)


def test_others_are_served_while_a_huge_prompt_is_tokenized(server, tokenizer, monkeypatch):
    entered, release, encode = threading.Event(), threading.Event(), tokenizer.encode

    def slow(text, special):
        if len(text) > 10_000:
            entered.set()
            release.wait(60)
        return encode(text, special)

    monkeypatch.setattr(tokenizer, "encode", slow)
    huge = server.send(COMPLETE, {"prompt": "word " * 10_000})
    until(entered.is_set)
    assert server.ask(COMPLETE, {"prompt": "word " * 1_000})[0] == 200
    release.set()
    assert huge.getresponse().status == 400
    huge.close()


def test_stopping_lets_a_running_response_finish(server):
    server.router.before_token = hold_at(3, release := threading.Event())
    connection = server.send(COMPLETE, {"prompt": "a"})
    until(lambda: server.router.generations)
    server.stop()

    def refused():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    until(refused)
    release.set()
    assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 16
    until(lambda: not server.thread.is_alive())


def test_logs_carry_the_request_id_and_not_the_prompt(server, caplog):
    caplog.set_level(logging.DEBUG, "disagg")
    _, body = server.ask(COMPLETE, {"prompt": "private"}, {"X-Request-Id": "first"})
    server.ask(COMPLETE, {"prompt": ["private", 1]}, {"X-Request-Id": "second"})
    assert body["id"] == "cmpl-first"
    assert [message.split(":")[0] for message in caplog.messages] == ["cmpl-first", "cmpl-second"]
    assert "private" not in caplog.text


def test_a_port_in_use_is_named():
    with bind("127.0.0.1", 0) as first:
        port = first.getsockname()[1]
        with pytest.raises(DisaggError, match=f"port {port}: address already in use"):
            bind("127.0.0.1", port)


def test_torch_is_not_imported():
    code = "import sys, disagg.api; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
