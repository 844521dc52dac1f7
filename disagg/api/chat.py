"""A chat with its tools: the one request that every API and `LLM.chat` are translated into."""

import json
from concurrent.futures import Future
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from disagg.errors import InvalidRequestError
from disagg.options import FrontEndOptions
from disagg.text import Tokenizer
from disagg.text.answer import PARSERS, AnswerForm, Tool, parser_for
from disagg.text.parsers import reasoning
from disagg.text.parsers.json_calls import LlamaCalls
from disagg.text.parsers.loose_json import strict_json
from disagg.text.rendering import Rendered, Renderer

MAX_TOOLS = 1024
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

Json = dict[str, Any]


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")  # templates read further fields


class _Called(_Open):
    name: str
    arguments: Json = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _decode(cls, arguments: object) -> object:
        """Clients send JSON text, and templates want its value. A cut-off call may be replayed too."""
        if not (isinstance(arguments, str) and arguments.strip()):
            return arguments or {}
        try:
            return strict_json(arguments)
        except ValueError:
            return {"invalid_json": arguments}


class _Call(_Open):
    function: _Called


class _Message(_Open):
    role: str
    content: str | None = ""
    tool_calls: list[_Call] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @field_validator("role")
    @classmethod
    def _older_name(cls, role: str) -> str:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        return join_parts(content)

    @model_validator(mode="after")
    def _as_templates_expect(self) -> Self:
        self.tool_calls = self.tool_calls or None
        self.reasoning = self.reasoning_content = self.reasoning or self.reasoning_content
        return self


def join_parts(content: object, kinds: tuple[str, ...] = ("text",)) -> object:
    if not isinstance(content, list):
        return "" if content is None else content
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    for part in parts:
        if part.get("type", kinds[0]) not in kinds or not isinstance(part.get("text"), str):
            raise ValueError(f"only text parts are supported, and this {part.get('type')} part has none")
    return "\n".join(part["text"] for part in parts)


class _Function(BaseModel):
    name: Annotated[str, Field(pattern=r'^[^\s<>"\\]{1,256}$')]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: _Function

    def shown(self) -> Json:
        return {
            "type": self.type,
            "function": self.function.model_dump(exclude={"strict"}, exclude_none=True),
        }


class _Allowed(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[_Tool] = Field(min_length=1)


class _AllowedTools(BaseModel):
    allowed_tools: _Allowed


class Turn(NamedTuple):
    text: str
    generation_prompt: str  # the end of the text, which the template may write otherwise in the next turn
    form: AnswerForm


class Chat(BaseModel):
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    tools: list[_Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json = {}
    documents: list[dict[str, str]] = Field([], fail_fast=True)

    def render(self, renderer: Renderer, tokenizer: Tokenizer, options: FrontEndOptions) -> Future[Rendered]:
        """Start rendering the prompt, and drop the fields that nothing else needs."""
        template, variables = tokenizer.template(bool(self.tools)), self._variables(options)
        if self.tools and not template.renders_tools:
            raise InvalidRequestError(
                "the chat template cannot render tools: give the server one that can, with --chat-template",
                "tools",
            )
        if self.documents and "documents" not in template.source:
            raise InvalidRequestError("the chat template cannot render documents", "documents")
        rendered = renderer.render(template, [message.model_dump() for message in self.messages], variables)
        last = self.messages[-1]
        self.messages = [_Message(role=last.role, content=last.content)]  # which a reply may echo
        self.chat_template_kwargs, self.documents = {}, []
        return rendered

    def turn(
        self, rendered: Rendered, tokenizer: Tokenizer, options: FrontEndOptions, *, split_reasoning: bool
    ) -> Turn:
        """With `split_reasoning`, it is split whether or not the server has a reasoning parser."""
        template, (text, generation_prompt) = tokenizer.template(bool(self.tools)), rendered
        thinking = reasoning.thinking_after(generation_prompt)
        may_think = reasoning.OPEN in template.source or options.reasoning_parser not in ("none", "auto")
        if thinking == "optional" and not may_think:
            thinking = "none"
        split_reasoning |= options.reasoning_parser != "none"
        return Turn(text, generation_prompt, self._form(thinking, split_reasoning, template.source, options))

    def _variables(self, options: FrontEndOptions) -> Json:
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt: false", "continue_final_message"
            )
        if taken := self.chat_template_kwargs.keys() & {"self", "messages"}:
            raise InvalidRequestError(f"chat_template_kwargs cannot set {min(taken)}", "chat_template_kwargs")
        variables: Json = json.loads(options.default_chat_template_kwargs or "{}")
        variables |= self.model_dump(include={"add_generation_prompt", "continue_final_message"})
        if self.reasoning_effort:
            variables |= {
                "reasoning_effort": self.reasoning_effort,
                "enable_thinking": self.reasoning_effort != "none",
            }
        if self.tools:
            variables["tools"] = [tool.shown() for tool in self.tools]
        if self.documents:
            variables["documents"] = self.documents
        return variables | self.chat_template_kwargs

    def _form(
        self, thinking: reasoning.Thinking, split: bool, template: str, options: FrontEndOptions
    ) -> AnswerForm:
        choice, offered = self.tool_choice, {tool.function.name: tool.function for tool in self.tools}
        if len(offered) < len(self.tools):
            raise InvalidRequestError("two tools have one name", "tools")
        mode, chosen = choice, self.tools
        if isinstance(choice, _Tool):
            mode, chosen = "required", [choice]
        elif isinstance(choice, _AllowedTools):
            mode, chosen = choice.allowed_tools.mode, choice.allowed_tools.tools
        names = [tool.function.name for tool in chosen]
        if unknown := [name for name in names if name not in offered]:
            raise InvalidRequestError(
                f"tool_choice names {unknown[0]}, which is not among the tools", "tool_choice"
            )
        if mode == "required" and not names:
            raise InvalidRequestError("tool_choice is required, and there are no tools", "tool_choice")
        if mode == "none" or not names:
            return AnswerForm(thinking, split)
        if not (parser := PARSERS.get(options.tool_call_parser) or parser_for(template)):
            raise InvalidRequestError(
                "the chat template's format of calls is unknown: give the server --tool-call-parser", "tools"
            )
        tools = {
            name: Tool(offered[name].parameters or _NO_PARAMETERS, bool(offered[name].strict))
            for name in names
        }
        # Llama's templates refuse a history with two calls in a turn.
        parallel = self.parallel_tool_calls and not isinstance(choice, _Tool) and parser is not LlamaCalls
        return AnswerForm(
            thinking, split, parser, tools, mode == "required", len(tools) < len(offered), parallel
        )
