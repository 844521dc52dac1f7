"""Small requests with the fields, items and tool kinds that real coding agents send.

Each function returns an agent's request after so many rounds of reasoning, a call and its result.
`make test-agents` checks that the real requests have no field that these lack.
"""

import base64
import json

from tests.schemas import record

MODEL = "qwen"
SYSTEM, TASK = "You edit files.", "Fix box.toml."
THOUGHT, REMARK, RESULT = "I must look.", "One moment.", "size = 3"
ARGUMENTS = {"path": "box.toml"}
_SCHEMA = record(path={"type": "string"})
_READ = {"name": "read", "description": "Reads a file."}
_CACHED = {"cache_control": {"type": "ephemeral"}}
# What these fields hold is the client's own.
_OPAQUE = {"parameters", "input_schema", "client_metadata"}


def _text(text, kind="text"):
    return {"type": kind, "text": text}


def _message(role, text):
    return {"type": "message", "id": "msg_1", "role": role, "content": [_text(text, "input_text")]}


def codex(rounds):
    items = [
        _message("developer", SYSTEM),
        _message("developer", "Stay in this folder."),
        _message("user", TASK),
    ]
    done = {"id": "item_1", "status": "completed"}
    sealed = "disagg.base64:" + base64.b64encode(THOUGHT.encode()).decode()
    thought = {"summary": [], "content": [_text(THOUGHT, "reasoning_text")], "encrypted_content": sealed}
    remark = _text(REMARK, "output_text") | {"annotations": []}
    for number in range(rounds):
        function, custom = {"call_id": f"read_{number}"}, {"call_id": f"patch_{number}"}
        member = {"call_id": f"goal_{number}"}
        items += [
            {"type": "reasoning", "id": "item_1"} | thought,
            {"type": "message", "role": "assistant", "content": [remark]} | done,
            {"type": "function_call", "name": "read", "arguments": json.dumps(ARGUMENTS)} | function | done,
            {"type": "custom_tool_call", "name": "patch", "input": "+a"} | custom | done,
            {"type": "function_call", "namespace": "goals", "name": "get", "arguments": "{}"} | member | done,
            {"type": "function_call_output", "id": "item_1", "output": RESULT} | function,
            {"type": "custom_tool_call_output", "id": "item_1", "output": "Done."} | custom,
            {"type": "function_call_output", "id": "item_1", "output": "No goal."} | member,
        ]
    read = {"type": "function", **_READ, "strict": False, "parameters": _SCHEMA}
    goal = read | {"name": "get", "parameters": record()}
    grammar = {
        "type": "grammar",
        "syntax": "lark",
        "definition": 'start: "+" /(.+)/ LF?\n%import common.LF\n',
    }
    return {
        "model": MODEL,
        "stream": True,
        "input": items,
        "tools": [
            read,
            {"type": "namespace", "name": "goals", "description": "Keeps goals.", "tools": [goal]},
            {"type": "custom", "name": "patch", "description": "Adds a line.", "format": grammar},
            {"type": "web_search", "external_web_access": False, "search_content_types": ["text", "image"]},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "text": {"verbosity": "low"},
        "client_metadata": {"turn_id": str(rounds)},
    }


def claude(rounds):
    place = "You are in a project."
    messages = [
        {"role": "user", "content": [_text(TASK)]},
        {"role": "system", "content": place if rounds else [_text(place) | _CACHED]},
    ]
    for number in range(rounds):
        thought = {"type": "thinking", "thinking": THOUGHT, "signature": ""}
        call = {"type": "tool_use", "id": f"call_{number}", "name": "read", "input": ARGUMENTS}
        result = {"type": "tool_result", "tool_use_id": f"call_{number}", "content": RESULT}
        search = {"type": "tool_use", "id": f"search_{number}", "name": "search", "input": {}}
        reference = {"type": "tool_reference", "tool_name": f"later_{number}"}
        found = {"type": "tool_result", "tool_use_id": search["id"], "content": [reference]}
        messages += [
            {"role": "assistant", "content": [thought, _text(REMARK), call, search]},
            {"role": "user", "content": [result, found | (_CACHED if number == rounds - 1 else {})]},
        ]
    # A tool that a search has found joins the list in the next request.
    deferred = {"description": "Is loaded on demand.", "input_schema": _SCHEMA, "defer_loading": True}
    later = [deferred | {"name": f"later_{number}"} for number in range(rounds + 1)]
    return {
        "model": MODEL,
        "stream": True,
        "system": [_text(f"x-anthropic-billing-header: cc_version=2.1.{rounds};"), _text(SYSTEM) | _CACHED],
        "messages": messages,
        "tools": [_READ | {"input_schema": _SCHEMA}, *later, {"name": "search", "input_schema": record()}],
        "metadata": {"user_id": "someone"},
        "max_tokens": 100,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }


def _chat(rounds, content):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": content(TASK)}]
    for number in range(rounds):
        function = {"name": "read", "arguments": json.dumps(ARGUMENTS)}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": REMARK, "reasoning_content": THOUGHT, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": content(RESULT)},
        ]
    return {
        "model": MODEL,
        "stream": True,
        "stream_options": {"include_usage": True},
        "messages": messages,
        "tools": [{"type": "function", "function": _READ | {"parameters": _SCHEMA}}],
        "max_tokens": 100,
    }


def opencode(rounds):
    return _chat(rounds, str) | {"tool_choice": "auto"}


def qwen(rounds):
    body = _chat(rounds, lambda text: [_text(text)])
    body["tools"].append(
        {"type": "function", "function": {"name": "goal", "description": "Has no parameters."}}
    )
    return body


SHAPES = {
    "codex": ("/v1/responses", codex),
    "claude": ("/v1/messages", claude),
    "opencode": ("/v1/chat/completions", opencode),
    "qwen": ("/v1/chat/completions", qwen),
}


def fields(value, path=""):
    """Returns the path of every field in a body. A path names the `type` of each object on its way."""
    if isinstance(value, list):
        return {field for item in value for field in fields(item, path + "[]")}
    if not isinstance(value, dict):
        return {path}
    kind = f"<{value['type']}>" if "type" in value else ""
    opaque = _OPAQUE | ({"input"} if kind == "<tool_use>" else set())
    nested = (fields(None if key in opaque else each, f"{path}{kind}.{key}") for key, each in value.items())
    return set().union(*nested)
