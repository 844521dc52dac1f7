"""Proves that no value fits two branches of a `oneOf`, which a grammar can then treat as an `anyOf`."""

import itertools
from collections.abc import Hashable

from disagg.text.schema.document import Conjunction, Document, Schema, listed_values, types_of
from disagg.text.schema.validation import Validator

Nodes = tuple[Schema, ...]

_DEPTH = 3  # of the nested objects in which a telling property is looked for


class Overlaps:
    def __init__(self, document: Document, validator: Validator) -> None:
        self._document, self._validator = document, validator

    def may_overlap(self, branches: list[Conjunction], depth: int = _DEPTH) -> bool:
        owners: dict[Hashable, int] = {}
        listed, unlisted = [], []
        for index, branch in enumerate(branches):
            for nodes in self._without_choices(branch):
                if (values := listed_values(nodes)) is None:
                    unlisted.append((index, nodes))
                    continue
                listed.append((index, values := self._validator.admitted(nodes, values)))
                if any(owners.setdefault(self._validator.identity(each), index) != index for each in values):
                    return True
        for (index, nodes), (other, values) in itertools.product(unlisted, listed):
            self._document.spend(1)
            if index != other and self._validator.admitted(nodes, values):
                return True
        for (index, nodes), (other, others) in itertools.combinations(unlisted, 2):
            self._document.spend(1)
            if index != other and self._may_share(nodes, others, depth):
                return True
        return False

    def _without_choices(self, whole: Conjunction) -> list[Nodes]:
        pending = [whole]
        for each in pending:
            pending += self._document.alternatives(each) if each.choices else ()
        return [each.nodes for each in pending if not each.choices]

    def _may_share(self, first: Nodes, second: Nodes, depth: int) -> bool:
        types = types_of(first + second)
        if types != {"object"} or not depth:
            return bool(types)
        document = self._document
        for key in dict.fromkeys(key for node in first + second for key in node.get("required", ())):
            members = [document.conjoin(document.member(nodes, key)) for nodes in (first, second)]
            if not self.may_overlap(members, depth - 1):
                return False
        return True
