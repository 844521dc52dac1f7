"""A chat's tools: their definitions, `tool_choice`, and the tool calls in the chat's history."""

import dataclasses
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from disagg.api.problems import explain
from disagg.errors import InvalidRequestError
from disagg.text.answer import AnswerForm, InputGrammar, Tool
from disagg.text.formats.harmony import HarmonyCalls
from disagg.text.parsers.calls import CallParser
from disagg.text.parsers.custom_input import INPUT
from disagg.text.parsers.loose_json import strict_json
from disagg.text.parsers.parts import Callee

MAX_TOOLS = 1024
MAX_NAME = 256  # characters of a tool's name
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

Json = dict[str, Any]


class Open(BaseModel):
    """A pydantic model that keeps unknown fields."""

    model_config = ConfigDict(extra="allow")  # chat templates may read the unknown fields


class _Called(Open):
    name: str
    arguments: Json = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _decode(cls, arguments: object) -> object:
        """Parses a call's arguments, since clients send JSON text and templates expect an object.

        A history may hold a call that was cut off, or whose arguments are not an object. Such text is not
        refused, but wrapped as `{"invalid_json": ...}`.
        """
        if not isinstance(arguments, str):
            return arguments or {}
        try:
            value = strict_json(arguments.strip() or "{}")
        except ValueError:
            return {"invalid_json": arguments}
        return value or {} if isinstance(value, dict | None) else {"invalid_json": arguments}


class PastCall(Open):
    """A tool call in an assistant's message of the history."""

    function: _Called

    @model_validator(mode="before")
    @classmethod
    def _as_function(cls, call: object) -> object:
        """Rewrites a custom tool's call as a function call with one argument, as the model knows the tool."""
        if not (isinstance(call, dict) and isinstance(custom := call.get("custom"), dict)):
            return call
        function = {"name": custom.get("name"), "arguments": {INPUT: custom.get("input") or ""}}
        return {"id": call.get("id"), "type": "function", "function": function}


_Name = Annotated[str, Field(pattern=rf'^[^\s<>"\\]{{1,{MAX_NAME}}}$')]


class _Function(BaseModel):
    name: _Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Grammar(BaseModel):
    syntax: Literal["lark", "regex"]
    definition: str


class _InputFormat(BaseModel):
    type: Literal["text", "grammar"] = "text"
    grammar: _Grammar | None = None


class _Custom(BaseModel):
    name: _Name
    description: str | None = None
    format: _InputFormat | None = None

    @property
    def grammar(self) -> InputGrammar | None:
        if not self.format or self.format.type == "text":
            return None
        if not (given := self.format.grammar):
            raise InvalidRequestError("a grammar needs a syntax and a definition", "tools")
        return InputGrammar(given.syntax, given.definition)

    def as_function(self) -> _Function:
        """Returns the function that the model is shown, since chat templates know only functions."""
        about = "The tool's whole input, as plain text."
        if grammar := self.grammar:
            kind = "Lark grammar" if grammar.syntax == "lark" else "regular expression"
            about += f" It must match this {kind}:\n{grammar.definition}"
        properties = {INPUT: {"type": "string", "description": about}}
        parameters = _NO_PARAMETERS | {"properties": properties, "required": [INPUT]}
        return _Function(name=self.name, description=self.description, parameters=parameters, strict=True)


class _Tool(BaseModel):
    type: Literal["function", "custom"] = "function"
    function: _Function | None = None
    custom: _Custom | None = None
    member_of: tuple[str, str] | None = None  # from the Responses API: a namespace, and the name within it
    unlisted: bool = False  # the history defines the tool, so the template's list leaves it out

    @model_validator(mode="after")
    def _is_defined(self) -> Self:
        if not getattr(self, self.type):
            raise ValueError(f"a {self.type} tool needs the field {self.type}")
        self.custom = self.custom if self.type == "custom" else None
        self.function = self.custom.as_function() if self.custom else self.function
        return self

    @property
    def _function(self) -> _Function:
        assert self.function
        return self.function

    @property
    def name(self) -> str:
        return self._function.name

    def shown(self) -> Json:
        function = self._function.model_dump(exclude={"strict"}, exclude_none=True)
        return {"type": "function", "function": function}

    def parsed(self) -> Tool:
        """Returns the tool as the parser and the grammar need it."""
        namespace, name = self.member_of or (None, self.name)
        return Tool(
            self._function.parameters or _NO_PARAMETERS,
            bool(self._function.strict),
            Callee(name, namespace, bool(self.custom)) if self.custom or self.member_of else None,
            self.custom.grammar if self.custom else None,
        )


def shown_function(tool: Json) -> Json:
    """Returns the name, description and parameters that the model is shown for a chat's tool."""
    try:
        function: Json = _Tool.model_validate(tool).shown()["function"]
    except ValidationError as error:
        raise explain(error, tool) from None
    return function


class _Allowed(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[_Tool] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


class _AllowedTools(BaseModel):
    allowed_tools: _Allowed


class ToolUse(BaseModel):
    """The fields of a chat that are about its tools."""

    tools: list[_Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedTools = "auto"
    parallel_tool_calls: bool = True

    def shown_tools(self) -> list[Json]:
        """Returns the tool list for the chat template, which leaves out the `unlisted` tools."""
        return [tool.shown() for tool in self.tools if not tool.unlisted]

    def with_calls(self, form: AnswerForm, parser: type[CallParser] | None) -> AnswerForm:
        """Validates `tool_choice`, and returns the answer's `form` with the tools that it may call added."""
        choice, offered = self.tool_choice, {tool.name: tool for tool in self.tools}
        if len(offered) < len(self.tools):
            raise InvalidRequestError("two tools have one name", "tools")
        mode, chosen = choice, self.tools
        if isinstance(choice, _Tool):
            mode, chosen = "required", [choice]
        elif isinstance(choice, _AllowedTools):
            mode, chosen = choice.allowed_tools.mode, choice.allowed_tools.tools
        names = [tool.name for tool in chosen]
        if unknown := [name for name in names if name not in offered]:
            raise InvalidRequestError(
                f"tool_choice names {unknown[0]!r}, which is not among the tools", "tool_choice"
            )
        if mode == "required" and not names:
            raise InvalidRequestError("tool_choice is required, and there are no tools", "tool_choice")
        if mode == "none" or not names:
            return form
        if not parser:
            raise InvalidRequestError(
                "the chat template's format of calls is unknown: give the server --tool-call-parser", "tools"
            )
        if form.reasoning.messages and parser is not HarmonyCalls:
            raise InvalidRequestError(
                "a model that answers in channels needs --tool-call-parser openai", "tools"
            )
        tools = {name: offered[name].parsed() for name in names}
        parallel = self.parallel_tool_calls and not isinstance(choice, _Tool) and parser.parallel
        return dataclasses.replace(
            form,
            parser=parser,
            tools=tools,
            must_call=mode == "required",
            only_these=len(tools) < len(offered),
            parallel=parallel,
        )
