"""A chat with its tools: the one request that every API and `LLM.chat` are translated into."""

import json
from concurrent.futures import Future
from typing import Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from disagg.api.tools import Json, Open, PastCall, ToolUse
from disagg.errors import InvalidRequestError
from disagg.options import FrontEndOptions
from disagg.text import Tokenizer
from disagg.text.answer import AnswerForm
from disagg.text.marks import MARKS
from disagg.text.parsers import reasoning
from disagg.text.rendering import Rendered, Renderer
from disagg.text.system_messages import fit_system_messages
from disagg.text.template import ChatTemplate


class _Message(Open):
    role: str
    content: str | None = ""
    tool_calls: list[PastCall] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @field_validator("role")
    @classmethod
    def _older_name(cls, role: str) -> str:
        return "system" if role == "developer" else role

    @model_validator(mode="before")
    @classmethod
    def _note_marks(cls, message: object) -> object:
        """A client marks the end of a part of the content, or of the whole message, as worth caching."""
        if not isinstance(message, dict):
            return message
        content, marks, end = message.get("content"), [], -1
        for part in content if isinstance(content, list) else [content]:
            text = part.get("text") if isinstance(part, dict) else part
            end += 1 + (len(text) if isinstance(text, str) else 0)
            marks += [end] if _is_marked(part) else []
        marks += [end] if _is_marked(message) else []
        return message | {MARKS: marks} if marks or MARKS in message else message

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        return join_parts(content)

    @model_validator(mode="after")
    def _as_templates_expect(self) -> Self:
        self.tool_calls = self.tool_calls or None
        self.reasoning = self.reasoning_content = self.reasoning or self.reasoning_content
        return self


def _is_marked(block: object) -> bool:
    return isinstance(block, dict) and any(map(block.get, ("cache_control", "prompt_cache_breakpoint")))


def join_parts(content: object, kinds: tuple[str, ...] = ("text",)) -> object:
    if not isinstance(content, list):
        return "" if content is None else content
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    for part in parts:
        if part.get("type", kinds[0]) not in kinds or not isinstance(part.get("text"), str):
            raise ValueError(f"only text parts are supported, and this {part.get('type')} part has none")
    return "\n".join(part["text"] for part in parts)


class Turn(NamedTuple):
    text: str
    marks: list[int]  # as in `Rendered`
    form: AnswerForm


class Chat(ToolUse):
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json = Field({})
    documents: list[dict[str, str]] = Field([], fail_fast=True)

    def render(self, renderer: Renderer, tokenizer: Tokenizer, options: FrontEndOptions) -> Future[Rendered]:
        """Start rendering the prompt, and drop the fields that nothing else needs."""
        template = tokenizer.template(bool(self.tools))
        variables = self._variables(template, options)
        if self.tools and not template.renders_tools:
            raise InvalidRequestError(
                "the chat template cannot render tools: give the server one that can, with --chat-template",
                "tools",
            )
        if self.documents and "documents" not in template.source:
            raise InvalidRequestError("the chat template cannot render documents", "documents")
        messages = fit_system_messages([message.model_dump() for message in self.messages], template)
        rendered = renderer.render(template, messages, variables)
        last = self.messages[-1]
        self.messages = [_Message(role=last.role, content=last.content)]  # which a reply may echo
        self.chat_template_kwargs, self.documents = {}, []
        return rendered

    def turn(
        self, rendered: Rendered, tokenizer: Tokenizer, options: FrontEndOptions, *, split_reasoning: bool
    ) -> Turn:
        """With `split_reasoning`, it is split whether or not the server has a reasoning parser."""
        template, (text, marks) = tokenizer.template(bool(self.tools)), rendered
        thinking = reasoning.thinking_after(text[marks[-1] :])
        may_think = reasoning.OPEN in template.source or options.reasoning_parser not in ("none", "auto")
        if thinking == "optional" and not may_think:
            thinking = "none"
        split_reasoning |= options.reasoning_parser != "none"
        return Turn(text, marks, self.answer_form(thinking, split_reasoning, template.source, options))

    def _variables(self, template: ChatTemplate, options: FrontEndOptions) -> Json:
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt: false", "continue_final_message"
            )
        if taken := self.chat_template_kwargs.keys() & {"self", "messages"}:
            raise InvalidRequestError(f"chat_template_kwargs cannot set {min(taken)}", "chat_template_kwargs")
        variables: Json = json.loads(options.default_chat_template_kwargs or "{}")
        variables |= self.model_dump(include={"add_generation_prompt", "continue_final_message"})
        if effort := self.reasoning_effort:
            thinks = effort != "none"
            level = template.nearest_effort(effort) if thinks else effort
            variables |= {"reasoning_effort": level, "enable_thinking": thinks}
        if self.tools:
            variables["tools"] = self.shown_tools()
        if self.documents:
            variables["documents"] = self.documents
        return variables | self.chat_template_kwargs
