"""What a trainer reads from replies: token ids, logprobs, versions of the weights, and aborts."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from anthropic.types import Message
from openai.types.responses import Response

from disagg.checkpoint.hub import resolve
from tests.disagg.api.served import Served, until

COMPLETE, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/inference/v1/generate"
HI = [{"role": "user", "content": "Hi"}]
ADMIN = {"authorization": "Bearer admin"}
CONTROLLED = {"admin_key": "admin", "weight_transfer_config": {"backend": "gloo"}}


@pytest.fixture(scope="module")
def shared(smollm):
    """A server for the tests that do not change it."""
    options = {"max_logprobs": 100, "logprobs_mode": "processed_logprobs"}
    checkpoint = resolve(str(smollm))
    with contextlib.closing(Served(checkpoint, **options)) as server:
        yield server


def tokens_body(**sampling):
    return {"token_ids": [5, 6], "sampling_params": sampling}


def test_tokens_go_in_and_out_as_trl_asks(shared):
    answer = shared.worker.answer
    body = tokens_body(n=2, max_tokens=3, logprobs=2, top_k=0, min_p=None, output_kind=2)
    status, reply = shared.ask(GENERATE, body | {"request_id": "trl-1", "model": "tiny", "features": None})
    assert status == 200
    assert reply["request_id"] == "generate-tokens-trl-1"
    assert reply["usage"]["completion_tokens"] == 6
    assert shared.submitted[-1].prompt == [5, 6]
    assert [choice["index"] for choice in reply["choices"]] == [0, 1]
    choice = reply["choices"][1]
    assert choice["token_ids"] == answer[:3]
    assert choice["finish_reason"] == "length"
    assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": 3}]
    assert [entry["token_id"] for entry in choice["logprobs"]["content"]] == answer[:3]
    top = choice["logprobs"]["content"][0]["top_logprobs"]
    assert [(each["token_id"], each["logprob"]) for each in top] == [
        (answer[0], -0.5),
        (40, -0.25),
        (41, -9999),
    ]


@pytest.mark.parametrize(("mode", "logprobs"), [("tokens", None), ("tokens", 1), ("text", 1)])
def test_a_stream_of_tokens_adds_up_to_the_whole_reply(shared, mode, logprobs):
    body = tokens_body(n=2, max_tokens=9, logprobs=logprobs) | {"output_mode": mode, "return_token_ids": True}
    _, whole = shared.ask(GENERATE, body)
    _, [*events, last] = shared.ask(
        GENERATE, body | {"stream": True, "stream_options": {"include_usage": True}}
    )
    assert last["usage"]["completion_tokens"] == 18
    assert [event.get("prompt_token_ids") for event in events] == [[5, 6]] + [None] * 17
    assert {event["output_mode"] for event in events} == {mode}
    for choice in whole["choices"]:
        parts = [part for event in events for part in event["choices"] if part["index"] == choice["index"]]
        assert [token for part in parts for token in part["token_ids"]] == choice["token_ids"]
        assert [part.get("weight_versions") for part in parts] == [None] * 8 + [choice["weight_versions"]]
        if logprobs:
            assert [part["logprobs"]["content"][0] for part in parts] == choice["logprobs"]["content"]
        if mode == "text":
            assert "".join(part["text"] for part in parts) == choice["text"]
            assert choice["text"].startswith("Hello 🦩 world")


def test_a_long_prompt_is_scored_in_order(shared):
    prompt = list(range(100, 800))
    _, reply = shared.ask(GENERATE, tokens_body(max_tokens=1, prompt_logprobs=100) | {"token_ids": prompt})
    first, *scores = reply["prompt_logprobs"]
    assert first is None
    assert [int(token) for entry in scores for token in entry] == prompt[1:]


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"features": {"mm_hashes": {}}}, "features", "/v1/chat/completions"),
        ({"content_parts": [{"type": "image_url"}]}, "content_parts", "/v1/chat/completions"),
        ({"output_mode": "derender"}, "output_mode", "/v1/chat/completions"),
        ({"max_tokens": 3}, "max_tokens", "belongs in sampling_params"),
        ({"token_ids": []}, "token_ids", "length 1 or more"),
        ({"token_ids": "text"}, "token_ids", "a list"),
        ({"token_ids": [10**6]}, "prompt", "token ids from 0 to"),
        ({"sampling_params": None}, "sampling_params", "required"),
        (tokens_body(n=129), "n", "at most 128"),
        (tokens_body(temperature="hot"), "temperature", "a number"),
        (tokens_body(logprobs=101), "logprobs", "--max-logprobs"),
        (tokens_body(prompt_logprobs=101), "prompt_logprobs", "--max-logprobs"),
        (tokens_body(prompt_logprob_token_ids=[[1]]), "prompt_logprob_token_ids", "use prompt_logprobs"),
        (tokens_body(routed_experts_prompt_start=1), "routed_experts_prompt_start", "experts"),
        (tokens_body(detokenize=False) | {"output_mode": "text"}, "output_mode", "detokenize"),
        (tokens_body(n=128, max_tokens=2000, logprobs=20), None, "--max-reply-bytes"),
    ],
)
def test_what_the_route_for_tokens_cannot_serve_is_refused_by_name(shared, body, field, words):
    status, answer = shared.ask(GENERATE, tokens_body() | body)
    assert status == 400
    assert answer["error"]["param"] == field
    assert words in answer["error"]["message"]


def test_only_the_server_sets_the_mode_and_the_adapter(shared):
    shared.ask(GENERATE, tokens_body(max_tokens=1, logprobs_mode="raw_logits", adapter="0" * 32, echo=True))
    assert shared.submitted[-1].resolved.logprobs_mode == "processed_logprobs"
    assert shared.submitted[-1].resolved.adapter == ""


def test_the_route_for_tokens_takes_no_sampling_default_from_the_model(shared, monkeypatch):
    monkeypatch.setitem(shared.frontend.facts.sampling_defaults, "repetition_penalty", 1.05)
    shared.ask(GENERATE, tokens_body(stop_token_ids=shared.worker.answer[:1]))
    assert shared.submitted[-1].resolved.repetition_penalty == 1
    assert shared.submitted[-1].resolved.max_tokens == 2046


def test_a_trainers_batch_fits_the_default_bounds(shared):
    fields = {"logprobs": 0, "return_token_ids": True, "stop_token_ids": shared.worker.answer[:1]}
    for prompts, n in ((128, 8), (1024, 1)):
        _, reply = shared.ask(COMPLETE, {"prompt": [[5]] * prompts, "n": n, "max_tokens": 2047} | fields)
        assert len(reply["choices"]) == 1024


def test_a_kept_answer_names_both_versions_that_drew_it(serve, hold):
    server, version = serve(**CONTROLLED), "step 2, é"
    release = hold(server, 3)
    connection = server.send(CHAT, {"messages": HI, "max_tokens": 5, "return_weight_versions": True})
    until(lambda: server.dispatcher.counters.generated_tokens == 2)
    with ThreadPoolExecutor() as pool, contextlib.closing(connection):
        pausing = pool.submit(server.ask, "/pause?mode=keep", {}, ADMIN)
        until(lambda: server.frontend.client.state.desired.paused or pausing.done())
        release.set()
        assert pausing.result()[0] == 200
        assert server.ask("/update_weight_version", {"new_version": version}, ADMIN)[0] == 200
        server.ask("/resume", {}, ADMIN)
        response = connection.getresponse()
        reply = json.load(response)
    old, new = reply["choices"][0]["weight_versions"]
    assert old == {"version": "default", "start": 0, "end": new["start"]}
    assert new == {"version": version, "start": old["end"], "end": 5}
    assert reply["system_fingerprint"] == f"default,{version}"
    assert response.getheader("x-weight-version") == "default,step%202%2C%20%C3%A9"


def test_spans_are_sent_only_if_asked_for_and_end_at_a_stop_string(shared):
    body = {"prompt": "a", "stop": "Hello", "stream": True}
    [plain], [asked] = (
        shared.ask(COMPLETE, body | {"return_weight_versions": on})[1] for on in (False, True)
    )
    assert plain["system_fingerprint"] == "default"
    assert "weight_versions" not in plain["choices"][0]
    assert asked["choices"][0]["weight_versions"] == [{"version": "default", "start": 0, "end": 1}]


def aborted(server, hold, position, path, body):
    """Returns the reply to a request that is aborted while the worker waits to draw that token."""
    release, before = hold(server, position), server.dispatcher.counters.generated_tokens
    with contextlib.closing(server.send(path, body)) as connection:
        until(lambda: server.live and server.dispatcher.counters.generated_tokens == before + position - 1)
        assert server.ask("/abort_requests", {}, ADMIN)[0] == 200
        response = connection.getresponse()
        text = response.read().decode()
    release.set()
    server.until_nothing_is_held()
    release.clear()
    assert response.status == 200, text
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    return events if body.get("stream") else json.loads(text)


@pytest.mark.parametrize("tokens", [0, 1])
def test_an_aborted_answer_keeps_its_tokens_in_every_api(serve, hold, tokens):
    """The text is held back as the start of a stop string, so only the abort releases it."""
    server, text, stop = serve(**CONTROLLED), "Hello" * tokens, "Hello there"

    def ask(path, **body):
        return aborted(server, hold, tokens + 1, path, body)

    reply = ask(COMPLETE, prompt="a", stop=stop, logprobs=1, return_weight_versions=True)
    [choice] = reply["choices"]
    assert choice["finish_reason"] == "abort"
    assert choice["text"] == text
    assert choice["logprobs"]["tokens"] == ["Hello"] * tokens
    assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": 1}] * tokens
    assert reply["usage"]["completion_tokens"] == tokens

    *_, [choice] = (event["choices"] for event in ask(CHAT, messages=HI, stop=stop, stream=True))
    assert choice["finish_reason"] == "abort"
    assert choice["delta"]["content"] == text

    [choice] = ask(GENERATE, **tokens_body(logprobs=0))["choices"]
    assert choice["finish_reason"] == "abort"
    assert choice["token_ids"] == server.worker.answer[:tokens]

    message = Message.model_validate(ask("/v1/messages", messages=HI, max_tokens=9, stop_sequences=[stop]))
    assert message.stop_reason == "pause_turn"
    assert "".join(block.text for block in message.content) == text
    assert message.usage.output_tokens == tokens

    first, *_, last = ask("/v1/responses", input="Hi", stream=True)
    assert first["type"] == "response.created"
    assert last["type"] == "response.incomplete"
    assert Response.model_validate(last["response"]).status == "cancelled"
    assert Response.model_validate(last["response"]).output_text == text
