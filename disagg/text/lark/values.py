"""Writes the rules for the values that a schema allows.

llguidance's own translation of schemas rounds numbers, lets some invalid values through and forbids some
escapes. Here each combination of a schema's parts gets one rule, however many references lead to it.
"""

import json
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from disagg.text.lark import numbers
from disagg.text.lark.members import Members, in_any_order, in_order, repeated
from disagg.text.lark.rules import Rules
from disagg.text.lark.strings import QUOTE, Strings, spellings
from disagg.text.schema.document import Conjunction, Document, Schema, item, listed_values, types_of
from disagg.text.schema.validation import Validator

Nodes = tuple[Schema, ...]
# A way to write values, such as JSON. It gives the bodies of a rule for the values that all the nodes allow.
Notation = Callable[[Nodes], Iterable[str | None]]

# At most one space is allowed: a confused model could fill its answer with unbounded whitespace.
COMMA, _COLON = "/, ?/", "/: ?/"
_NEVER = 1 << 30  # a count that no answer reaches
_MAX_DISTINCT = 64  # the max number of values for which a grammar enforces `uniqueItems`, with a bit each


class Values:
    """Writes the rules for one schema's values. With `ordered`, properties keep the schema's order."""

    def __init__(self, rules: Rules, document: Document, *, ordered: bool) -> None:
        self.rules, self.document, self._ordered = rules, document, ordered
        self.strings, self.validator = Strings(rules, document), Validator(document)
        self._names: dict[Hashable, str] = {}
        self._unwritten: deque[tuple[str, Conjunction, Notation]] = deque()

    def write(self, parts: list[object], notation: Notation) -> str:
        """Returns the rule for the values that fit all the parts, and writes every rule that it needs."""
        start = self.rule(parts, notation)
        while self._unwritten:
            name, whole, notation = self._unwritten.popleft()
            bodies = self._branches(whole, notation) if whole.choices else notation(whole.nodes)
            for body in dict.fromkeys(filter(None, bodies)):
                self.rules.add(name, body)
        return start

    def rule(self, parts: list[object], notation: Notation) -> str:
        """Returns the name of the rule for the values that fit all the parts. `write` writes its bodies."""
        return self._named(self.document.conjoin(parts), notation)

    def _named(self, whole: Conjunction, notation: Notation) -> str:
        key = (
            notation,
            frozenset(map(id, whole.nodes)),
            frozenset(id(each.branches) for each in whole.choices),
        )
        if key not in self._names:
            self.document.spend(10)
            self._names[key] = self.rules.rule()
            self._unwritten.append((self._names[key], whole, notation))
        return self._names[key]

    def _branches(self, whole: Conjunction, notation: Notation) -> list[str]:
        return [self._named(branch, notation) for branch in self.document.alternatives(whole)]

    def listed(self, nodes: Nodes) -> list[Any] | None:
        """Returns all the values that the nodes allow, or None if no node has an `enum` or a `const`."""
        values = listed_values(nodes)
        return None if values is None else self.validator.admitted(nodes, values)

    def json(self, nodes: Nodes) -> Iterable[str | None]:
        """Yields the bodies of a rule for the nodes' values in JSON. This is the usual `Notation`."""
        if (values := self.listed(nodes)) is not None:
            yield from self._constants(values)
            return
        types = types_of(nodes)
        if words := ["null"] * ("null" in types) + ["true", "false"] * ("boolean" in types):
            yield self.rules.literal(*words)
        if "integer" in types:
            yield numbers.number(self.rules, nodes, "number" not in types)
        if "string" in types:
            yield from self._string(nodes)
        if "array" in types:
            yield from self._array(nodes)
        if "object" in types:
            yield from self._object(nodes)

    # A format that spells strings or keys in its own way overrides the next four methods.

    def _string(self, nodes: Nodes) -> Iterable[str | None]:
        yield self.strings.string(nodes)

    def _texts(self, texts: list[str]) -> Iterable[str]:
        yield self.strings.one_of(texts)

    def _declared_key(self, key: str) -> str:
        return self.strings.one_of([key])

    def _undeclared_key(self, inside: str) -> str:
        return self.rules.terminal(f"{QUOTE} ({inside}) {QUOTE}")

    def _constants(self, values: list[Any]) -> Iterable[str]:
        if texts := [value for value in values if isinstance(value, str)]:
            yield from self._texts(texts)
        words = [json.dumps(value) for value in values if value is None or isinstance(value, bool)]
        words += [
            text for value in values if type(value) in (int, float) for text in numbers.spellings(value)
        ]
        if words:
            yield self.rules.literal(*words)
        for value in values:
            if isinstance(value, list | dict):
                yield self.rule([exactly(value)], self.json)

    def _array(self, nodes: Nodes) -> Iterable[str]:
        min_count, max_count = _counts(nodes, "Items")
        if max_count is not None and min_count > max_count:
            return
        if not min_count:
            yield '"[" "]"'
        if max_count == 0:
            return
        if (members := self._distinct_items(nodes, min_count, max_count)) and members.fit_a_parameter:
            if min_count <= len(members.declared):
                yield f'"[" {in_any_order(self.rules, members, COMMA)} "]"'
            return
        # Each item before `last` has a schema of its own, and all from `last` on share one.
        last = max((len(node.get("prefixItems", ())) for node in nodes), default=0)
        last = last if max_count is None else min(last, max_count - 1)
        each = self.rule(item(nodes, last), self.json)
        more = repeated(
            f"{COMMA} {each}",
            max(min_count - last - 1, 0),
            None if max_count is None else max_count - last - 1,
        )
        items = self.rules.rule(f"{each} {more}")
        for index in reversed(range(last)):
            each = self.rule(item(nodes, index), self.json)
            items = self.rules.rule(f"{each} {COMMA} {items}", *[each] * (index + 1 >= min_count))
        yield f'"[" {items} "]"'

    def _distinct_items(self, nodes: Nodes, min_count: int, max_count: int | None) -> Members | None:
        """Returns the possible items of a `uniqueItems` array as members, if the schema lists them.

        Otherwise returns None, and uniqueness is left to the check of the finished answer.
        """
        if not any(node.get("uniqueItems") for node in nodes) or any("prefixItems" in node for node in nodes):
            return None
        whole = self.document.conjoin(item(nodes, 0))
        values = [True, False] if types_of(whole.nodes) == {"boolean"} else listed_values(whole.nodes)
        if whole.choices or not values or len(values) > _MAX_DISTINCT:
            return None
        distinct = {
            self.validator.identity(each): each for each in self.validator.admitted(whole.nodes, values)
        }
        rules = [self.rule([{"const": each}], self.json) for each in distinct.values()]
        return Members([(rule, False) for rule in rules], None, min_count, max_count)

    def _object(self, nodes: Nodes) -> Iterable[str]:
        def member(key: str, parts: list[object]) -> str:
            return f"{key} {_COLON} {self.rule(parts, self.json)}"

        keys, others, names = declared_keys(nodes), [], self.key_names(nodes)
        for pattern, matching in self.key_classes(nodes) if names is not None else ():
            if False not in (parts := self.document.member(nodes, None, pattern)):
                inside = f"{self.strings.key_except(keys)}{matching}{names}"
                others.append(member(self._undeclared_key(inside), parts))
        declared = {key: member(self._declared_key(key), self.document.member(nodes, key)) for key in keys}
        return [f'"{{" {body} "}}"' for body in self.members(nodes, declared, others, COMMA)]

    def key_names(self, nodes: Nodes) -> str | None:
        """Returns what `propertyNames` adds to an undeclared key's terminal; None if it allows none."""
        if not (parts := _name_schemas(nodes)):
            return ""
        pending, ways, declared = [self.document.conjoin(parts)], [], set(declared_keys(nodes))
        for whole in pending:
            if whole.choices:
                pending += self.document.alternatives(whole)
            elif (values := self.listed(whole.nodes)) is not None:
                texts = [each for each in values if isinstance(each, str) and each not in declared]
                ways += [self.rules.literal(*spellings(texts))] if texts else []
            elif "string" in types_of(whole.nodes):
                if (inside := self.strings.inside(whole.nodes)) is None:
                    self.document.cannot_enforce("a pattern of unusual syntax in propertyNames")
                    return ""
                ways.append(self.rules.terminal(inside))
        return f" & ({' | '.join(ways)})" if ways else None

    def key_classes(self, nodes: Iterable[Schema]) -> Iterable[tuple[str | None, str]]:
        """Yields each pattern of `patternProperties`, and then None for the keys that match no pattern.

        With each comes a suffix for a key's terminal, which admits only keys that match that pattern and no
        other.
        """
        listed = dict.fromkeys(pattern for node in nodes for pattern in node.get("patternProperties", ()))
        self.document.spend(len(listed) ** 2)
        sure = {pattern: self.strings.containing(pattern) for pattern in listed}
        possible = {pattern: self.strings.containing(pattern, surely=False) for pattern in listed}
        if None in (*sure.values(), *possible.values()):
            self.document.cannot_enforce("a pattern of unusual syntax in patternProperties")
            yield None, ""
            return
        for pattern in (*listed, None):
            others = "".join(f" & ~{name}" for other, name in possible.items() if other != pattern)
            yield pattern, others if pattern is None else f" & {sure[pattern]}{others}"

    def members(self, nodes: Nodes, declared: dict[str, str], others: list[str], separator: str) -> list[str]:
        """Returns the bodies for an object's inside, given those of its declared and undeclared members."""
        required = {key for node in nodes for key in node.get("required", ())}
        if names := _name_schemas(nodes):
            declared = {key: body for key, body in declared.items() if not self.validator.fault(names, key)}
            if not required <= declared.keys():
                return []
        optional = len(declared) - len(required)
        min_count, max_count = _counts(nodes, "Properties")
        min_count, max_count = (
            max(min_count - len(required), 0),
            None if max_count is None else max_count - len(required),
        )
        if (max_count is not None and max_count < min_count) or (not others and min_count > optional):
            return []
        listed = [(self.rules.rule(body), key in required) for key, body in declared.items()]
        members = Members(listed, self.rules.rule(*others) if others else None, min_count, max_count)
        counts_declared = members.counted and optional > 0
        if counts_declared and not members.fit_a_parameter:
            self.document.cannot_enforce("a minProperties or maxProperties on too many properties")
        any_order = counts_declared or (not self._ordered and len(listed) + bool(others) > 1)
        write = in_any_order if any_order and members.fit_a_parameter else in_order
        return [write(self.rules, members, separator), *[""] * (not required and not min_count)]


def declared_keys(nodes: Iterable[Schema]) -> list[str]:
    nodes = list(nodes)
    keys = (key for keyword in ("properties", "required") for node in nodes for key in node.get(keyword, ()))
    return list(dict.fromkeys(keys))


def _name_schemas(nodes: Nodes) -> list[object]:
    return [node["propertyNames"] for node in nodes if "propertyNames" in node]


def exactly(value: list[Any] | dict[str, Any]) -> Schema:
    """Returns a schema that allows only this array or object, written in terms of its members."""
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "minItems": len(value), "maxItems": len(value)}
    properties = {key: {"const": each} for key, each in value.items()}
    return {"type": "object", "properties": properties, "required": [*value], "additionalProperties": False}


def _counts(nodes: Nodes, what: str) -> tuple[int, int | None]:
    min_count = max((node.get(f"min{what}", 0) for node in nodes), default=0)
    max_count = min((node.get(f"max{what}", _NEVER) for node in nodes), default=_NEVER)
    return min_count, None if max_count >= _NEVER else max_count
