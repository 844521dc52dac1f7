"""`Chat`: the request with messages and tools into which every chat API and `LLM.chat` are translated."""

import json
from concurrent.futures import Future
from typing import Annotated, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from disagg.api.thinking import ThinkingFields, with_both_switches
from disagg.api.tools import Json, Open, PastCall, ToolUse
from disagg.errors import InvalidRequestError
from disagg.settings.options import FrontEndOptions
from disagg.text import Tokenizer
from disagg.text.answer import AnswerForm
from disagg.text.formats import parser_for, reasoning_for
from disagg.text.marks import MARKS, PREAMBLE, PREAMBLE_CHARS
from disagg.text.rendering import Rendered, Renderer
from disagg.text.system_messages import fit_system_messages
from disagg.text.template import ChatTemplate
from disagg.text.tool_results import order_results

TEXT_ONLY = "the server takes only text, so describe it in words or leave it out"
_BILLING = "x-anthropic-billing-header"


class _Message(Open):
    role: str
    content: str | None = ""
    tool_calls: Annotated[list[PastCall], Field(fail_fast=True)] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_text(cls, message: object) -> object:
        return _note_marks(_in_current_form(message)) if isinstance(message, dict) else message

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        return join_parts(content)

    @model_validator(mode="after")
    def _as_templates_expect(self) -> Self:
        self.tool_calls = self.tool_calls or None
        self.reasoning = self.reasoning_content = self.reasoning or self.reasoning_content
        return self


def _in_current_form(message: Json) -> Json:
    """Returns a message with its role, tool calls, reasoning and text each normalized to one form."""
    if message.get("audio"):
        raise ValueError(f"audio cannot be read: {TEXT_ONLY}")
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
        parts = [_or_note(part) for part in parts]
    if thoughts := [part.get("thinking") for part in parts if _is_thought(part)]:
        message["reasoning"] = join_parts(thoughts)
        parts = [part for part in parts if not _is_thought(part)]
    return message | {"content": without_billing_line(parts) if role in ("system", "developer") else parts}


def _or_note(part: Json) -> Json:
    kind = part.get("type", "text")
    return part if kind == "text" else part | {"type": "text", "text": left_out(kind)}


def left_out(kind: object) -> str:
    """Returns the note that replaces a non-text part of a tool's result.

    A client cannot take back what a tool has returned, so refusing the part would end the conversation.
    """
    return f"[{kind}: left out, because this model reads only text]"


def _is_thought(part: Json) -> bool:
    return part.get("type") == "thinking"


def _as_part(part: object) -> Json:
    """Returns a part of a message's content, as a text part if it is any kind of text."""
    if not isinstance(part, dict):
        return {"type": "text", "text": part}
    match part.get("type"):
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


def _note_marks(message: Json) -> Json:
    """Returns the message with the text offsets at which its prefix is worth caching.

    Those are the end of each part that the client marked, and the end of the preamble: the last long part
    that other parts follow. `text/marks.py` reads them.
    """
    content, marks, end, preamble = message.get("content"), [], -1, 0
    parts = content if isinstance(content, list) else [content]
    for number, part in enumerate(parts, 1):
        text = part.get("text") if isinstance(part, dict) else part
        end += 1 + (length := len(text) if isinstance(text, str) else 0)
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
            raise ValueError(f"a part of type {str(kind)[:64]!r} cannot be read: {TEXT_ONLY}")
        if not isinstance(part.get("text"), str):
            raise ValueError("the text of a part must be a string")
    return "\n".join(part["text"] for part in parts)


class Turn(NamedTuple):
    """A chat's rendered prompt, and the form that its answer may take."""

    text: str
    marks: list[int]  # offsets in `text`; the last one starts the generation prompt
    form: AnswerForm


class Chat(ToolUse, ThinkingFields):
    """The fields of a request that determine a chat's prompt and the form of its answer."""

    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json = Field({})
    documents: list[dict[str, str]] = Field([], fail_fast=True)

    def render(self, renderer: Renderer, tokenizer: Tokenizer, options: FrontEndOptions) -> Future[Rendered]:
        """Starts rendering the prompt in the sandbox, and drops the fields that only the rendering needs."""
        template = tokenizer.template(bool(self.tools))
        variables = self._variables(template, options)
        if self.tools and not template.renders_tools:
            raise InvalidRequestError(
                "the chat template cannot render tools: give the server one that can, with --chat-template",
                "tools",
            )
        if self.documents and "documents" not in template.source:
            raise InvalidRequestError("the chat template cannot render documents", "documents")
        given = fit_system_messages([message.model_dump() for message in self.messages], template)
        messages = [dict(message) for message in order_results(given)]
        if parser := parser_for(template.source, options.tool_call_parser):
            parser.fit_chat(messages, variables, template.source)
        rendered = renderer.render(template, messages, variables)
        last = self.messages[-1]
        self.messages = [_Message(role=last.role, content=last.content)]  # kept for `echo`
        self.chat_template_kwargs, self.documents = {}, []
        return rendered

    def turn(
        self, rendered: Rendered, tokenizer: Tokenizer, options: FrontEndOptions, *, split_reasoning: bool
    ) -> Turn:
        """Returns the rendered prompt with the form of its answer.

        With `split_reasoning`, reasoning is split from the content even if the server has no reasoning
        parser.
        """
        template, (text, marks) = tokenizer.template(bool(self.tools)), rendered
        parser = parser_for(template.source, options.tool_call_parser)
        reasoning = reasoning_for(template.source, options.reasoning_parser, parser)
        thinking = reasoning.thinking_after(text[marks[-1] :])
        may_think = reasoning.appears_in(template.source) or options.reasoning_parser not in ("none", "auto")
        if thinking == "optional" and not (may_think or reasoning.messages):
            thinking = "none"
        split_reasoning |= options.reasoning_parser != "none" or bool(reasoning.messages)
        form = AnswerForm(thinking, split_reasoning, reasoning=reasoning)
        return Turn(text, marks, self.with_calls(form, parser))

    def _variables(self, template: ChatTemplate, options: FrontEndOptions) -> Json:
        """Returns the variables for the chat template, apart from the messages."""
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt: false", "continue_final_message"
            )
        if self.continue_final_message and self.messages[-1].tool_calls:
            raise InvalidRequestError(
                "a last message with tool calls cannot be continued: send their results after it", "messages"
            )
        if taken := self.chat_template_kwargs.keys() & {"self", "messages"}:
            raise InvalidRequestError(f"chat_template_kwargs cannot set {min(taken)}", "chat_template_kwargs")
        variables: Json = with_both_switches(json.loads(options.default_chat_template_kwargs or "{}"))
        variables |= self.model_dump(include={"add_generation_prompt", "continue_final_message"})
        variables |= with_both_switches(self.thinking_switches())
        if effort := self.effort:
            variables["reasoning_effort"] = effort if effort == "none" else template.nearest_effort(effort)
        if self.tools:
            variables["tools"] = self.shown_tools()
        if self.documents:
            variables["documents"] = self.documents
        return variables | with_both_switches(self.chat_template_kwargs)
