"""Translates the tools of a Responses request into a chat's flat list of tools, without the hosted ones."""

import json
from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

from disagg.api.chat_parts import tool_found
from disagg.api.tools import MAX_NAME, MAX_TOOLS, Json, shown_function
from disagg.errors import InvalidRequestError

_CALLABLE = ("function", "custom")
SEARCH = "tool_search"  # a kind of tool, and the name of the function that stands for it

_Key = tuple[str | None, str]  # a tool's namespace, and its name there


class _Reference(BaseModel):
    type: str
    name: str = ""
    namespace: str | None = None


class ToolChoice(_Reference):
    """A `tool_choice` that names one tool, or several if its type is `allowed_tools`."""

    mode: str = "auto"
    tools: list[_Reference] = Field([], fail_fast=True, max_length=MAX_TOOLS)


class _Tool(BaseModel):
    type: str
    name: str = Field("", max_length=MAX_NAME)  # a namespace's name is repeated for each of its tools
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    execution: str | None = None

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if self.type in (*_CALLABLE, "namespace") and not self.name:
            raise ValueError(f"a {self.type} tool needs a name, beside its type")
        return self

    def for_chat(self, name: str) -> Json:
        fields: Json = {"name": name, "description": self.description}
        if self.type == "function":
            fields |= {"parameters": self.parameters, "strict": self.strict}
        elif self.format:
            kind = self.format.get("type")
            fields["format"] = {"type": kind, "grammar": self.format if kind == "grammar" else None}
        return {"type": self.type, self.type: fields}


class _Offered(_Tool):
    """A tool, or a namespace of tools."""

    tools: list[_Tool] = Field([], fail_fast=True, max_length=MAX_TOOLS)


OfferedTools = Annotated[list[_Offered], Field(fail_fast=True, max_length=MAX_TOOLS)]


class Toolbox:
    """The tools of a request, each with the flat, unique name by which the model knows it.

    `added` has an entry for each input item that adds tools: those tools, and whether a search found them. An
    added tool replaces an earlier one of the same name, except that a found tool never replaces a listed one.
    A found tool is defined in the search's result and not in the template's tool list, because that list
    begins the prompt, and a change to it would have the whole history computed again.
    """

    def __init__(self, offered: list[_Offered], added: list[tuple[list[_Offered], bool]]) -> None:
        self._tools: dict[_Key, _Tool] = {}
        self._listed: set[_Key] = set()
        for tools, found in ((offered, False), *added):
            members = [member for tool in tools for member in _members(tool)]
            if len(dict(members)) < len(members):
                raise InvalidRequestError("two tools have one name", "tools")
            self._tools.update((key, tool) for key, tool in members if not (found and key in self._listed))
            if not found:
                self._listed.update(key for key, _ in members)
            if len(self._tools) > MAX_TOOLS:
                raise InvalidRequestError(f"there are more than {MAX_TOOLS} tools", "tools")
        self._names: dict[_Key, str] = {key: key[1] for key in self._tools if key[0] is None}
        taken = set(self._names.values())
        for key in (key for key in self._tools if key[0] is not None):
            name, number = _joined(key), 1
            while name in taken:
                number += 1
                name = f"{_joined(key)}_{number}"
            self._names[key] = name
            taken.add(name)

    def name(self, namespace: str | None, name: str) -> str:
        """Returns the name by which the model knows a tool, even if the tool is no longer offered."""
        key = namespace or None, name
        return self._names.get(key) or _joined(key)

    def for_chat(self) -> list[Json]:
        return [
            tool.for_chat(self._names[key])
            | {"member_of": key if key[0] else None}
            # With an empty tool list, the template would not explain how to call a tool. So in that case the
            # found tools are listed.
            | {"unlisted": bool(self._listed) and key not in self._listed}
            for key, tool in self._tools.items()
        ]

    def found(self, tools: list[_Offered]) -> str:
        """Returns the text of a tool search's result. It defines each tool that the template's list lacks."""
        lines = []
        for key, tool in (member for each in tools for member in _members(each)):
            lines.append(tool_found(name := self._names[key]))
            if key not in self._listed:
                lines.append(json.dumps(shown_function(tool.for_chat(name)), ensure_ascii=False))
        return "\n".join(lines) or "No tool was found."

    def choice(self, choice: str | ToolChoice) -> str | Json:
        """Returns the chat's `tool_choice`."""
        if isinstance(choice, str):
            return choice
        mode, references = (
            (choice.mode, choice.tools) if choice.type == "allowed_tools" else ("required", [choice])
        )
        names = dict.fromkeys(name for reference in references for name in self._named_by(reference))
        chosen = [{"function": {"name": name}} for name in names]
        if chosen:
            return (
                chosen[0] if choice.type in _CALLABLE else {"allowed_tools": {"mode": mode, "tools": chosen}}
            )
        if mode == "auto":
            return "none"
        raise InvalidRequestError(
            "tool_choice requires a hosted tool, and the server has none: choose a function or a custom tool",
            "tool_choice",
        )

    def _named_by(self, reference: _Reference) -> list[str]:
        """Returns the flat names of the tools that a reference in `tool_choice` means.

        The reference may leave out the namespace if only one tool has its name.
        """
        if reference.type == "namespace":
            keys = [key for key in self._names if key[0] == reference.name]
        elif reference.type not in _CALLABLE:
            return []
        elif (key := (reference.namespace or None, reference.name)) in self._names:
            keys = [key]
        else:
            keys = [key for key in self._names if key[1] == reference.name and not reference.namespace]
            if len(keys) > 1:
                message = (
                    f"tool_choice names {reference.name!r}, which several namespaces have: add namespace"
                )
                raise InvalidRequestError(message, "tool_choice")
        if not keys:
            message = f"tool_choice names {reference.name!r}, which is not among the tools"
            raise InvalidRequestError(message, "tool_choice")
        return [self._names[key] for key in keys]


def _joined(key: _Key) -> str:
    namespace, name = key
    return name if namespace is None else f"{namespace.removesuffix('__')}__{name}"


def _members(tool: _Offered) -> list[tuple[_Key, _Tool]]:
    """Returns the callable tools in `tool`, which may be a namespace, each with its key.

    A namespace's description is appended to that of its first tool.
    """
    if tool.type == SEARCH and tool.execution == "client":
        return [((None, SEARCH), tool.model_copy(update={"type": "function"}))]
    if tool.type != "namespace":
        return [((None, tool.name), tool)] if tool.type in _CALLABLE else []
    members = [member for member in tool.tools if member.type in _CALLABLE]
    if members and tool.description:
        about = f"{members[0].description or ''}\n\nAbout all {tool.name} tools: {tool.description}"
        members[0] = members[0].model_copy(update={"description": about.lstrip()})
    return [((tool.name, member.name), member) for member in members]
