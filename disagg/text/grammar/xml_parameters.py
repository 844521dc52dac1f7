"""Writes the rules for the parameters of a call in the XML format, as its parser will read them."""

from collections.abc import Iterable

from disagg.text.grammar.rules import Rules, quoted, without
from disagg.text.grammar.values import Nodes, Values, declared_keys, exactly
from disagg.text.parsers.custom_input import INPUT
from disagg.text.parsers.schemas import NARROWING, Parameters, ValueType
from disagg.text.parsers.xml_calls import END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER
from disagg.text.schema.document import types_of

_CLOSE = "\n" + END_PARAMETER
_END_FUNCTION, _END_PARAMETER = (tag.replace("/", r"\/") for tag in (END_FUNCTION, END_PARAMETER))
# A text may hold the tags of parameters only within a whole call that it shows. The last regex keeps a
# model from closing its own call while the value is open.
_PLAIN = without(_END_PARAMETER, rf"\n{PARAMETER}", rf"[^>]\n{_END_FUNCTION}")
_SHOWN = rf"/{FUNCTION}[^<>\n]*>\n{PARAMETER}/ {without(_END_FUNCTION)} {quoted(END_FUNCTION)}"
_TEXT = f"{_PLAIN} ({_SHOWN} {_PLAIN})* {quoted(_CLOSE)}"
_NAME = "/[A-Za-z0-9_.-]{1,64}/"


def only_input(rules: Rules, text: str) -> str:
    """Returns the rule for the parameters of a custom tool, whose input must match the terminal `text`."""
    untagged = without(rf"\n{_END_PARAMETER}", rf"\n{PARAMETER}")
    value = rules.terminal(f"({text} & {untagged}) {quoted(_CLOSE)}")
    tag = rules.literal(f"{PARAMETER}{INPUT}>\n")
    return rules.rule(rf'{tag} {value} "\n" {quoted(END_FUNCTION)}')


def any_parameters(rules: Rules) -> str:
    """Returns the rule for parameters of any names and values."""
    tag = rules.terminal(rf"{quoted(PARAMETER)} /[^<>\s]([^<>\n]*[^<>\s])?>\n/")
    return rules.rule(rf'({tag} {rules.shortest(_TEXT)} "\n")* {quoted(END_FUNCTION)}')


class XmlParameters:
    """Writes the rules for one tool's parameters in the XML format."""

    def __init__(self, values: Values) -> None:
        self._values, self._rules, self._document = values, values.rules, values.document
        self._parameters = Parameters(values.document)

    def all(self, nodes: Nodes) -> Iterable[str]:
        """Returns the bodies of a rule for all of a call's parameters. This is a `Notation`."""
        if "object" not in types_of(nodes):
            return []
        if (listed := self._values.listed(nodes)) is not None:
            return [self._values.rule([exactly(each)], self.all) for each in listed if isinstance(each, dict)]
        declared = {}
        for key in declared_keys(nodes):
            if key != key.strip() or not key or {">", "\n"} & set(key):
                self._document.cannot_enforce(f"the parameter {key[:200]!r}, which this model cannot write")
            tag = self._rules.literal(f"{PARAMETER}{key}>\n")
            declared[key] = self._one(tag, self._document.member(nodes, key), self._parameters.type(key))
        bodies = self._values.members(nodes, declared, list(self._undeclared(nodes)), "")
        return [f"{body} {quoted(END_FUNCTION)}" for body in bodies]

    def _undeclared(self, nodes: Nodes) -> Iterable[str]:
        """Yields the bodies for undeclared parameters, but only if the schema explicitly invites them."""
        invited = any(
            node.get("additionalProperties", False) is not False
            or node.keys() & {"patternProperties", "minProperties"}
            for node in nodes
        )
        everywhere = [*nodes, *self._parameters.nodes]
        names = self._values.key_names(nodes) if invited else None
        for pattern, matching in self._values.key_classes(everywhere) if names is not None else ():
            if False not in (parts := self._document.member(nodes, None, pattern)):
                name = f"{_NAME} & {self._values.strings.key_except(declared_keys(everywhere))}{matching}"
                tag = self._rules.terminal(rf'{quoted(PARAMETER)} ({name}{names}) ">\n"')
                yield self._one(tag, parts, self._parameters.type(None, pattern))

    def _one(self, tag: str, parts: list[object], kind: ValueType) -> str:
        if kind.bare:
            return rf'{tag} {self._values.rule(parts, self._bare)} "\n"'
        value = self._values.rule(parts, self._values.json)
        if kind.types == {"boolean"}:
            value = self._rules.rule(value, self._values.rule(parts, self._python_boolean))
        return rf'{tag} {value} {quoted(_CLOSE)} "\n"'

    def _bare(self, nodes: Nodes) -> Iterable[str]:
        """Yields the bodies for an unquoted string or null, and its closing tag. This is a `Notation`."""
        values = self._values.listed(nodes)
        if values is None:
            values = [None] * ("null" in types_of(nodes))
            if "string" in types_of(nodes) and not any(node.keys() & NARROWING for node in nodes):
                yield self._rules.shortest(_TEXT)
        texts = ["null" if value is None else value for value in values if isinstance(value, str | None)]
        if texts := [text for text in texts if _CLOSE not in text and f"\n{PARAMETER}" not in text]:
            yield self._rules.terminal(f"{self._rules.literal(*texts)} {quoted(_CLOSE)}")

    def _python_boolean(self, nodes: Nodes) -> Iterable[str]:
        """Returns the bodies for `True` and `False`, as templates write the booleans of earlier turns."""
        return [quoted(str(value)) for value in self._values.validator.admitted(nodes, [True, False])]
