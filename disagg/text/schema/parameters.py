"""What a tool's JSON Schema says of a parameter's type, for a format that writes values as bare text."""

from typing import NamedTuple

from disagg.text.schema.document import Document, Schema, listed_values
from disagg.text.schema.validation import Validator

NARROWING = {"pattern", "format", "minLength", "maxLength"}

_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_COMBINERS = ("allOf", "anyOf", "oneOf")
_MAX_BRANCHES = 256


def json_type(kind: type) -> str:
    return _JSON_TYPES.get(kind, "null")


class ValueType(NamedTuple):
    """The types that a parameter's value may have."""

    types: frozenset[str]  # empty for any type; an integer is a "number"
    bare: bool  # the value is a string or perhaps a null, which a grammar writes with no quotes
    parts: tuple[object, ...] = ()

    @property
    def is_text(self) -> bool:
        """Whether the only types are a string and perhaps a null, even if a grammar writes it in quotes."""
        return self.types - {"null"} == {"string"}


class Parameters:
    """Finds the types of a tool's parameters.

    The grammar and the parser both use this class, so they agree on which values are bare.
    """

    def __init__(self, document: Document) -> None:
        self._document = document
        self.nodes, _ = self._branches([document.root])
        self._types: dict[tuple[int, ...], ValueType] = {}

    def _branches(self, parts: list[object]) -> tuple[list[Schema], bool]:
        """Returns the schemas that the parts are, refer to or combine, and whether the list is complete.

        The search stops at `_MAX_BRANCHES` schemas.
        """
        found, nodes = parts[:_MAX_BRANCHES], dict[int, Schema]()
        for part in found:
            self._document.spend(1)
            if id(part) not in nodes:
                nodes[id(part)] = node = self._document.read(part)
                for keyword in _COMBINERS:
                    found += node.get(keyword, [])[: _MAX_BRANCHES - len(found)]
        return list(nodes.values()), len(found) < _MAX_BRANCHES

    def type(self, key: str | None, pattern: str | None = None) -> ValueType:
        """Returns a parameter's type, which is a string if it has no schema.

        `key` and `pattern` are as in `Document.member`.
        """
        parts = [part for part in self._document.member(self.nodes, key, pattern) if part is not False]
        if len(parts) == 1 and (node := self._document.read(parts[0])).keys() == {"allOf"}:
            parts = node["allOf"]  # so that references to one schema share the work
        if (identity := tuple(map(id, parts))) not in self._types:
            self._types[identity] = self._type(parts) if parts else ValueType(frozenset({"string"}), True)
        return self._types[identity]

    def _type(self, parts: list[object]) -> ValueType:
        types: set[str] = set()
        nodes, plain = self._branches(parts)
        for node in nodes:
            own = {"number" if name == "integer" else name for name in node.get("type", ())}
            if (values := listed_values([node])) is not None:
                self._document.spend(len(values) // 20)
                own = set(map(json_type, set(map(type, values))))
            types |= own
            plain &= not node.keys() & NARROWING and bool(own or node.keys() & set(_COMBINERS))
        return ValueType(frozenset(types), plain and types - {"null"} == {"string"}, tuple(parts))

    def nullable(self, kind: ValueType) -> bool:
        return "null" in kind.types and not Validator(self._document).fault(kind.parts, None)
