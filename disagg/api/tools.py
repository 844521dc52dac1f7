"""A chat's tools: those that it offers, the choice among them, and the calls in its history."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from disagg.errors import InvalidRequestError
from disagg.options import FrontEndOptions
from disagg.text.answer import PARSERS, AnswerForm, Tool, parser_for
from disagg.text.parsers import reasoning
from disagg.text.parsers.json_calls import LlamaCalls
from disagg.text.parsers.loose_json import strict_json

MAX_TOOLS = 1024
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

Json = dict[str, Any]


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")  # templates read further fields


class _Called(Open):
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


class PastCall(Open):
    function: _Called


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


class ToolUse(BaseModel):
    """The fields of a chat that are about its tools."""

    tools: list[_Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedTools = "auto"
    parallel_tool_calls: bool = True

    def shown_tools(self) -> list[Json]:
        """Returns the tools as the chat template is given them."""
        return [tool.shown() for tool in self.tools]

    def answer_form(
        self, thinking: reasoning.Thinking, split: bool, template: str, options: FrontEndOptions
    ) -> AnswerForm:
        """Returns what the answer may hold. `template` is the chat template's source."""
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
