"""`Chat`: the request with messages and tools into which every chat API and `LLM.chat` are translated."""

import json
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from disagg.api.chat_parts import Attachment, in_current_form, is_picture, join_parts, note_marks, with_texts
from disagg.api.thinking import ThinkingFields, with_both_switches
from disagg.api.tools import Json, Open, PastCall, ToolUse
from disagg.errors import InvalidRequestError
from disagg.images.expansion import Expansion
from disagg.settings.options import FrontEndOptions
from disagg.text import Tokenizer
from disagg.text.answer import AnswerForm
from disagg.text.formats import parser_for, reasoning_for
from disagg.text.pictured_template import Markup, defused, flag, without_flags
from disagg.text.rendering import Rendered, Renderer
from disagg.text.system_messages import fit_system_messages
from disagg.text.template import ChatTemplate
from disagg.text.tool_results import order_results


class _Message(Open):
    role: str
    content: str | None = ""
    tool_calls: Annotated[list[PastCall], Field(fail_fast=True)] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    # All the parts of a content that has pictures, until `Chat.place_pictures` makes them its text.
    pictured_parts: Any = Field(default=None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _as_text(cls, message: object) -> object:
        if not isinstance(message, dict):
            return message
        message = in_current_form(message)
        message.pop("pictured_parts", None)
        if isinstance(parts := message.get("content"), list) and any(map(is_picture, parts)):
            message |= {"pictured_parts": parts, "content": [part for part in parts if not is_picture(part)]}
        return note_marks(message)

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        return join_parts(content)

    @model_validator(mode="after")
    def _as_templates_expect(self) -> Self:
        self.tool_calls = self.tool_calls or None
        self.reasoning = self.reasoning_content = self.reasoning or self.reasoning_content
        return self


class Turn(NamedTuple):
    """A chat's rendered prompt, and the form that its answer may take."""

    text: str
    marks: list[int]  # offsets in `text`; the last one starts the generation prompt
    form: AnswerForm
    expansion: Expansion | None = None  # once the text is tokenized, if it has pictures


class Chat(ToolUse, ThinkingFields):
    """The fields of a request that determine a chat's prompt and the form of its answer."""

    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json = Field({})
    documents: list[dict[str, str]] = Field([], fail_fast=True)
    mm_processor_kwargs: Json = Field({})

    def attachments(self) -> list[Attachment]:
        """Returns the chat's pictures. If it has any, `place_pictures` must come before `render`."""
        parts = (part for message in self.messages for part in message.pictured_parts or ())
        return [part["attachment"] for part in parts if is_picture(part)]

    def place_pictures(self, notes: Sequence[str | None]) -> None:
        """Replaces each picture with its item of `notes`, or with its flag if that item is None."""
        texts = [
            (defused(note), False) if note else (flag(number), True) for number, note in enumerate(notes)
        ]
        for index, message in enumerate(self.messages):
            if parts := message.pictured_parts:
                count = sum(map(is_picture, parts))
                parts = [part | {"text": defused(part["text"])} for part in parts]
                content, texts = with_texts(parts, texts[:count]), texts[count:]
                self.messages[index] = _Message.model_validate(message.model_dump() | {"content": content})
            else:
                message.content = defused(message.content or "")

    def render(
        self, renderer: Renderer, tokenizer: Tokenizer, options: FrontEndOptions, markup: Markup | None = None
    ) -> Future[Rendered]:
        """Starts rendering the prompt in the sandbox, and drops the fields that only the rendering needs.

        `markup` is the model's spelling of a picture. It is needed if `place_pictures` has written flags.
        """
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
        rendered = renderer.render(template, messages, variables, markup)
        last = self.messages[-1]
        # Only the last message is kept, for `echo`.
        self.messages = [_Message(role=last.role, content=without_flags(last.content or ""))]
        self.chat_template_kwargs, self.documents = {}, []
        return rendered

    def turn(
        self, rendered: Rendered, tokenizer: Tokenizer, options: FrontEndOptions, *, split_reasoning: bool
    ) -> Turn:
        """Returns the rendered prompt with the form of its answer.

        With `split_reasoning`, reasoning is split from the content even if the server has no reasoning
        parser.
        """
        template, text, marks = tokenizer.template(bool(self.tools)), rendered.text, rendered.marks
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
