"""Checks a value against a schema, within the document's budget of steps.

The `jsonschema` package has no such bound: its patterns backtrack, and it follows a shared `$ref` once for
each path to it. Here each part of the schema meets each part of the value once.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from fractions import Fraction
from typing import Any

from disagg.text.schema.document import Document, Schema, item
from disagg.text.schema.formats import FORMATS

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_NUMBER_RULES: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: Fraction(str(value)) % Fraction(str(step)) == 0,
}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}


def type_of(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES.get(type(value), "null")


class Validator:
    """Checks values against the parts of one document.

    A `format` is left to the grammar, except where it tells the branches of a `oneOf` apart.
    """

    def __init__(self, document: Document, *, checks_formats: bool = False) -> None:
        self._document, self._checks_formats = document, checks_formats
        # Results by the ids of a node and a value; holding the value keeps its id from being reused.
        self._faults: dict[tuple[int, int], tuple[object, str | None]] = {}
        self._enums: dict[int, set[Hashable]] = {}

    def fault(self, parts: Iterable[object], value: object) -> str | None:
        """Returns a keyword of these schemas that the value breaks, or None."""
        for part in parts:
            self._document.spend(1)
            if not (node := self._document.read(part)):
                continue
            key = id(node), id(value)
            if key not in self._faults:
                # The result if the schema refers back to itself for this value.
                self._faults[key] = value, "$ref"
                self._faults[key] = value, self.own_fault(node, value) or self._combined_fault(node, value)
            if fault := self._faults[key][1]:
                return fault
        return None

    def _combined_fault(self, node: Schema, value: object) -> str | None:
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                fitting = (True for branch in node[keyword] if not self.fault([branch], value))
                exclusive = keyword == "oneOf" and self._document.strict
                if not next(fitting, False):
                    return keyword
                if exclusive and next(fitting, False) and not self._formats_choose(node[keyword], value):
                    return keyword
        return self.fault(node.get("allOf", ()), value)

    def _formats_choose(self, branches: list[object], value: object) -> bool:
        """Returns whether the value fits exactly one branch, once formats count."""
        return sum(not self._with_formats.fault([branch], value) for branch in branches) == 1

    @functools.cached_property
    def _with_formats(self) -> "Validator":
        return self if self._checks_formats else Validator(self._document, checks_formats=True)

    def own_fault(self, node: Schema, value: Any) -> str | None:
        """Returns a keyword of one node that the value breaks, ignoring `allOf`, `anyOf` and `oneOf`."""
        self._document.spend(3)
        kind = type_of(value)
        if (
            "type" in node
            and kind not in node["type"]
            and not (kind == "integer" and "number" in node["type"])
        ):
            return "type"
        if "const" in node and self.identity(value) != self.identity(node["const"]):
            return "const"
        if "enum" in node:
            if id(node) not in self._enums:
                self._enums[id(node)] = set(map(self.identity, node["enum"]))
            if self.identity(value) not in self._enums[id(node)]:
                return "enum"
        if self._document.strict and (keyword := self._fault_beyond_grammars(node, value)):
            return keyword
        if kind in ("integer", "number"):
            broken = (
                name for name, holds in _NUMBER_RULES.items() if name in node and not holds(value, node[name])
            )
            return next(broken, None)
        if size := _SIZES.get(kind):
            if len(value) < node.get(f"min{size}", 0):
                return f"min{size}"
            if len(value) > node.get(f"max{size}", len(value)):
                return f"max{size}"
        if kind == "string" and "pattern" in node and self._document.search(node["pattern"], value) is False:
            return "pattern"
        if kind == "string" and self._checks_formats and "format" in node:
            return None if self._document.search(f"^({FORMATS[node['format']]})$", value) else "format"
        return self._inner_fault(node, value)

    def _fault_beyond_grammars(self, node: Schema, value: object) -> str | None:
        """Checks the keywords that a grammar enforces only in part. They bind only a strict schema."""
        if "not" in node and not self.fault([node["not"]], value):
            return "not"
        if node.get("uniqueItems") and isinstance(value, list):
            return "uniqueItems" if len(set(map(self.identity, value))) < len(value) else None
        if "propertyNames" in node and isinstance(value, dict):
            return "propertyNames" if any(self.fault([node["propertyNames"]], key) for key in value) else None
        return None

    def _inner_fault(self, node: Schema, value: object) -> str | None:
        members: Iterable[tuple[list[object], object]] = ()
        if isinstance(value, list):
            members = ((item([node], index), each) for index, each in enumerate(value))
        elif isinstance(value, dict):
            self._document.spend(len(node.get("required", ())))
            if any(key not in value for key in node.get("required", ())):
                return "required"
            members = ((self._document.member([node], key), each) for key, each in value.items())
        for parts, each in members:
            if any(part is False for part in parts):
                return "items" if isinstance(value, list) else "additionalProperties"
            if fault := self.fault(parts, each):
                return fault
        return None

    def identity(self, value: Any) -> Hashable:
        """Returns a key that is equal for equal JSON values: 1 equals 1.0, but not true."""
        self._document.spend(1)
        if isinstance(value, list):
            return "array", tuple(map(self.identity, value))
        if isinstance(value, dict):
            return "object", frozenset((key, self.identity(each)) for key, each in value.items())
        # An integer is keyed by its text, since a client can choose integers whose hashes collide.
        return (kind := type_of(value)), hex(int(value)) if kind == "integer" else value

    def admitted(self, nodes: tuple[Schema, ...], values: list[Any]) -> list[Any]:
        """Returns those of `values` that satisfy the own keywords of all the nodes."""
        others = [node for node in nodes if node.get("enum") is not values or node.keys() - {"enum", "type"}]
        types = [node["type"] for node in nodes if "type" in node]
        if not others and set(map(type, values)) == {str} and all("string" in each for each in types):
            self._document.spend(len(values))
            return values  # a plain list of words, which may be long
        return [value for value in values if not any(self.own_fault(node, value) for node in nodes)]
