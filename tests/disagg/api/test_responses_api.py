"""The Responses API as the `openai` SDK defines it, and the kinds of tools that Codex offers."""

import contextlib
import dataclasses
import json

import openai
import pytest

from disagg.api.openai.responses import request
from disagg.checkpoint.hub import resolve
from disagg.errors import InvalidRequestError
from disagg.text.answer import AnswerForm, Tool
from disagg.text.formats.qwen_xml import XmlCalls
from tests import templates
from tests.disagg.api.served import Served
from tests.disagg.api.test_agents import CALL, CHAT, HI, RESPONSES, SCHEMA, WEATHER, connect, prompt, say
from tests.disagg.api.test_guard import reply
from tests.patches import GRAMMAR, PATCH
from tests.schemas import record

BOTH = pytest.mark.parametrize("stream", [False, True])
FUNCTION = {"type": "function", "strict": False, **WEATHER}
LARK = {"syntax": "lark", "definition": GRAMMAR}
EDIT = {"type": "custom", "name": "edit", "format": {"type": "grammar", **LARK}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {}}}}


@pytest.fixture(scope="module")
def server(smollm):
    with contextlib.closing(Served(resolve(str(smollm)), chat_template=templates.XML)) as served:
        yield served


@pytest.fixture(scope="module")
def client(server):
    with connect(openai, server) as connected:
        yield connected


def xml(name, key, value):
    return (
        f"<tool_call>\n<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"
    )


def space(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}", "tools": [*tools]}


def respond(client, stream, **fields):
    """Returns the response and its events, which the client has validated."""
    if not stream:
        return client.responses.create(model="tiny", **fields), []
    events = list(client.responses.create(model="tiny", stream=True, **fields))
    return events[-1].response, events


def ask(server, **fields):
    return server.ask(RESPONSES, {"input": "Hi", "max_output_tokens": 1} | fields)


@BOTH
def test_a_tool_loop_as_codex_has_it(server, client, stream):
    turn = f"I edit.\n</think>\n\nNow.{xml('files__edit', 'input', PATCH)}"
    fields = {
        "tools": [FUNCTION, space("files", EDIT), {"type": "web_search"}],
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "extra_body": {"client_metadata": {"turn": "1"}},
    }
    history = [{"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]}, *HI]
    say(server, turn)
    response, events = respond(client, stream, input=history, **fields)
    assert "web_search" not in prompt(server)
    assert "All about files" in prompt(server)
    thought, message, call = response.output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "edit", PATCH)
    if stream:
        *deltas, done = [each for each in events if "custom_tool_call_input" in each.type]
        assert len(deltas) > 10
        assert "".join(each.delta for each in deltas) == done.input == PATCH
        assert events[-2].item == call

    written = f"{prompt(server)}{turn}<|im_end|>\n"
    only_packed = thought.model_dump(exclude={"content"})
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    say(server, "</think>Good.")
    respond(client, stream, input=[*history, only_packed, message, call, result], **fields)
    assert prompt(server).startswith(f"{written}<|im_start|>tool\nDone.")


@BOTH
def test_a_custom_tool_in_a_chat(server, stream):
    turn = f"I edit.\n</think>\n\n{xml('edit', 'input', PATCH)}"
    tool = {"type": "custom", "custom": {"name": "edit", "format": {"type": "grammar", "grammar": LARK}}}
    body = {"messages": HI, "tools": [tool], "tool_choice": {"type": "custom", "custom": {"name": "edit"}}}
    say(server, turn)
    _, answer = server.ask(CHAT, body | {"stream": stream})
    if stream:
        pieces = [call for chunk in answer for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
        call = pieces[0]
        call["custom"]["input"] = "".join(piece["custom"]["input"] for piece in pieces)
    else:
        call = openai.types.chat.ChatCompletion(**answer).choices[0].message.tool_calls[0].model_dump()
    assert call["type"] == "custom"
    assert call["custom"] == {"name": "edit", "input": PATCH}
    replayed = {"role": "assistant", "reasoning": "I edit.", "tool_calls": [call]}
    server.ask(CHAT, body | {"messages": [*HI, replayed], "max_tokens": 1})
    assert turn in prompt(server)


def test_a_custom_tool_in_a_json_format(serve):
    server = serve(chat_template=templates.HERMES)
    written = json.dumps({"name": "edit", "arguments": {"input": PATCH}}, ensure_ascii=False)
    say(server, f"<tool_call>\n{written}\n</tool_call>")
    [call] = server.ask(RESPONSES, {"input": HI, "tools": [EDIT]})[1]["output"]
    assert call["input"] == PATCH
    ask(server, input=[*HI, call], tools=[EDIT])
    assert written in prompt(server)


@BOTH
def test_an_input_that_breaks_its_grammar_is_no_success(server, monkeypatch, stream):
    submit = server.frontend.submit

    def without_masks(name, prompts, *more):
        resolved = dataclasses.replace(prompts[0].resolved, structured_outputs=None)
        return submit(name, [dataclasses.replace(prompts[0], resolved=resolved)], *more)

    monkeypatch.setattr(server.frontend, "submit", without_masks)
    say(server, "</think>" + xml("edit", "input", "No patch"))
    text = reply(server, RESPONSES, {"input": HI, "tools": [EDIT], "stream": stream})
    assert "the input of edit breaks the tool's grammar" in text
    assert '"completed"' not in text


def test_a_cut_off_input_is_never_done(server, client):
    say(server, "</think>" + xml("edit", "input", PATCH))
    response, events = respond(client, True, input=HI, tools=[EDIT], max_output_tokens=60)
    assert response.status == "incomplete"
    assert response.output == []
    assert events[-2].type == "response.custom_tool_call_input.delta"


def test_tools_whose_flat_names_clash_stay_apart(server, client):
    tools = [space("a", FUNCTION), FUNCTION | {"name": "a__weather"}, space("a__", FUNCTION), FUNCTION]
    for flat, known in {
        "weather": (None, "weather"),
        "a__weather": (None, "a__weather"),
        "a__weather_2": ("a", "weather"),
        "a__weather_3": ("a__", "weather"),
    }.items():
        say(server, "</think>" + CALL.replace("weather", flat))
        [call] = respond(client, False, input=HI, tools=tools)[0].output
        assert (call.namespace, call.name) == known
        ask(server, input=[*HI, call.model_dump()], tools=tools)
        assert f"<function={flat}>" in prompt(server)


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": [*tools]}


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "custom", "name": "edit"}, ["a__edit"]),
        ({"type": "function", "name": "weather", "namespace": "b"}, ["b__weather"]),
        (allowed("auto", {"type": "namespace", "name": "a"}, {"type": "mcp"}), ["a__edit", "a__weather"]),
        (allowed("auto", {"type": "web_search"}), []),
        (allowed("required", {"type": "web_search"}), "hosted tool"),
        ({"type": "function", "name": "weather"}, "add namespace"),
        ({"type": "custom", "name": "other"}, "not among the tools"),
    ],
)
def test_tool_choice(server, choice, expected):
    fields = {"input": HI, "tools": [space("a", EDIT, FUNCTION), space("b", FUNCTION)], "tool_choice": choice}
    if isinstance(expected, str):
        assert expected in ask(server, **fields)[1]["error"]["message"]
        return
    assert ask(server, **fields)[0] == 200
    wanted = server.submitted[-1].resolved.structured_outputs
    names = ["a__edit", "a__weather", "b__weather"]
    assert [name for name in names if wanted and name in wanted.grammar] == expected


