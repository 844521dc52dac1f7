"""An answer that breaks its schema is never a success."""

import asyncio
import contextlib
import dataclasses
import json

from disagg.api.app import Api
from disagg.api.batch import answer_all
from disagg.settings.specs import ApiKeys
from disagg.text import guard
from tests import templates
from tests.disagg.api.test_agents import CALL, CHAT, HI, MESSAGES, RESPONSES, SCHEMA, WEATHER, say

FORMAT = {"name": "forecast", "schema": SCHEMA}
STRUCTURED = {
    CHAT: {"messages": HI, "response_format": {"type": "json_schema", "json_schema": FORMAT}},
    RESPONSES: {"input": HI, "text": {"format": {"type": "json_schema", **FORMAT}}},
    MESSAGES: {
        "messages": HI,
        "max_tokens": 200,
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
}
CALLING = {
    CHAT: {"messages": HI, "tools": [{"function": WEATHER | {"strict": True}}], "tool_choice": "required"},
    RESPONSES: {"input": HI, "tools": [{"type": "function", "strict": True, **WEATHER}]},
    MESSAGES: {
        "messages": HI,
        "max_tokens": 200,
        "tools": [{"name": "weather", "input_schema": SCHEMA, "strict": True}],
        "tool_choice": {"type": "any"},
    },
}
VALID = json.dumps({"city": "Oslo", "days": 3})
SUCCESSES = ('"finish_reason":"', "response.completed", '"stop_reason":"')


def reply(server, path, body):
    """The reply as text, whether it is streamed or not."""
    with contextlib.closing(server.send(path, body, None)) as connection:
        return connection.getresponse().read().decode()


def test_no_api_returns_an_invalid_answer_or_call(serve, monkeypatch):
    server = serve(chat_template=templates.XML)
    submit = server.frontend.submit

    def with_a_grammar_that_allows_anything(name, prompts, *more):
        [checked] = prompts
        resolved = dataclasses.replace(checked.resolved, structured_outputs=None)
        return submit(name, [dataclasses.replace(checked, resolved=resolved)], *more)

    monkeypatch.setattr(server.frontend, "submit", with_a_grammar_that_allows_anything)
    for bodies, valid in ((STRUCTURED, VALID), (CALLING, CALL)):
        for path, body in bodies.items():
            for stream in (False, True):
                monkeypatch.setattr(guard, "QUICK_STEPS", 0 if stream else 4000)  # sandboxed, and inline
                say(server, "</think>" + valid)
                assert "of its schema" not in reply(server, path, body | {"stream": stream})
                say(server, "</think>" + valid.replace("3", "3.5"))
                text = reply(server, path, body | {"stream": stream})
                assert "breaks the keyword type of its schema" in text
                assert not any(success in text for success in SUCCESSES)
    assert server.frontend.checks._lanes[0].thread


def test_only_the_token_limit_may_cut_a_structured_answer(server):
    say(server, VALID)
    body = {"prompt": "Hi", "max_tokens": 99, "structured_outputs": {"json": SCHEMA}}
    assert "a stop string or stop token ended it" in reply(server, "/v1/completions", body | {"stop": ","})
    assert server.ask("/v1/completions", body | {"max_tokens": 3})[0] == 200


def test_an_invalid_answer_fails_only_its_own_line_of_a_batch(server):
    say(server, VALID)
    body = {"prompt": "Hi", "max_tokens": 99, "structured_outputs": {"json": SCHEMA}}
    records = {
        line: {"custom_id": line, "url": "/v1/completions", "body": each}
        for line, each in enumerate([body | {"stop": ","}, body])
    }
    api, results = Api(server.frontend, server.frontend.options, ApiKeys()), {}
    asyncio.run_coroutine_threadsafe(answer_all(api, records, results.__setitem__), server._loop).result(60)
    assert "not complete JSON" in results[0]["error"]["message"]
    assert results[0]["response"]["status_code"] == 400
    assert results[1]["response"]["body"]["choices"][0]["text"] == VALID


def test_a_prompt_that_ends_inside_a_character_adds_nothing_to_a_structured_answer(server):
    say(server, VALID)
    prompt = server.frontend.tokenizer.encode("🦩")[:1]
    body = {"prompt": prompt, "max_tokens": 99, "structured_outputs": {"json": SCHEMA}}
    status, answer = server.ask("/v1/completions", body)
    assert status == 200
    assert answer["choices"][0]["text"] == VALID
