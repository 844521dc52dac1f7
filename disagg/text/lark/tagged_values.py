"""Rules for formats that write each parameter between tags, with strings as bare text."""

from collections.abc import Callable, Iterable
from typing import ClassVar, NamedTuple

from disagg.text.lark.calls import CallGrammar, undeclared_names
from disagg.text.lark.rules import TEXT, quoted
from disagg.text.lark.strings import Spelling, as_itself
from disagg.text.lark.values import Nodes, Notation, Values, declared_keys, exactly
from disagg.text.schema.document import Schema, types_of
from disagg.text.schema.parameters import NARROWING, Parameters, ValueType


class Layout(NamedTuple):
    """The text around a call's parameters."""

    before_key: str
    after_key: tuple[str, ...]  # each way to write the text between a key and a bare value
    end_value: str
    gap: str  # the grammar's symbols for the whitespace after a parameter
    end_call: str
    not_in_key: str  # characters that would end a key
    text: str = ""  # a lazy terminal's body for a free text and its end; by default, up to `end_value`
    not_in_text: tuple[str, ...] = ()  # what no bare value can hold, besides `end_value`

    @property
    def free_text(self) -> str:
        return self.text or f"{TEXT} {quoted(self.end_value)}"

    def head(self, key: str) -> str:
        """Returns a terminal's body for all that precedes a value, given one for the key."""
        return f"{quoted(self.before_key)} {key} ({' | '.join(map(quoted, self.after_key))})"


class TaggedValues:
    """Writes the rules for one tool's parameters. The schema decides which values are bare."""

    def __init__(self, values: Values, layout: Layout) -> None:
        self._values, self._rules, self._document = values, values.rules, values.document
        self._layout, self._parameters = layout, Parameters(values.document)

    def all(self, nodes: Nodes) -> Iterable[str]:
        """Returns the bodies of a rule for all of a call's parameters. This is a `Notation`."""
        if "object" not in types_of(nodes):
            return []
        if (listed := self._values.listed(nodes)) is not None:
            return [self._values.rule([exactly(each)], self.all) for each in listed if isinstance(each, dict)]
        declared = {}
        for key in declared_keys(nodes):
            if key != key.strip() or not key or set(self._layout.not_in_key) & set(key):
                self._document.cannot_enforce(f"the parameter {key[:200]!r}, which this model cannot write")
            parts = self._document.member(nodes, key)
            declared[key] = self._one(quoted(key), parts, self._parameters.type(key))
        others = [
            self._one(name, parts, self._parameters.type(None, pattern))
            for name, pattern, parts in undeclared_names(self._values, nodes, self._parameters.nodes)
        ]
        bodies = self._values.members(nodes, declared, others, "")
        return [f"{body} {quoted(self._layout.end_call)}" for body in bodies]

    def _one(self, key: str, parts: list[object], kind: ValueType) -> str:
        """Returns the symbols for one parameter. `key` is a terminal's body."""
        layout = self._layout
        head = self._rules.terminal(layout.head(key))
        if kind.bare:
            return f"{head} {self._values.rule(parts, self._bare)} {layout.gap}"
        value = self._values.rule(parts, self._values.json)
        if kind.types == {"boolean"}:
            value = self._rules.rule(value, self._values.rule(parts, self._python_boolean))
        return f"{head} {value} {quoted(layout.end_value)} {layout.gap}"

    def _bare(self, nodes: Nodes) -> Iterable[str]:
        """Yields the bodies for an unquoted string or null, and its closing tag. This is a `Notation`."""
        yield from self._text(nodes)
        values = self._values.listed(nodes)
        if "null" in types_of(nodes) if values is None else None in values:
            yield self._rules.literal("null" + self._layout.end_value)

    def _text(self, nodes: Nodes) -> Iterable[str]:
        """Yields the bodies for an unquoted string, and its closing tag. This is a `Notation`."""
        layout, values = self._layout, self._values.listed(nodes)
        if values is None:
            if "string" in types_of(nodes) and not any(node.keys() & NARROWING for node in nodes):
                yield self._rules.shortest(layout.free_text)
            return
        tags = layout.end_value, *layout.not_in_text
        if texts := [each for each in values if isinstance(each, str) and not any(t in each for t in tags)]:
            yield self._rules.terminal(f"{self._rules.literal(*texts)} {quoted(layout.end_value)}")

    def _python_boolean(self, nodes: Nodes) -> Iterable[str]:
        """Returns the grammar's literals `True` and `False`, as far as the schema admits them.

        Some templates show earlier calls' booleans in Python's spelling, which a model may copy.
        """
        return [quoted(str(value)) for value in self._values.validator.admitted(nodes, [True, False])]


class TaggedValuesGrammar(CallGrammar):
    """The base of the grammars whose arguments have a `Layout`. An argument's rule includes `end_call`."""

    layout: ClassVar[Layout]

    def notation(self, values: Values) -> Notation:
        return TaggedValues(values, self.layout).all

    def any_arguments(self, by_schema: Callable[[Schema], str]) -> str:
        rules, layout = self._rules, self.layout
        inner = "<>" + "".join(sorted(set(layout.not_in_key) - set("<>\n")))
        head = rules.terminal(layout.head(rf"/[^{inner}\s]([^{inner}\n]*[^{inner}\s])?/"))
        one = f"{head} {rules.shortest(layout.free_text)} {layout.gap}"
        return rules.rule(f"({one})* {quoted(layout.end_call)}")

    def only_input(self, key: str, text: Callable[[Spelling], str]) -> str:
        rules, layout = self._rules, self.layout
        tags = " | ".join(map(quoted, (layout.end_value, *layout.not_in_text)))
        untagged = f"({TEXT} & ~({TEXT} ({tags}) {TEXT}))"
        value = rules.terminal(f"({text(as_itself)} & {untagged}) {quoted(layout.end_value)}")
        head = rules.terminal(layout.head(quoted(key)))
        return rules.rule(f"{head} {value} {layout.gap} {quoted(layout.end_call)}")
