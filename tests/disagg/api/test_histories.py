"""What clients keep in a history or add to a chat, and what the model is then shown."""

import contextlib
import json
import logging

import anthropic
import openai
import pytest
from anthropic.lib.tools._beta_builtin_memory_tool import BetaLocalFilesystemMemoryTool

from disagg.api.chat import Chat
from disagg.api.errors import report
from disagg.api.openai import responses
from disagg.api.openai.bodies import read_fields, validate
from disagg.api.trail import Trail
from disagg.checkpoint.hub import resolve
from disagg.errors import InvalidRequestError, UnavailableError
from tests import templates
from tests.disagg.api.served import Served
from tests.disagg.api.test_agents import BOTH, CALL, CHAT, HI, MESSAGES, RESPONSES, connect, prompt, say
from tests.disagg.api.test_messages import USE, answered, text
from tests.disagg.api.test_request_types import read_chat, read_completion, read_message, refusal
from tests.disagg.api.test_responses_api import EDIT, FUNCTION, SEARCH, space

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}


@pytest.fixture(scope="module")
def server(smollm):
    options = {"chat_template": templates.XML, "reasoning_parser": "auto"}
    with contextlib.closing(Served(resolve(str(smollm)), **options)) as served:
        yield served


@pytest.fixture
def shown(server):
    """shown(path, **body) is the prompt of such a request."""

    def ask(path, **body):
        say(server, "I know.\n</think>\n\nSunny.")
        status, answer = server.ask(path, body)
        assert status == 200, answer
        return prompt(server)

    return ask


def called(arguments="{}", result="25 C"):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]


def read_response(**fields):
    return responses.as_chat({"input": "Hi"} | fields)


def test_a_picture_from_a_tool_becomes_a_note(shown):
    assert "Here:\n[image: left out" in shown(MESSAGES, messages=answered(text("Here:"), IMAGE))
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    assert "Here:\n[image_url: left out" in shown(CHAT, messages=called(result=[text("Here:"), picture]))


def test_a_pdf_beside_a_tools_result_becomes_a_note(shown):
    messages = answered(text("Read."))
    messages[-1]["content"].append(PDF)
    assert "[document: left out" in shown(MESSAGES, messages=messages)


@pytest.mark.parametrize("arguments", ["[]", '"Paris"', "0", '{"city": '])
def test_past_arguments_that_are_no_object_are_shown(shown, arguments):
    assert f"<parameter=invalid_json>\n{arguments}\n" in shown(CHAT, messages=called(arguments))


@pytest.mark.parametrize("arguments", ["", " ", "null"])
def test_past_arguments_may_be_empty(shown, arguments):
    assert shown(CHAT, messages=called(arguments)) == shown(CHAT, messages=called())


def test_half_an_emoji_is_replaced(shown):
    assert "🦩\ufffd and \ufffd" in shown(CHAT, messages=called(result="🦩\ud83d and \ude42"))
    assert read_fields(rb'{"a": "\\ud83d \ud83d"}') == {"a": "\\ud83d \ufffd"}
    with pytest.raises(InvalidRequestError, match="not valid JSON"):
        read_fields(rb'["\ud83d", ' + b"[" * 100_000)


def test_neighbouring_messages_of_one_role_are_one_turn(shown):
    blocks = [{"type": "thinking", "thinking": "Hm."}, text("One moment."), USE]
    question, _, result = answered(text("25 C"))
    apart = [{"role": "assistant", "content": [block]} for block in blocks]
    together = {"role": "assistant", "content": blocks}
    expected = shown(MESSAGES, messages=[question, together, result])
    assert shown(MESSAGES, messages=[question, *apart, result]) == expected


def test_a_last_message_with_calls_is_not_continued_without_them(server):
    status, answer = server.ask(MESSAGES, {"messages": answered()[:-1]})
    assert status == 400
    assert "send their results" in answer["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"enable_thinking": False}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, False),
        ({"reasoning": False}, False),
        ({"reasoning": {"enabled": False}}, False),
        ({"reasoning": {"effort": "none"}}, False),
        ({"reasoning": {"effort": "low"}}, True),
        ({"enable_thinking": True, "reasoning_effort": "none"}, True),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_other_providers_fields_switch_reasoning(server, shown, fields, thinks):
    assert shown(CHAT, messages=HI, **fields).endswith("<think>\n") == thinks
    assert server.ask("/tokenize", {"messages": HI, **fields})[1]["tokens"] == server.submitted[-1].prompt


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_budget": 7},
        {"thinking": {"type": "enabled", "budget_tokens": 7}},
        {"reasoning": {"max_tokens": 7}},
        {"thinking_token_budget": 7, "thinking_budget": 9},
    ],
)
def test_other_providers_fields_bound_reasoning(fields):
    assert read_chat(**fields).params({}, 100).thinking_token_budget == 7