@BOTH
def test_a_client_searches_for_more_tools(server, client, stream):
    say(server, "</think>" + xml("tool_search", "query", "rain"))
    [call] = respond(client, stream, input=HI, tools=[SEARCH])[0].output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "rain"})
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [space("sky", FUNCTION)]}
    say(server, "</think>" + CALL.replace("weather", "sky__weather"))
    [loaded] = respond(client, stream, input=[*HI, call, found, found], tools=[SEARCH])[0].output
    assert xml("tool_search", "query", "rain") in prompt(server)
    assert (loaded.namespace, loaded.name) == ("sky", "weather")


def nested(depth):
    return {"properties": {"a": nested(depth - 1)}} if depth else {}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string"},
        {"properties": {"days": {"type": "integer", "minimum": 2, "maximum": 1}}, "required": ["days"]},
        {"properties": {"city": {"enum": [f"{number:0100}" for number in range(11_000)]}}},
        {"allOf": [{"anyOf": [{"required": [f"{each}{n}"]} for each in "ab"]} for n in range(40)]},
        nested(40),
    ],
    ids=["no object", "contradictory", "large", "complex", "deep"],
)
def test_only_a_strict_tool_is_refused_for_its_schema(server, schema):
    def grammar(strict):
        tools = {"weather": Tool(schema, strict), "other": Tool(SCHEMA, True)}
        return server.frontend.grammars.write(None, AnswerForm(parser=XmlCalls, tools=tools, must_call=True))

    assert "weather" in grammar(False).result(60)
    assert isinstance(grammar(True).exception(60), InvalidRequestError)


def test_a_forced_call_of_a_contradictory_tool_is_served(server):
    say(server, "</think>" + CALL)
    tool = FUNCTION | {"parameters": record(days={"type": "integer", "minimum": 2, "maximum": 1})}
    _, response = server.ask(RESPONSES, {"input": HI, "tools": [tool], "tool_choice": "required"})
    assert json.loads(response["output"][0]["arguments"]) == {"city": "São Paulo", "days": 3}


@pytest.mark.parametrize("mark", ["prompt_cache_breakpoint", "cache_control"])
def test_cache_marks_reach_the_chat(mark):
    part = {"type": "input_text", "text": "a", mark: {"mode": "explicit"}}
    items = [{"role": role, "content": [part]} for role in ("developer", "user", "assistant")]
    items.append({"type": "function_call_output", "call_id": "c", "output": [part]})
    contents = [message["content"] for message in request.as_chat({"input": items})["messages"]]
    assert contents == [[part | {"type": "text"}]] * 4


def test_reasoning_can_be_left_out(server):
    say(server, "Hm.</think>Yes.")
    _, response = server.ask(RESPONSES, {"input": HI, "include_reasoning": False})
    assert [item["type"] for item in response["output"]] == ["message"]
