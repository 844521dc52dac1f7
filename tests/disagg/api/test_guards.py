"""Bad requests, failures, and clients that leave or dawdle."""

import json
import logging
import socket
import subprocess
import sys
import threading

import pytest

from disagg.api.openai.formats import CompletionFormat
from disagg.errors import DisaggError
from disagg.net import bind
from tests.disagg.api.served import lose_the_worker_at, until

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
REFUSED = [
    *(
        (COMPLETE, "prompt", value)
        for value in (None, "", [], [1, "a"], [1.5], [True], ["a"] * 1025, ["a", ""])
    ),
    *((COMPLETE, "n", value) for value in (0, 129, 1.5)),
    *((COMPLETE, "stop", value) for value in ([""], ["a"] * 65, "a" * 1025, 5)),
    (COMPLETE, "best_of", 2),
    (COMPLETE, "suffix", "x"),
    (COMPLETE, "guided_json", {}),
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
    (CHAT, "response_format", {"type": "json_schema"}),
    *((CHAT, "tool_choice", value) for value in ("required", "any", {"function": {"name": "absent"}})),
    *(
        (COMPLETE, "structured_outputs", value)
        for value in ({"regex": "a", "choice": ["a"]}, {"choice": []}, {"json": "{"}, {"tag": 1})
    ),
    (CHAT, "use_beam_search", True),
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
    assert not server.submitted


def test_other_errors_have_the_same_shape(serve):
    server = serve(max_body_bytes=100)
    for expected, path, body in [
        (404, "/v1/embeddings", {}),
        (404, "/v1/models/other", None),
        (404, COMPLETE, {"model": "other", "prompt": "a"}),
        (405, COMPLETE, None),
        (400, COMPLETE, b'{"prompt": '),
        (400, COMPLETE, b"[]"),
        (400, COMPLETE, b'{"prompt": "\\ud800", "temperature": NaN}'),
        (400, COMPLETE, b'{"prompt": "a", "temperature": NaN}'),
        (400, "/workers/nobody/drain", {}),
        (413, COMPLETE, {"prompt": "a" * 100}),
        (413, COMPLETE, iter([b" " * 60] * 2)),  # chunked, so with no length to go by
    ]:
        status, answer = server.ask(path, body)
        assert status == expected
        assert answer["error"]["code"] == ("model_not_found" if "other" in f"{path}{body}" else str(expected))
        assert answer["error"].keys() == {"message", "type", "param", "code"}


def test_the_key_guards_all_but_health_and_metrics(serve):
    server = serve(api_key="secret")
    guarded = [("/status", None), ("/v1/models", None), (COMPLETE, {"prompt": "a"}), (CHAT, {"messages": HI})]
    guarded += [("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": [1]})]
    guarded += [("/workers/decode-0/role", {"role": "prefill"}), ("/workers/decode-0/drain", {})]
    for header in ({}, {"Authorization": "Bearer sécret"}, {"Authorization": "secret"}):
        assert {server.ask(path, body, header)[0] for path, body in guarded} == {401}
    [worker] = server.dispatcher.workers
    assert (worker.draining, worker.role) == (False, "decode")
    assert server.ask("/health")[0] == server.ask("/metrics")[0] == 200
    assert {server.ask(path, body, {"Authorization": "Bearer secret"})[0] for path, body in guarded} == {200}
    assert (worker.draining, worker.role) == (True, "prefill")


def test_a_list_that_does_not_fit_the_queue_is_refused_whole(serve):
    server = serve(max_requests=2)
    assert server.ask(COMPLETE, {"prompt": ["a", "b", "c"], "max_tokens": 2000})[0] == 429
    assert (server.live, server.dispatcher.counters.generated_tokens) == (0, 0)


@pytest.mark.parametrize(("stream", "position"), [(True, 1), (False, 1), (False, 3)])
def test_a_failure_before_anything_is_sent_has_its_own_status(serve, stream, position):
    server = serve(worker_wait=0)
    lose_the_worker_at(server, position)
    status, body = server.ask(COMPLETE, {"prompt": ["a", "b"], "stream": stream})
    assert (status, body["error"]["message"]) == (503, "no worker could serve the request for 0 s")
    until(lambda: not server.live)


@pytest.mark.parametrize("code", [503, 500])
def test_a_later_failure_ends_the_stream_with_an_error_event(serve, hold, monkeypatch, code):
    server, delta = serve(worker_wait=0), CompletionFormat.delta

    def buggy(form, *arguments):
        if form.completion_tokens[0] == 1:
            release.set()
        return delta(form, *arguments) if form.completion_tokens[0] < 2 else {}["a bug"]

    if code == 503:
        lose_the_worker_at(server, 3)
    else:
        release = hold(server, 3)
        monkeypatch.setattr(CompletionFormat, "delta", buggy)
    status, events = server.ask(COMPLETE, {"prompt": "a", "stream": True})
    assert (status, len(events), events[-1]["error"]["code"]) == (200, 3, str(code))
    assert "a bug" not in events[-1]["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("position", [1, 3])
def test_a_client_that_leaves_cancels_its_prompts(server, hold, stream, position):
    release = hold(server, position)
    connection = server.send(COMPLETE, {"prompt": ["a", "b"], "stream": stream})
    until(lambda: server.live == 2)
    connection.close()
    until(lambda: not server.live)
    release.set()
    server.until_nothing_is_held()
    assert server.dispatcher.counters.generated_tokens <= 2 * (position - 1)


def test_a_client_that_does_not_read_stalls_nobody(server):
    connection = server.send(COMPLETE, {"prompt": "a", "n": 128, "max_tokens": 2000, "stream": True})
    until(lambda: server.dispatcher.counters.generated_tokens > 60_000)  # far more than sockets hold
    assert server.ask(COMPLETE, {"prompt": "b"})[0] == server.ask("/health")[0] == 200
    connection.close()
    server.until_nothing_is_held()


def test_others_are_served_while_a_huge_prompt_is_tokenized(server, monkeypatch):
    tokenizer = server.frontend.tokenizer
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


def test_stopping_lets_a_running_response_finish(server, hold):
    release = hold(server, 3)
    connection = server.send(COMPLETE, {"prompt": "a"})
    until(lambda: server.submitted)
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
    until(lambda: "cmpl-second" in caplog.text)
    assert [each.message.split(":")[0] for each in caplog.records if "api" in each.name] == [
        "cmpl-first",
        "cmpl-second",
    ]
    assert "private" not in caplog.text


def test_a_port_in_use_is_named():
    with bind("127.0.0.1", 0) as first:
        port = first.getsockname()[1]
        with pytest.raises(DisaggError, match=f"port {port}: address already in use"):
            bind("127.0.0.1", port)


def test_torch_is_not_imported():
    code = "import sys, disagg.api.server; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
