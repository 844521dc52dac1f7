"""The items of a Responses request's input, and the chat messages that they become."""

import base64
import json
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Discriminator, Tag, model_validator

from disagg.api.chat_parts import UNREAD, is_picture, join_parts, left_out, picture_part
from disagg.api.openai.responses.toolbox import OfferedTools, Toolbox
from disagg.api.tools import Json, Open
from disagg.text.parsers.custom_input import INPUT

_TEXTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_MARKS = ("cache_control", "prompt_cache_breakpoint")
_PACKED = "disagg.base64:"
_OWN_SUMMARY = "the server cannot compact a history: send its items, or a summary of them as a message"
_REFUSED = {
    "item_reference": "the server stores no items, so it cannot look up an item_reference: "
    "send store: false, so that your client sends the items themselves",
    "compaction": _OWN_SUMMARY,
    "compaction_trigger": _OWN_SUMMARY,
}
# Item types that are dropped: another server's notes about its hosted tools, which the model is not offered.
_LEFT_OUT = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "reasoning_deadline")
_BOOKKEEPING = {"id", "call_id", "status", "caller", "execution", "fingerprint"}
_OUTCOMES = {"output", "outputs", "result", "results", "error"}
_PICTURES = ("image_generation_call", "video_read_call_output")


def packed_reasoning(text: str) -> str:
    """Returns reasoning as an `encrypted_content`, the only form of it that some clients send back.

    The text is only encoded as base64, not encrypted.
    """
    return _PACKED + base64.b64encode(text.encode()).decode()


def _decoded(encoded: str) -> str | None:
    try:
        return base64.b64decode(encoded, validate=True).decode()
    except ValueError:
        return None


def _text_of(part: Json) -> object:
    """Returns the text of a content part, or None if the part is not text."""
    kind = part.get("type", "text")
    if kind == "input_file":
        head, _, data = str(part.get("file_data") or "").rpartition(",")
        text = _decoded(data) if data and "pdf" not in head else None
        return (
            None
            if text is None or text.startswith("%PDF")
            else f"{part.get('filename') or 'A file'}:\n{text}"
        )
    return part.get("refusal") if kind == "refusal" else part.get("text") if kind in _TEXTS else None


def _url_of(picture: object) -> object:
    """Returns the URL of an image or a screenshot. Some clients nest it, as in a chat completion."""
    url = picture.get("image_url") if isinstance(picture, dict) else None
    return url.get("url") if isinstance(url, dict) else url


def _chat_content(content: object, *, from_tool: bool = False) -> object:
    """Converts an item's content to chat parts, with their cache marks. A tool's other media become notes."""
    if not isinstance(content, list):
        return "" if content is None else content
    parts = []
    for given in content:
        part = given if isinstance(given, dict) else {"text": given}
        marks = {mark: part[mark] for mark in _MARKS if mark in part}
        if part.get("type") == "input_image":
            parts.append(picture_part("input_image", _url_of(part), field="input") | marks)
            continue
        if not isinstance(text := _text_of(part), str):
            if not from_tool:
                kind = str(part.get("type"))[:64]
                raise ValueError(
                    f"a part of type {kind!r} cannot be read: {UNREAD}, or send it as input_text"
                )
            text = left_out(part.get("type"))
        parts.append({"type": "text", "text": text} | marks)
    return parts


_Text = Annotated[str, BeforeValidator(lambda content: join_parts(content, _TEXTS))]


class _Message(BaseModel):
    role: str
    content: Annotated[str | list[Json], BeforeValidator(lambda content: _chat_content(content))]


class _Call(BaseModel):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    arguments: str


class _CustomCall(_Call):
    input: str


class _Result(BaseModel):
    call_id: str | None = None
    output: Annotated[str | list[Json], BeforeValidator(lambda output: _chat_content(output, from_tool=True))]


class _Reasoning(BaseModel):
    content: _Text = ""
    summary: _Text = ""
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        packed = self.encrypted_content or ""
        unpacked = packed.startswith(_PACKED) and _decoded(packed.removeprefix(_PACKED))
        return self.content or unpacked or self.summary


class _Hosted(Open):
    """A call of a hosted tool, its result, or both, from a history that began on another server.

    The calls of a client's own `tool_search` are such items too.
    """

    type: str

    @property
    def _fields(self) -> Json:
        return {name: value for name, value in (self.model_extra or {}).items() if value is not None}

    @property
    def call_id(self) -> str:
        return str(self._fields.get("call_id") or self._fields.get("id") or "")

    @property
    def arguments(self) -> Json:
        if isinstance(own := self._fields.get("arguments"), dict):
            return own
        return {name: value for name, value in self._fields.items() if name not in _BOOKKEEPING | _OUTCOMES}

    @property
    def result(self) -> str | list[Json] | None:
        """The content of the tool's result, or None if the result comes in an item of its own."""
        if "call_id" in self._fields and not self.type.endswith("_output"):
            return None
        if self.type == "computer_call_output":
            return [picture_part(self.type, _url_of(self._fields.get("output")), field="input")]
        if self.type in _PICTURES:
            return left_out(self.type)
        found = [value for name, value in self._fields.items() if name in _OUTCOMES]
        texts = [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in found]
        return "\n".join(texts) or str(self._fields.get("status", ""))


