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
_MAX_PATTERN_SIZE, _MAX_SEARCH = 20_000, 20_000_000  # a search cannot be interrupted
_STEPS_TO_BACKTRACK = 50_000  # only a document in a sandbox has so many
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
    branches: list[object]
    exclusive: bool  # a oneOf


class Conjunction(NamedTuple):
    """A value must keep to the own keywords of each node, and to a branch of each choice."""

    nodes: tuple[Schema, ...] = ()
    choices: tuple[Choice, ...] = ()


class Document:
    """A keyword that cannot be enforced raises if the schema is `strict`, and is otherwise left out."""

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
        """The keywords that constrain, as draft 2020-12 has them. `$ref` becomes one more part of `allOf`."""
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
            node.pop("additionalProperties", None)  # which keys it covers is now unknown
        if "$ref" in node:
            node["allOf"] = [self._referred(node.pop("$ref"), part), *node.get("allOf", ())]
        if (others := node.pop("unevaluatedProperties", True)) not in (True, {}):
            node["allOf"] = [*node.get("allOf", ()), self._unevaluated(dict(node), others)]
        return node

    def _unevaluated(self, node: Schema, others: object) -> object:
        """Return a schema that holds to `others` each key which neither the node nor its parts declare."""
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
        """Each object and array of the schema, with the one that holds it."""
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
        """`given` and all the parts, with `allOf` and `$ref` followed."""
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
        """`whole` with each branch in the place of its first choice."""
        rest = Conjunction(whole.nodes, whole.choices[1:])
        branches, exclusive = whole.choices[0]
        rivals = self._rivals(branches) if exclusive and self.strict else [True] * len(branches)
        return [self.conjoin(parts, rest) for parts in zip(branches, rivals, strict=True)]

    def _rivals(self, branches: list[object]) -> list[object]:
        """For each branch of a `oneOf`, return a schema that forbids the keys which alone satisfy another.

        That is how protobuf's `oneof` is written. Other overlaps are left to the check of the answer.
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
        """Whether the pattern occurs in the text; None if that cannot be found in bounded time."""
        if (size := self._sizes.get(pattern)) is None:
            size = self._sizes[pattern] = patterns.unrolled_size(pattern)
            self.spend(50 + 5 * min(size, _MAX_PATTERN_SIZE))  # to compile it
            if patterns.looks_around(pattern):
                self._looking.add(pattern)
        if pattern in self._looking:
            return self._backtrack(pattern, text)
        if size > _MAX_PATTERN_SIZE or size * len(text) > _MAX_SEARCH:
            return None
        self.spend(1 + size * len(text) // 200)
        return patterns.search(pattern, text)

    def _backtrack(self, pattern: str, text: str) -> bool | None:
        """Search with a pattern that looks around. Only a sandbox's limit on time bounds this."""
        if not self.strict:
            return None
        if self.steps < _STEPS_TO_BACKTRACK:
            raise TooComplexError("the schema is too complex: a pattern looks ahead or back")
        self.spend(1 + len(text) // 10)
        compiled = patterns.backtracking(pattern)
        return compiled and bool(compiled.search(text))

    def member(self, nodes: Iterable[Schema], key: str | None, pattern: str | None = None) -> list[object]:
        """The schemas of a key's value. With no key, those of any other that matches only `pattern`."""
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
    """Whether a pattern describes a whole time. It then overrides the format: zod's may have no zone."""
    if node["format"] not in ("time", "date-time"):
        return False
    tokens = patterns.tokens(node.get("pattern", ""))
    return ":" in tokens and tokens[0] == "^" and tokens[-1] == "$"


def _modern(part: Schema) -> Schema:
    """The same keywords, with the forms of older drafts and of OpenAPI rewritten."""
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
    """The types that all the nodes allow. "number" brings "integer" with it."""
    types = TYPES
    for node in nodes:
        if "type" in node:
            types &= {*node["type"], *["integer"] * ("number" in node["type"])}
    return types


def listed_values(nodes: Iterable[Schema]) -> list[Any] | None:
    """The shortest `enum` or `const` of the nodes, if any has one."""
    lists = [[node["const"]] if "const" in node else node.get("enum") for node in nodes]
    return min((each for each in lists if each is not None), key=len, default=None)


def item(nodes: Iterable[Schema], index: int) -> list[object]:
    """The schemas of an array's item."""
    return [
        node["prefixItems"][index] if index < len(node.get("prefixItems", ())) else node.get("items", True)
        for node in nodes
    ]
