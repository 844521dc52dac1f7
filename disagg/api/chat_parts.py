"""Normalizes the parts of a chat message's content, notes their cache marks, and joins them into one text."""

from typing import NamedTuple

from disagg.api.tools import Json
from disagg.text.marks import MARKS, PREAMBLE, PREAMBLE_CHARS

UNREAD = "the server takes no audio, video or files, so describe it in words or leave it out"
_BILLING = "x-anthropic-billing-header"
_PICTURE = "image"  # the `type` of a picture's part, once it is normalized
# The keys under which a picture's part may have its source: OpenAI's, vLLM's and transformers'.
_SOURCES = ("image_url", "image_pil", "image", "url", "path")
_TIGHT = "disagg_tight"  # a text part with this key is joined to the previous part without a newline


class Attachment(NamedTuple):
    """A picture as a request gives it."""

    source: object  # what `images.sources.Sources` reads
    kind: str = "image"  # what the request's API calls such a part
    from_tool: bool = False
    field: str = "messages"


def picture_part(kind: str, source: object, *, from_tool: bool = False, field: str = "messages") -> Json:
    """Returns the normalized part for a picture. Each API translates its own parts into this form."""
    return {"type": _PICTURE, "text": "", "attachment": Attachment(source, kind, from_tool, field)}


def is_picture(part: Json) -> bool:
    return isinstance(part.get("attachment"), Attachment)


def with_texts(parts: list[Json], texts: list[tuple[str, bool]]) -> list[Json]:
    """Returns the parts with the next of `texts` in place of each picture.

    Each item of `texts` is a text, and whether that text is a flag from `pictured_template.flag`. A flag is
    joined to its neighbours without newlines, as a template joins a picture.
    """
    replaced, after_flag, remaining = [], False, iter(texts)
    for part in parts:
        text, is_flag = next(remaining) if is_picture(part) else (part["text"], False)
        replaced.append(
            part | {"type": "text", "text": text, "attachment": None, _TIGHT: is_flag or after_flag}
        )
        after_flag = is_flag
    return replaced


def in_current_form(message: Json) -> Json:
    """Returns a message with its role, tool calls, reasoning and text each normalized to one form."""
    if message.get("audio"):
        raise ValueError(f"audio cannot be read: {UNREAD}")
    role, content = message.get("role"), message.get("content") or message.get("refusal")
    message = dict(message)
    if role in ("developer", "function"):
        message["role"] = "system" if role == "developer" else "tool"
    if call := message.pop("function_call", None):
        message["tool_calls"] = message.get("tool_calls") or [{"type": "function", "function": call}]
    if not isinstance(content, str | list):
        return message
    parts = [_as_part(each) for each in (content if isinstance(content, list) else [content])]
    if role in ("tool", "function"):
        parts = [_from_tool(part) for part in parts]
    elif role != "user" and any(map(is_picture, parts)):
        raise ValueError("an image must be in a user's message or in a tool's result")
    if thoughts := [part.get("thinking") for part in parts if _is_thought(part)]:
        message["reasoning"] = join_parts(thoughts)
        parts = [part for part in parts if not _is_thought(part)]
    return message | {"content": without_billing_line(parts) if role in ("system", "developer") else parts}


def _from_tool(part: Json) -> Json:
    """Returns a part of a tool's result in a form that is never refused."""
    if is_picture(part):
        return part | {"attachment": part["attachment"]._replace(from_tool=True)}
    kind = part.get("type", "text")
    return part if kind == "text" else part | {"type": "text", "text": left_out(kind)}


def left_out(kind: object, reason: str = "this model cannot read it") -> str:
    """Returns the note that replaces a part of a tool's result that the model cannot be shown.

    A client cannot take back what a tool has returned, so refusing the part would end the conversation.
    """
    return f"[{kind}: left out, because {reason}]"


def _is_thought(part: Json) -> bool:
    return part.get("type") == "thinking"


def _as_part(part: object) -> Json:
    """Returns a part of a message's content, normalized if it is any kind of text or picture."""
    if not isinstance(part, dict):
        return {"type": "text", "text": part}
    match part.get("type", "image_url" if part.get("image_url") else None):
        case "image_url" | "input_image" | "image_pil" | "image" as kind if not is_picture(part):
            source = next((part[key] for key in _SOURCES if part.get(key) is not None), None)
            return part | picture_part(kind, source.get("url") if isinstance(source, dict) else source)
        case "input_text" | "output_text":
            return part | {"type": "text"}
        case "refusal":
            return part | {"type": "text", "text": part.get("refusal")}
        case "tool_reference":
            return part | {"type": "text", "text": tool_found(part.get("name"))}
    return part


def tool_found(name: object) -> str:
    """Returns the text that the model is shown for a `tool_reference`, the result of a tool search."""
    return f"The tool {name} is available."


def without_billing_line(parts: list[Json]) -> list[Json]:
    """Returns a system message's parts without Claude Code's billing line.

    That line differs in each request, so no prefix would ever be cached. A gateway passes it on to any API.
    """
    kept = []
    for part in parts:
        if not (isinstance(text := part.get("text"), str) and text.startswith(_BILLING)):
            kept.append(part)
        elif rest := text.partition("\n")[2]:
            kept.append(part | {"text": rest})
    return kept


def note_marks(message: Json) -> Json:
    """Returns the message with the text offsets at which its prefix is worth caching.

    Those are the end of each part that the client marked, and the end of the preamble: the last long part
    that other parts follow. `text/marks.py` reads them.
    """
    content, marks, end, preamble = message.get("content"), [], -1, 0
    parts = content if isinstance(content, list) else [content]
    for number, part in enumerate(parts, 1):
        text = part.get("text") if isinstance(part, dict) else part
        end += (number == 1 or len(_gap(part))) + (length := len(text) if isinstance(text, str) else 0)
        marks += [end] if _is_marked(part) else []
        if length >= PREAMBLE_CHARS and number < len(parts):
            preamble = end
    marks += [max(0, end)] if _is_marked(message) else []
    noted = {MARKS: marks, PREAMBLE: preamble}
    return message | {key: value for key, value in noted.items() if value or key in message}


def _is_marked(block: object) -> bool:
    return isinstance(block, dict) and any(map(block.get, ("cache_control", "prompt_cache_breakpoint")))


def join_parts(content: object, kinds: tuple[str, ...] = ("text",)) -> object:
    """Joins a content's parts with newlines. Refuses a part whose type is not among `kinds`."""
    if not isinstance(content, list):
        return "" if content is None else content
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    for part in parts:
        if (kind := part.get("type", kinds[0])) not in kinds:
            raise ValueError(f"a part of type {str(kind)[:64]!r} cannot be read: {UNREAD}")
        if not isinstance(part.get("text"), str):
            raise ValueError("the text of a part must be a string")
    return "".join((_gap(part) if number else "") + part["text"] for number, part in enumerate(parts))


def _gap(part: object) -> str:
    """Returns the text between a part and the one before it."""
    return "" if isinstance(part, dict) and part.get(_TIGHT) else "\n"