class MoreTools(BaseModel):
    """An input item that adds tools: `additional_tools`, or the result of a tool search."""

    type: str
    call_id: str | None = None
    tools: OfferedTools

    @property
    def answers_search(self) -> bool:
        return self.type == "tool_search_output" and bool(self.call_id)


class Effort(BaseModel):
    effort: str | None = None


class Configuration(BaseModel):
    """A `configuration_update` item, which may change the reasoning effort but not the tools."""

    reasoning: Effort | None = None
    tools: Any = None

    @model_validator(mode="after")
    def _keeps_the_tools(self) -> Self:
        if self.tools:
            raise ValueError("a configuration_update cannot change the tools: send them all as tools")
        return self


class _Time(BaseModel):
    current_time: str


class _Other(BaseModel):
    type: str | None = None


def _only_if_left_out(item: _Other) -> _Other:
    if item.type not in _LEFT_OUT:
        unknown = f"the server knows no item of the type {str(item.type)[:64]!r}: send its text as a message"
        raise ValueError(_REFUSED.get(item.type or "item_reference", unknown))
    return item


_TAGS = {
    **{kind: kind for kind in ("message", "reasoning", "function_call", "custom_tool_call")},
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "result"),
    **dict.fromkeys(("additional_tools", "tool_search_output"), "tools"),
    **dict.fromkeys(("program", "program_output"), "hosted"),
    "configuration_update": "configuration",
    "current_time_reminder": "time",
}


def _tag(item: object) -> str:
    """Returns the tag of the branch of `Item` that validates an input item."""
    if not isinstance(item, dict):
        return "message"
    kind = str(item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message"))
    return _TAGS.get(kind, "hosted" if kind.endswith(("_call", "_call_output")) else "item")


Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_FunctionCall, Tag("function_call")]
    | Annotated[_CustomCall, Tag("custom_tool_call")]
    | Annotated[_Result, Tag("result")]
    | Annotated[_Hosted, Tag("hosted")]
    | Annotated[MoreTools, Tag("tools")]
    | Annotated[Configuration, Tag("configuration")]
    | Annotated[_Time, Tag("time")]
    | Annotated[_Other, AfterValidator(_only_if_left_out), Tag("item")],
    Discriminator(_tag),
]


class _History:
    """Converts input items to chat messages. An answer's reasoning, text and calls merge into one message."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.messages: list[Json] = []
        self._toolbox = toolbox

    def add(self, item: Item) -> None:
        match item:
            case _Message(role="assistant", content=content):
                parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
                self._turn()["content"] += [part for part in parts if part["text"] or is_picture(part)]
            case _Message():
                self.messages.append({"role": item.role, "content": item.content})
            case _Reasoning():
                self._turn()["reasoning"].append(item.text)
            case _FunctionCall() | _CustomCall():
                arguments = item.arguments if isinstance(item, _FunctionCall) else {INPUT: item.input}
                self._call(item.call_id, self._toolbox.name(item.namespace, item.name), arguments)
            case _Result():
                self._result(item.call_id, item.output)
            case _Hosted():
                if not item.type.endswith("_output"):
                    self._call(item.call_id, item.type.removesuffix("_call"), item.arguments)
                if (result := item.result) is not None:
                    self._result(item.call_id, result)
            case MoreTools() if item.answers_search:
                self._result(item.call_id, self._toolbox.found(item.tools))
            case _Time():
                self.messages.append({"role": "system", "content": f"The time is {item.current_time}."})

    def _turn(self) -> Json:
        """Returns the last message if it is the assistant's, and otherwise starts an assistant message."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": [], "reasoning": [], "tool_calls": []})
        return self.messages[-1]

    def _call(self, call_id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        self._turn()["tool_calls"].append({"id": call_id, "type": "function", "function": function})

    def _result(self, call_id: str | None, content: str | list[Json]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})


def as_messages(items: list[Item], toolbox: Toolbox) -> list[Json]:
    history = _History(toolbox)
    for item in items:
        history.add(item)
    for message in history.messages:
        if message["role"] == "assistant":
            message["reasoning"] = "".join(message["reasoning"])
    return history.messages
