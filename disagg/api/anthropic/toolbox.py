"""The tools of a Messages request: which ones the model is shown, and `tool_choice`."""

import json
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from disagg.api.anthropic.typed_tools import TYPED_TOOLS
from disagg.api.tools import Json
from disagg.errors import InvalidRequestError

# Type prefixes of hosted tools, which Anthropic's servers would run. The model is not shown these tools.
_HOSTED = (
    "advisor_",
    "code_execution_",
    "mcp_toolset",
    "tool_search_tool_",
    "wait_",
    "web_fetch_",
    "web_search_",
)


class Tool(BaseModel):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = Field(None, fail_fast=True)
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def hosted(self) -> bool:
        return (self.type or "").startswith(_HOSTED)

    @model_validator(mode="after")
    def _described(self) -> Self:
        if self.input_schema is None and (known := TYPED_TOOLS.get(self.type or "")):
            self.description, self.input_schema = known["description"], known["input_schema"]
        if not self.hosted and (self.input_schema is None or not self.name):
            raise ValueError("the tool needs a name and an input_schema")
        return self

    def as_chat(self) -> Json:
        examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples or ()]
        description = "\n".join(filter(None, [self.description, *examples])) if examples else self.description
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        return {"function": function | {"strict": self.strict}}


class _Definition(BaseModel):
    type: Literal["tool_definition"]
    definition: Tool


class _Reference(BaseModel):
    type: Literal["tool_reference", "mcp_tool_reference", "mcp_toolset_reference"]
    name: str = ""


class ToolChange(BaseModel):
    """A content block that adds or removes a tool in the middle of a conversation."""

    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[_Definition | _Reference, Field(discriminator="type")]

    @property
    def name(self) -> str:
        return self.tool.definition.name if isinstance(self.tool, _Definition) else self.tool.name


def offered(tools: list[Tool], changes: Iterable[ToolChange]) -> list[Json]:
    """Returns the tools that the model may call after all the `changes`, in the chat completion format."""
    defined: dict[str, Tool] = {}
    withdrawn: dict[str, bool] = {}
    for change in changes:
        if isinstance(tool := change.tool, _Definition):
            defined[tool.definition.name] = tool.definition
            withdrawn[tool.definition.name] = change.type == "tool_removal"
        elif tool.type == "tool_reference":
            withdrawn[tool.name] = change.type == "tool_removal"
    known = [*(tool for tool in tools if tool.name not in defined), *defined.values()]
    return [tool.as_chat() for tool in known if not (tool.hosted or withdrawn.get(tool.name))]


def defer(
    tools: list[Tool], callable_tools: list[Json], messages: list[Json], listed: set[str | None]
) -> None:
    """Moves each `defer_loading` tool from the prompt's tool list to the first search result that names it.

    The tool list begins the prompt, so adding a tool to it would have the whole history computed again. The
    tools named in `listed` stay in the list. All tools stay if the list would be empty, or if the search tool
    is a hosted one, which is never run here.
    """
    deferred = {tool.name for tool in tools if tool.defer_loading} - listed
    by_name = {tool["function"]["name"]: tool for tool in callable_tools}
    if deferred >= by_name.keys() or any((tool.type or "").startswith("tool_search_tool_") for tool in tools):
        return
    definitions = {}
    for name in deferred & by_name.keys():
        by_name[name]["unlisted"] = True
        definitions[name] = {key: by_name[name]["function"][key] for key in ("description", "parameters")}
    for message in messages:
        for part in message["content"]:
            if definition := definitions.pop(part.get("tool_name"), None):
                part["text"] += "\n" + json.dumps(definition, ensure_ascii=False)


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def as_chat(self, tools: list[Tool]) -> Json | str:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if not self.name:
            raise InvalidRequestError("a tool_choice of type tool needs a name", "tool_choice")
        if any(tool.hosted and tool.name == self.name for tool in tools):
            raise InvalidRequestError(
                "tool_choice names a hosted tool, and the server runs none: give the model your own",
                "tool_choice",
            )
        return {"function": {"name": self.name}}
