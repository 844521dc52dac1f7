"""The Responses API as the `openai` SDK defines it, and the kinds of tools that Codex offers."""

import base64
import contextlib
import dataclasses
import json
import typing

import openai
import pytest
import typing_extensions
from openai.types import responses as sdk
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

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


# The walk of the SDK's request types. Whatever the SDK gains fails it, until it is listed here.


def hints(kind):
    return typing_extensions.get_type_hints(kind)


def leaves(kind):
    """The typed dictionaries and constants that a type allows, through its unions and lists."""
    if typing_extensions.is_typeddict(kind) or isinstance(kind, str):
        return [kind]
    return [leaf for each in typing.get_args(kind) for leaf in leaves(each)]


def types_of(kind):
    return {
        name for each in leaves(kind) if not isinstance(each, str) for name in leaves(hints(each)["type"])
    }


def example(kind):
    """A value of a type. A dictionary has its required fields, and its `type`."""
    if typing_extensions.is_typeddict(kind):
        marked = typing_extensions.get_type_hints(kind, include_extras=True)
        required = [name for name, each in marked.items() if "Required[" in str(each)[:30] or name == "type"]
        return {name: example(hints(kind)[name]) for name in required}
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Literal, typing_extensions.Literal):
        return inner[0]
    if origin is typing.Union:
        return example(inner[0])
    if origin is dict or kind is object:
        return {}
    return [example(inner[0])] if origin else {str: "word", bool: True}.get(kind, 1)


