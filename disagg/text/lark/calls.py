"""The base of the grammars for each format of tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar

from disagg.text.lark.rules import Rules
from disagg.text.lark.strings import Spelling, in_json_string
from disagg.text.lark.values import Nodes, Notation, Values, declared_keys
from disagg.text.schema.document import Schema

_NAME = "/[A-Za-z0-9_.-]{1,64}/"


class CallGrammar(ABC):
    """Writes the rules for tool calls in one format. By default, a call's arguments are a JSON object."""

    opening: ClassVar[str]  # the text with which calls begin
    # A terminal's body for the rest of a line, from a tag at which the format's parser reads a call.
    # The default is any text after one of the parser's `openers`.
    calling: ClassVar[str] = ""
    line_opener: ClassVar[str] = ""  # a tag that opens a call only at the start of a line
    untagged: ClassVar[str] = ""  # the text with which an answer may begin a call that has no `opening`
    values: ClassVar[type[Values]] = Values  # writes the rules for the arguments' values

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    @abstractmethod
    def calls(self, arguments: dict[str, str], parallel: bool) -> str:
        """Returns the rule for all that follows the `opening`. `arguments` has each tool's rule, by name."""

    def notation(self, values: Values) -> Notation:
        """Returns the way in which a call's arguments are written."""
        return values.json

    def any_arguments(self, by_schema: Callable[[Schema], str]) -> str:
        """Returns the rule for arguments of any names and values. `by_schema` returns a schema's rule."""
        return by_schema({"additionalProperties": True})

    def only_input(self, key: str, text: Callable[[Spelling], str]) -> str:
        """Returns the rule for the arguments of a custom tool. `text` returns its input's terminal."""
        return self._rules.rule(self._rules.terminal(rf'/\{{"{key}": ?"/ {text(in_json_string)} /"\}}/'))


class Messages(ABC):
    """Writes the rules for a whole answer, in a format that divides it into messages with headers."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    @abstractmethod
    def answer(self, reasons: bool, value: str | None, calls: str | None, free: bool) -> str:
        """Returns the rule for an answer that is the structured `value`, the `calls`, or `free` text.

        With `reasons`, the answer starts at a header, and may reason first.
        """


def undeclared_names(
    values: Values, nodes: Nodes, everywhere: Iterable[Schema]
) -> Iterator[tuple[str, str | None, list[object]]]:
    """Yields the kinds of undeclared parameter, with unquoted names, if the schema explicitly invites any.

    Each is a terminal's body for the name, its pattern in `patternProperties` if any, and its value's
    schemas. No name is one that a node of `everywhere` declares.
    """
    invited = any(
        node.get("additionalProperties", False) is not False
        or node.keys() & {"patternProperties", "minProperties"}
        for node in nodes
    )
    everywhere = [*nodes, *everywhere]
    names = values.key_names(nodes) if invited else None
    for pattern, matching in values.key_classes(everywhere) if names is not None else ():
        if False not in (parts := values.document.member(nodes, None, pattern)):
            others = values.strings.key_except(declared_keys(everywhere))
            yield f"({_NAME} & {others}{matching}{names})", pattern, parts
