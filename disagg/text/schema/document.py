"""Reads the keywords of a schema and of its parts, within a budget of steps. Nothing is ever fetched."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from urllib.parse import unquote

from disagg.errors import InvalidRequestError
from disagg.text.schema import patterns
from disagg.text.schema.formats import FORMATS

Schema = dict[str, Any]

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_NOTHING: Schema = {"enum": []}
# Limits on a pattern's unrolled size, and on that size times the text's length: a search cannot be
# interrupted.
_MAX_PATTERN_SIZE, _MAX_SEARCH = 20_000, 20_000_000
_STEPS_TO_BACKTRACK = 50_000  # a backtracking search needs this many steps left, which only a sandbox grants
_UNENFORCEABLE = {
    *("if", "then", "else", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
_RELATIVE_POINTER = re.compile(r"(\d{1,3})(/.*)?")


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(check, value))


_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    "type": _list_of(lambda name: isinstance(name, str) and name in TYPES),
    "enum": lambda value: isinstance(value, list),
    "const": lambda _: True,
    "uniqueItems": lambda value: isinstance(value, bool),
    "required": _list_of(_is_text),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    **dict.fromkeys(("properties", "patternProperties"), lambda value: isinstance(value, dict)),
    **dict.fromkeys(("$ref", "format", "pattern"), _is_text),
    **dict.fromkeys(("items", "additionalProperties", "unevaluatedProperties"), _is_schema),
    **dict.fromkeys(("not", "propertyNames"), _is_schema),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), _list_of(_is_schema)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(_COUNTS, _is_count),
}


class TooComplexError(InvalidRequestError):
    """The work on a schema has used up its steps."""


class Choice(NamedTuple):
    """The branches of an `anyOf` or a `oneOf`."""

    branches: list[object]
    exclusive: bool  # True for a `oneOf`


class Conjunction(NamedTuple):
    """Schemas that all apply: a value must satisfy each node's own keywords, and a branch of each choice."""

    nodes: tuple[Schema, ...] = ()
    choices: tuple[Choice, ...] = ()