FIELDS = hints(ResponseCreateParamsStreaming)
ITEMS = leaves(FIELDS["input"])
VLLM_FIELDS = {  # those that the SDK lacks
    "served": {
        "logit_bias": {"5": 1},
        "top_k": 2,
        "min_p": 0.1,
        "seed": 1,
        "stop": ["x"],
        "stop_token_ids": [5],
        "presence_penalty": 1,
        "frequency_penalty": 1,
        "repetition_penalty": 1.1,
        "min_tokens": 1,
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "ignore_eos": True,
        "include_stop_str_in_output": True,
        "priority": 1,
        "cache_salt": "s",
        "thinking_token_budget": 9,
        "structured_outputs": {"regex": "a"},
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "ignored": {
        "request_id": "r",
        "session_id": "s",
        "include_reasoning": True,
        "return_mm_kwargs": True,
        "media_io_kwargs": {"image": {}},
        "mm_processor_kwargs": {"a": 1},
        "mm_payload": "full",
    },
    "refused": {
        "enable_response_messages": True,
        "previous_input_messages": [{}],
        "watermarking": True,
        "vllm_xargs": {"a": 1},
        "kv_transfer_params": {"a": 1},
        "ec_transfer_params": {"a": 1},
    },
}
SERVED = {
    "input": "Ho",
    "instructions": "Go.",
    "max_output_tokens": 2,
    "temperature": 0.5,
    "top_p": 0.5,
    "reasoning": {"effort": "none"},
    "text": {"format": {"type": "json_object"}},
    "tools": [FUNCTION],
}
TESTED_ELSEWHERE = {"model", "stream", "tool_choice", "parallel_tool_calls", "include"}
IGNORED = {
    *("access_programs", "background_options", "context_management", "image", "max_tool_calls", "metadata"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier", "store"),
    *("service_tier", "storage_routing", "stream_options", "truncation", "user"),
}
REFUSED = {"background", "conversation", "moderation", "previous_response_id", "prompt", "top_logprobs"}


def work(server, **fields):
    """What a request makes the model do."""
    status, answer = ask(server, **fields)
    assert status == 200, answer
    return prompt(server), server.submitted[-1].params


def test_every_field(server):
    assert FIELDS.keys() == SERVED.keys() | TESTED_ELSEWHERE | IGNORED | REFUSED
    say(server, "</think>a")
    plain = work(server)
    for name, value in (SERVED | VLLM_FIELDS["served"]).items():
        assert work(server, **{name: value}) != plain, name
    for name, value in ({name: example(FIELDS[name]) for name in IGNORED} | VLLM_FIELDS["ignored"]).items():
        assert work(server, **{name: value}) == plain, name
    for name, value in ({name: example(FIELDS[name]) for name in REFUSED} | VLLM_FIELDS["refused"]).items():
        status, answer = ask(server, **{name: value})
        assert status == 400, name
        assert answer["error"]["param"] == name


def test_every_option_within_a_field(server):
    say(server, "a")
    plain = work(server)
    for name, served, ignored in (
        ("text", {"format"}, {"verbosity"}),
        ("reasoning", {"effort", "context", "mode"}, {"summary", "generate_summary", "experimental"}),
        ("prompt_cache_options", {"prewarm"}, {"comparison_response_id", "mode", "ttl"}),
        ("stream_options", set(), {"include_obfuscation"}),
    ):
        options = hints(leaves(FIELDS[name])[0])
        assert options.keys() == served | ignored
        assert work(server, **{name: {each: example(options[each]) for each in ignored}}) == plain
    assert work(server, max_output_tokens=9, prompt_cache_options={"prewarm": True}) == plain
    kept = request.as_chat({"input": "Hi", "reasoning": {"context": "all_turns"}})
    assert kept["preserve_thinking"] is True
    assert "leave mode out" in ask(server, reasoning={"mode": "pro"})[1]["error"]["message"]
    logprobs = "message.output_text.logprobs"
    others = set(leaves(FIELDS["include"])) - {logprobs, "reasoning.encrypted_content"}
    assert all("_call" in each or "image" in each for each in others), "these are of hosted tools and images"
    assert work(server, include=sorted(others)) == plain
    assert "/v1/chat/completions" in ask(server, include=[logprobs])[1]["error"]["message"]


HOSTED_TOOLS = {
    *("apply_patch", "clock", "code_interpreter", "computer", "computer_use_preview", "file_search", "mcp"),
    *("image_generation", "local_shell", "programmatic_tool_calling", "shell", "tool_search", "video_read"),
    *("web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11"),
}


def test_every_tool(server):
    assert types_of(FIELDS["tools"]) == HOSTED_TOOLS | {"function", "custom", "namespace"}
    say(server, "a")
    plain = work(server)
    for tool in map(example, leaves(FIELDS["tools"])):
        assert (work(server, tools=[tool]) == plain) == (tool["type"] in HOSTED_TOOLS), tool
    choices = {"function", "custom", "allowed_tools", "computer_use"}
    assert types_of(FIELDS["tool_choice"]) <= HOSTED_TOOLS | choices


CALLS = ("function", "custom_tool", "computer", "clock", "local_shell", "shell", "apply_patch")
SHOWN_ITEMS = {
    *(f"{kind}_call{end}" for kind in (*CALLS, "video_metadata", "video_read") for end in ("", "_output")),
    *(
        f"{kind}_call"
        for kind in ("file_search", "web_search", "image_generation", "code_interpreter", "mcp")
    ),
    *("message", "reasoning", "program", "program_output", "current_time_reminder"),
    *("additional_tools", "tool_search_call", "tool_search_output"),
}
SILENT_ITEMS = {
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "reasoning_deadline"),
    "configuration_update",  # one that changes nothing
}
REFUSED_ITEMS = {"item_reference": "store: false", "compaction": "send", "compaction_trigger": "send"}


def test_every_item(server):
    assert types_of(FIELDS["input"]) == SHOWN_ITEMS | SILENT_ITEMS | REFUSED_ITEMS.keys()
    say(server, "a")
    plain = work(server)
    for item in map(example, ITEMS):
        if remedy := REFUSED_ITEMS.get(item["type"]):
            assert remedy in ask(server, input=[*HI, item])[1]["error"]["message"]
        else:
            assert (work(server, input=[*HI, item]) == plain) == (item["type"] in SILENT_ITEMS), item
    assert "store: false" in ask(server, input=[{"id": "msg_1"}])[1]["error"]["message"]
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    assert work(server, input=[*HI, update]) == work(server, reasoning={"effort": "none"})


def test_every_part_of_a_content(server):
    lists = [hints(item).get(name) for item in ITEMS for name in ("content", "summary")]
    parts = {example(part)["type"]: example(part) for each in lists for part in leaves(each)}
    texts = {"input_text", "output_text", "refusal", "summary_text", "reasoning_text"}
    assert parts.keys() == texts | {"input_image", "input_file", "input_audio", "input_video_reference"}
    assert types_of(hints(sdk.response_input_param.FunctionCallOutput)["output"]) <= parts.keys()
    say(server, "a")
    for kind, part in parts.items():
        message = {"role": "user", "content": [part]}
        result = {"type": "function_call_output", "call_id": "c", "output": [part]}
        if kind in texts:
            assert "word" in work(server, input=[message])[0]
        else:
            error = ask(server, input=[message])[1]["error"]
            assert ("no vision tower" if kind == "input_image" else "as input_text") in error["message"]
            assert error["param"] == "input"
            assert f"[{kind}: left out" in work(server, input=[*HI, result])[0]
    data = "data:text/plain;base64," + base64.b64encode(b"Buy milk.").decode()
    file = {"type": "input_file", "filename": "notes.txt", "file_data": data}
    assert "notes.txt:\nBuy milk." in work(server, input=[{"role": "user", "content": [file]}])[0]
