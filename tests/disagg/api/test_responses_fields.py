"""Every field, tool and item of the `openai` SDK's Responses requests is served, ignored or refused.

Whatever the SDK gains fails these tests, until it is listed here.
"""

import base64
import contextlib

import pytest
from openai.types import responses as sdk
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from disagg.api.openai.responses import request
from disagg.checkpoint.hub import resolve
from tests import templates
from tests.disagg.api.sdk_types import example, fields_of, leaves, types_of
from tests.disagg.api.served import Served
from tests.disagg.api.test_agents import HI, prompt, say
from tests.disagg.api.test_responses_api import FUNCTION, ask


@pytest.fixture(scope="module")
def server(smollm):
    with contextlib.closing(Served(resolve(str(smollm)), chat_template=templates.XML)) as served:
        yield served


FIELDS = fields_of(ResponseCreateParamsStreaming)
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
        options = fields_of(leaves(FIELDS[name])[0])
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
    lists = [fields_of(item).get(name) for item in ITEMS for name in ("content", "summary")]
    parts = {example(part)["type"]: example(part) for each in lists for part in leaves(each)}
    texts = {"input_text", "output_text", "refusal", "summary_text", "reasoning_text"}
    assert parts.keys() == texts | {"input_image", "input_file", "input_audio", "input_video_reference"}
    assert types_of(fields_of(sdk.response_input_param.FunctionCallOutput)["output"]) <= parts.keys()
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
