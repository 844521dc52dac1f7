"""The content blocks of a Messages request, and what the model is shown for each."""

import json
from typing import Annotated, Any, Literal, TypeGuard

from pydantic import BaseModel, BeforeValidator, Field

from disagg.api.chat_parts import left_out, picture_part, tool_found
from disagg.api.tools import Json


def _listed(content: object) -> object:
    """Returns `content` as a list of content blocks. Refuses container uploads."""
    if not isinstance(content, list):
        return [] if content is None else [{"type": "text", "text": content}]
    for block in content:
        if _is(block, "container_upload"):
            raise ValueError("the server has no containers: send the file's text as a document")
    return content


def _without_images(content: object) -> object:
    if isinstance(content, list) and any(_is(block, "image") for block in content):
        raise ValueError("an image must be a block of a user's message or of a tool's result")
    return content


def _is(block: object, kind: str) -> TypeGuard[Json]:
    return isinstance(block, dict) and block.get("type") == kind


def with_notes(content: object) -> object:
    """Returns a tool's result with a text note in place of each PDF and stored file.

    Its images are flagged as a tool's, and become notes later if they cannot be shown.
    """
    if not isinstance(content, list):
        return content
    return [block | {"from_tool": True} if _is(block, "image") else _or_note(block) for block in content]


def _or_note(block: object) -> object:
    if not isinstance(block, dict):
        return block
    kind = block.get("type")
    if kind == "image" or (kind == "document" and not _is_text(block.get("source"))):
        return block | {"type": "text", "text": left_out(kind)}
    if kind == "document":
        inner = block["source"].get("content")
        noted = [_or_note(each) for each in inner] if isinstance(inner, list) else inner
        return block | {"source": block["source"] | {"content": noted}}
    return block


def _is_text(source: object) -> TypeGuard[Json]:
    return isinstance(source, dict) and source.get("type") in ("text", "content")


LISTED, TYPED = BeforeValidator(_listed), Field(discriminator="type")


class Marked(BaseModel):
    """A content block that the client may mark for caching, with `cache_control`."""

    cache_control: Json | None = None

    def _part(self, text: str) -> Json:
        return {"type": "text", "text": text, "cache_control": self.cache_control}


class Text(Marked):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return self._part(self.text)


Texts = Annotated[list[Text], Field(fail_fast=True), LISTED, BeforeValidator(_without_images)]


class Image(Marked):
    type: Literal["image"]
    source: Any = None  # a tool's image is never refused, whatever its source
    from_tool: bool = False

    def part(self) -> Json:
        url = None
        match self.source:
            case {"type": "base64", "data": str(data)}:
                url = f"data:;base64,{data}"  # the file says what its format is
            case {"type": "url", "url": str(given)}:
                url = given
        return self._part("") | picture_part("image", url, from_tool=self.from_tool)


def _quoted(tag: str, texts: list[Text], **about: str | None) -> str:
    """Returns `texts` inside an XML-like tag, after a "name: value" line for each field of `about`."""
    lines = [f"{name}: {value}" for name, value in about.items() if value]
    return "\n".join([f"<{tag}>", *lines, *(each.text for each in texts), f"</{tag}>"])


def _blocks_of_source(source: object) -> object:
    if not _is_text(source):
        raise ValueError(
            "a PDF, a URL or a stored file cannot be read: send its text, in a source of type text"
        )
    return source.get("data" if source["type"] == "text" else "content")


class Document(Marked):
    type: Literal["document"]
    source: Annotated[Texts, BeforeValidator(_blocks_of_source)]
    title: str | None = None
    context: str | None = None

    def part(self) -> Json:
        return self._part(_quoted("document", self.source, title=self.title, context=self.context))


class SearchResult(Marked):
    type: Literal["search_result"]
    content: Texts
    source: str
    title: str

    def part(self) -> Json:
        return self._part(_quoted("search_result", self.content, title=self.title, source=self.source))


class _ToolReference(Marked):
    type: Literal["tool_reference"]
    tool_name: str

    def part(self) -> Json:
        return self._part(tool_found(self.tool_name)) | {"tool_name": self.tool_name}


class _BrowserState(Marked):
    type: Literal["browser_state"]
    tabs: Any
    state_changes: Any = None

    def part(self) -> Json:
        return self._part(_as_json({"tabs": self.tabs, "state_changes": self.state_changes}))


class Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class Call(Marked):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: Json

    def as_chat(self) -> Json:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.input}}


class Result(Marked):
    tool_use_id: str

    def _message(self, parts: list[Json]) -> Json:
        marked = {"cache_control": self.cache_control}
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts, **marked}


_InResult = Annotated[Text | Image | Document | SearchResult | _ToolReference | _BrowserState, TYPED]
_STATES = {"failed": "The tool call failed.", "running": "The tool call is still running."}


class ToolResult(Result):
    type: Literal["tool_result", "mcp_tool_result"]
    content: Annotated[list[_InResult], Field(fail_fast=True), LISTED, BeforeValidator(with_notes)] = []
    is_error: bool | None = None
    status: Literal["running", "completed", "failed"] | None = None

    def as_chat(self) -> Json:
        state = _STATES.get("failed" if self.is_error else self.status or "completed")
        notice = [{"type": "text", "text": state}] if state else []
        return self._message(notice + [block.part() for block in self.content])


class HostedResult(Result):
    """The result of a tool that Anthropic's servers ran, in a conversation that began there."""

    type: Literal[
        "advisor_tool_result",
        "bash_code_execution_tool_result",
        "code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "web_fetch_tool_result",
        "web_search_tool_result",
    ]
    content: Any

    def as_chat(self) -> Json:
        return self._message([{"type": "text", "text": _as_json(self.content)}])


def _as_json(value: object) -> str:
    return json.dumps(_readable(value), ensure_ascii=False)


def _readable(value: object) -> object:
    """Returns a JSON value without its nulls, or the encrypted or binary data that no model reads."""
    if isinstance(value, list):
        return [_readable(item) for item in value]
    if not isinstance(value, dict):
        return value
    binary = value.get("type") == "base64" or value.get("file_type") in ("image", "pdf")
    return {
        key: _readable(item)
        for key, item in value.items()
        if not (item is None or key.startswith("encrypted_") or (binary and key in ("data", "content")))
    }