def test_other_providers_fields_keep_earlier_reasoning():
    for fields in ({"preserve_thinking": True}, {"thinking": {"type": "enabled", "clear_thinking": False}}):
        assert read_chat(**fields).thinking_switches()["preserve_thinking"] is True


def test_reasoning_may_be_excluded_from_the_reply(server):
    say(server, "I know.\n</think>\n\nSunny.")
    with connect(openai, server) as client:
        body = {"reasoning": {"exclude": True}}
        reply = client.chat.completions.create(model="tiny", messages=HI, extra_body=body)
    assert reply.choices[0].message.to_dict() == {"role": "assistant", "content": "Sunny."}


def test_llm_chat_does_not_ignore_a_budget():
    with pytest.raises(InvalidRequestError, match="SamplingParams"):
        validate(Chat, {"messages": HI, "thinking_budget": 7})


def test_a_completion_cannot_switch_reasoning():
    assert "/v1/chat/completions" in str(refusal(read_completion, enable_thinking=False))


@pytest.mark.parametrize("name", ["regex", "ebnf", "grammar", "json_schema", "repeat_penalty", "think"])
def test_other_servers_fields_that_change_the_answer_are_not_ignored(name):
    assert refusal(read_chat, **{name: "a"}).field == name


def test_a_schema_beside_json_object_is_enforced():
    schema = {"type": "object", "required": ["a"]}
    assert read_chat(response_format={"type": "json_object", "schema": schema}).structure == {"json": schema}


@BOTH
def test_the_sdks_tool_runner_works_with_its_memory_tool(server, tmp_path, stream):
    arguments = {"command": "create", "path": "/memories/a.txt", "file_text": "Rain."}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    say(server, f"</think><tool_call>\n<function=memory>\n{parameters}</function>\n</tool_call>")
    tools = [BetaLocalFilesystemMemoryTool(base_path=str(tmp_path))]
    with connect(anthropic, server) as client:
        fields = {"model": "tiny", "max_tokens": 200, "messages": HI, "max_iterations": 2}
        client.beta.messages.tool_runner(tools=tools, stream=stream, **fields).until_done()
    assert (tmp_path / "memories/a.txt").read_text() == "Rain."
    assert "old_path" in prompt(server)


def test_a_tool_that_is_known_by_its_type_has_a_schema():
    [tool] = read_message(tools=[{"type": "bash_20250124", "name": "bash"}]).shown_tools()
    assert "command" in tool["function"]["parameters"]["properties"]


def test_a_tool_that_a_search_finds_leaves_the_prompts_beginning_alone(server, shown):
    call = {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"query": "rain"}}
    found = {"type": "tool_search_output", "call_id": "s", "tools": [space("sky", FUNCTION), EDIT]}
    before = shown(RESPONSES, input=HI, tools=[SEARCH])
    say(server, "</think>" + CALL.replace("weather", "sky__weather"))
    _, answer = server.ask(RESPONSES, {"input": [*HI, call, found], "tools": [SEARCH]})
    assert prompt(server).startswith(before)
    assert json.dumps(FUNCTION["parameters"]) in prompt(server)
    assert "Lark grammar" in prompt(server)
    assert answer["output"][-1]["namespace"] == "sky"


def test_a_namespaces_name_is_bounded_before_it_is_repeated():
    assert "256" in str(refusal(read_response, tools=[space("a" * 257, FUNCTION)]))


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "assistant", "tool_calls": [1] * 100}]},
        {"tool_choice": {"allowed_tools": {"mode": "auto", "tools": [1] * 100}}},
    ],
)
def test_a_long_wrong_list_makes_few_errors(fields):
    with pytest.raises(ValueError, match=r"^\d validation error"):
        type(read_chat()).model_validate({"messages": HI} | fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"input": [{"type": "secret"}]},
        {"tool_choice": {"type": "function", "name": "secret"}},
    ],
)
def test_a_refusals_log_line_has_no_name_of_the_clients(fields, caplog):
    caplog.set_level(logging.INFO, "disagg")
    Trail("a", {}, failure=report(refusal(read_response, **fields), "a")).log("POST /", 0)
    assert "refused with 400" in caplog.text
    assert "secret" not in caplog.text


def test_only_an_unexpected_error_is_logged_beside_the_requests_line(caplog):
    report(UnavailableError("no worker\nforged line"), "a")
    assert not caplog.records
    report(KeyError(), "a")
    [record] = caplog.records
    assert record.exc_info