class Document:
    """One JSON Schema, and the budget of `steps` that is left for work on it.

    A *part* is a subschema as the client wrote it, and a *node* is a part as `read` returns it. A keyword
    that cannot be enforced raises if the schema is `strict`, and is otherwise left out.
    """

    def __init__(self, root: Schema, strict: bool, steps: int) -> None:
        self.root, self.strict, self.steps = root, strict, steps
        self._read: dict[int, tuple[object, Schema]] = {}  # holding the part keeps its id from being reused
        self._sizes: dict[str, int] = {}
        self._looking: set[str] = set()  # the patterns that look around
        self._exclusions: dict[int, list[object]] = {}

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise TooComplexError("the schema is too complex: its parts combine in too many ways")

    def cannot_enforce(self, what: str) -> None:
        if self.strict:
            raise InvalidRequestError(f"the schema cannot be enforced: it has {what}")

    def read(self, part: object) -> Schema:
        """Returns a part's node: its constraining keywords, in the form of draft 2020-12.

        A `$ref` becomes one more part of `allOf`.
        """
        if not isinstance(part, dict):
            if not _is_schema(part):
                self.cannot_enforce("a part that is neither an object nor a boolean")
            return _NOTHING if part is False else {}
        if id(part) not in self._read:
            self._read[id(part)] = part, self._keywords(part)
        return self._read[id(part)][1]

    def _keywords(self, part: Schema) -> Schema:
        self.spend(len(part))
        node: Schema = {}
        for keyword, value in _modern(part).items():
            if keyword in _WELL_FORMED and keyword not in ("enum", "const", "properties"):
                self.spend(len(value) if isinstance(value, list | dict | str) else 0)
            if keyword in _WELL_FORMED and _WELL_FORMED[keyword](value):
                node[keyword] = int(value) if keyword in _COUNTS else value
            elif keyword in _WELL_FORMED:
                self.cannot_enforce(f"a malformed {keyword}")
            elif keyword in _UNENFORCEABLE:
                self.cannot_enforce(f"the keyword {keyword}")
        if node.get("not") in (True, {}):
            return _NOTHING
        if node.get("format") not in FORMATS or _spells_its_time(node):
            node.pop("format", None)
        if not self.strict and any(map(patterns.looks_around, node.get("patternProperties", ()))):
            del node["patternProperties"]  # only a strict document searches with such patterns
        if "patternProperties" in part and "patternProperties" not in node:
            # Without the patterns, the keys that it covers are unknown.
            node.pop("additionalProperties", None)
        if "$ref" in node:
            node["allOf"] = [self._referred(node.pop("$ref"), part), *node.get("allOf", ())]
        if (others := node.pop("unevaluatedProperties", True)) not in (True, {}):
            node["allOf"] = [*node.get("allOf", ()), self._unevaluated(dict(node), others)]
        return node

    def _unevaluated(self, node: Schema, others: object) -> object:
        """Returns a schema that applies `others` to each key which neither the node nor its parts declare."""
        whole = self.conjoin([node])
        if any("additionalProperties" in each for each in whole.nodes):
            return True
        if whole.choices:
            self.cannot_enforce("unevaluatedProperties beside an anyOf or a oneOf")
            return True
        declared = {
            keyword: {key: True for each in whole.nodes for key in each.get(keyword, ())}
            for keyword in ("properties", "patternProperties")
        }
        return declared | {"additionalProperties": others}

    def _referred(self, reference: str, holder: Schema) -> object:
        """Returns the part that a `$ref` in `holder` points to, or True if a lenient schema has none."""
        base, _, fragment = reference.partition("#")
        target: Any = self._named.get(base) if base else self.root
        if target is None and (relative := _RELATIVE_POINTER.fullmatch(reference)):
            target, fragment = holder, relative[2] or ""
            for _ in range(int(relative[1])):
                target = self._parents.get(id(target))
        if fragment and not fragment.startswith("/"):
            target = self._named.get(f"#{fragment}")
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(target, list) and step.isdecimal() and len(step) < 9 and int(step) < len(target):
                target = target[int(step)]
            else:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target.get(key) if isinstance(target, dict) else None
        if not _is_schema(target):
            self.cannot_enforce(f"a $ref to {reference[:200]!r}, which is not a part of it")
            return True
        return target

    @functools.cached_property
    def _containers(self) -> list[tuple[Any, Any]]:
        """Each object and array of the schema, paired with its parent."""
        found: list[tuple[Any, Any]] = [(self.root, None)]
        for part, _ in found:
            self.spend(len(part))
            inner = part.values() if isinstance(part, dict) else part
            found += [(each, part) for each in inner if isinstance(each, dict | list)]
        return found

    @functools.cached_property
    def _parents(self) -> dict[int, Any]:
        return {id(part): parent for part, parent in self._containers}

    @functools.cached_property
    def _named(self) -> dict[str, Schema]:
        """The parts that have an `$id` or an `$anchor`."""
        named: dict[str, Schema] = {}
        for part, _ in self._containers:
            if isinstance(part, dict):
                if isinstance(name := part.get("$id"), str):
                    named |= {name: part, name.rpartition("/")[2]: part}
                if isinstance(name := part.get("$anchor"), str):
                    named[f"#{name}"] = part
        return named

    def conjoin(self, parts: Iterable[object], given: Conjunction | None = None) -> Conjunction:
        """Returns the conjunction of `given` and all the parts, with `allOf` and `$ref` followed."""
        nodes = {id(node): node for node in (given.nodes if given else ())}
        choices = {id(choice.branches): choice for choice in (given.choices if given else ())}
        pending, seen = list(parts)[::-1], set()
        self.spend(len(nodes) + len(choices))
        while pending:
            self.spend(1)
            node = self.read(pending.pop())
            if node and id(node) not in seen:
                seen.add(id(node))
                pending += node.get("allOf", [])[::-1]
                for keyword in ("anyOf", "oneOf"):
                    if keyword in node:
                        choices[id(node[keyword])] = Choice(node[keyword], keyword == "oneOf")
                if node.keys() - {"allOf", "anyOf", "oneOf"}:
                    nodes[id(node)] = node
        return Conjunction(tuple(nodes.values()), tuple(choices.values()))

    def alternatives(self, whole: Conjunction) -> list[Conjunction]:
        """Returns a copy of `whole` for each branch of its first choice, with the branch in place of it."""
        rest = Conjunction(whole.nodes, whole.choices[1:])
        branches, exclusive = whole.choices[0]
        rivals = self._rivals(branches) if exclusive and self.strict else [True] * len(branches)
        return [self.conjoin(parts, rest) for parts in zip(branches, rivals, strict=True)]

    def _rivals(self, branches: list[object]) -> list[object]:
        """Returns, for each branch of a `oneOf`, a schema that forbids the keys which alone satisfy another.

        Protobuf's `oneof` is written as such branches, each with one required key. Other overlaps are left to
        the check of the finished answer.
        """
        if id(branches) not in self._exclusions:
            nodes = list(map(self.read, branches))
            keys = {
                at: node["required"][0]
                for at, node in enumerate(nodes)
                if node.keys() == {"required"} and len(node["required"]) == 1
            }
            self.spend(len(keys) * len(nodes))
            forbidden = ({key: False for at, key in keys.items() if at != own} for own in range(len(nodes)))
            self._exclusions[id(branches)] = [{"properties": each} if each else True for each in forbidden]
        return self._exclusions[id(branches)]

    def search(self, pattern: str, text: str) -> bool | None:
        """Returns whether the pattern occurs in the text, or None if that cannot be found in bounded time."""
        if (size := self._sizes.get(pattern)) is None:
            size = self._sizes[pattern] = patterns.unrolled_size(pattern)
            self.spend(50 + 5 * min(size, _MAX_PATTERN_SIZE))  # the cost of compiling the pattern
            if patterns.looks_around(pattern):
                self._looking.add(pattern)
        if pattern in self._looking:
            return self._backtrack(pattern, text)
        if size > _MAX_PATTERN_SIZE or size * len(text) > _MAX_SEARCH:
            return None
        self.spend(1 + size * len(text) // 200)
        return patterns.search(pattern, text)

    def _backtrack(self, pattern: str, text: str) -> bool | None:
        """Searches with a pattern that looks around. Only a sandbox's time limit bounds this search."""
        if not self.strict:
            return None
        if self.steps < _STEPS_TO_BACKTRACK:
            raise TooComplexError("the schema is too complex: a pattern looks ahead or back")
        self.spend(1 + len(text) // 10)
        compiled = patterns.backtracking(pattern)
        return compiled and bool(compiled.search(text))

    def member(self, nodes: Iterable[Schema], key: str | None, pattern: str | None = None) -> list[object]:
        """Returns the schemas that the nodes apply to the value of `key`.

        If `key` is None, returns those for any undeclared key that matches `pattern` and no other pattern.
        """
        found = []
        for node in nodes:
            by_pattern = node.get("patternProperties", {})
            self.spend(1 + len(by_pattern))
            own = [node["properties"][key]] if key in node.get("properties", ()) else []
            for each, schema in by_pattern.items():
                if each == pattern if key is None else self.search(each, key):
                    own.append(schema)
            others = node.get("additionalProperties", True)
            found += own or ([] if others is True or others == {} else [others])
        return found


def _spells_its_time(node: Schema) -> bool:
    """Returns whether the node's pattern describes a whole time, and so overrides its time format.

    zod's pattern may allow a time with no zone, which the format forbids.
    """
    if node["format"] not in ("time", "date-time"):
        return False
    tokens = patterns.tokens(node.get("pattern", ""))
    return ":" in tokens and tokens[0] == "^" and tokens[-1] == "$"


def _modern(part: Schema) -> Schema:
    """Returns the part with the keywords of older JSON Schema drafts and of OpenAPI rewritten."""
    part = dict(part)
    if isinstance(part.get("type"), str):
        part["type"] = [part["type"]]
    if isinstance(part.get("required"), bool):  # draft 3's note on a property, which later drafts dropped
        del part["required"]
    if isinstance(part.get("items"), list):
        part["prefixItems"], part["items"] = part["items"], part.get("additionalItems", True)
    tag = part["discriminator"].get("propertyName") if isinstance(part.get("discriminator"), dict) else None
    if isinstance(tag, str) and "oneOf" in part and isinstance(required := part.get("required", []), list):
        part["required"] = [*required, tag]  # OpenAPI and pydantic need the tag, even if it has a default
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(part.get(flag), bool) and part.pop(flag) and bound in part:
            part[flag] = part.pop(bound)
    return part


def types_of(nodes: Iterable[Schema]) -> frozenset[str]:
    """Returns the types that all the nodes allow. "number" implies "integer"."""
    types = TYPES
    for node in nodes:
        if "type" in node:
            types &= {*node["type"], *["integer"] * ("number" in node["type"])}
    return types


def listed_values(nodes: Iterable[Schema]) -> list[Any] | None:
    """Returns the values of the nodes' shortest `enum` or `const`, or None if they have neither."""
    lists = [[node["const"]] if "const" in node else node.get("enum") for node in nodes]
    return min((each for each in lists if each is not None), key=len, default=None)


def item(nodes: Iterable[Schema], index: int) -> list[object]:
    """Returns the schemas that the nodes apply to an array's item at `index`."""
    return [
        node["prefixItems"][index] if index < len(node.get("prefixItems", ())) else node.get("items", True)
        for node in nodes
    ]
