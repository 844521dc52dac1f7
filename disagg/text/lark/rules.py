"""Collects the rules of a Lark grammar, and leaves out those that no text can finish.

A client's text goes only into terminals. So the names of rules can be read from the body of a rule.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from disagg.errors import InvalidRequestError

MAX_BYTES = 1 << 20
TEXT = "/(?s:.*)/"

_RULE_NAME = re.compile(r"\br\d+\b")

quoted = json.dumps  # a Lark literal


def check_size(nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise InvalidRequestError(
            f"the schemas take {nbytes:,} bytes or more, and the limit is {MAX_BYTES:,}"
        )


def without(*regexes: str) -> str:
    """Returns a terminal's body for any text in which none of the regexes occurs."""
    return f"({TEXT} & ~/(?s:.*)({'|'.join(regexes)})(?s:.*)/)"


class _Alternative(NamedTuple):
    rule: str
    body: str
    needs: set[str]  # the names of the rules that this alternative needs
    enough: int  # how many of `needs` must be finishable


class Rules:
    """A Lark grammar under construction. It names each rule and terminal, and bounds their total size."""

    def __init__(self) -> None:
        self._heads: dict[str, str] = {}
        self._alternatives: list[_Alternative] = []
        self._terminals: dict[str, str] = {}  # each terminal's name, by its body
        self._lazy: dict[str, str] = {}
        self._others: dict[str, dict[str, Any]] = {}  # the grammars that `other` added, by their JSON
        self._bytes = 0

    def _count(self, text: str) -> None:
        self._bytes += len(text) + 3
        check_size(self._bytes)

    def rule(self, *bodies: str, options: str = "") -> str:
        """Adds a rule with these alternatives, and returns its name. `add` can give it more."""
        name = f"r{len(self._heads)}"
        self._heads[name] = name + options
        self._count(name)
        for body in bodies:
            self.add(name, body)
        return name

    def add(self, name: str, body: str, needs: Iterable[str] = ()) -> None:
        """Adds an alternative to the rule `name`.

        The alternative is kept only if the rules in its body, and those in `needs`, can be finished.
        """
        self._count(body)
        rules = set(_RULE_NAME.findall(" ".join([body, *needs])))
        self._alternatives.append(_Alternative(name, body, rules, len(rules)))

    def some_of(self, names: list[str], count: int) -> str:
        """Returns a rule for the `needs` of `add`. It can be finished if `count` of these rules can."""
        self._alternatives.append(_Alternative(name := self.rule(), '""', set(names), count))
        return name

    def terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._count(body)
            self._terminals[body] = f"T{len(self._terminals)}"
        return self._terminals[body]

    def literal(self, *texts: str) -> str:
        """Returns a terminal for any one of the texts."""
        return self.terminal(" | ".join(map(quoted, dict.fromkeys(texts))))

    def shortest(self, body: str) -> str:
        """Returns a rule for a terminal that ends as soon as it matches."""
        if body not in self._lazy:
            self._lazy[body] = self.rule(self.terminal(body), options="[lazy]")
        return self._lazy[body]

    def other(self, **grammar: Any) -> str:
        """Adds a separate grammar, which llguidance reads itself, and returns a reference to it."""
        if (text := json.dumps(grammar)) not in self._others:
            self._count(text)
            self._others[text] = {"name": f"g{len(self._others)}", **grammar}
        return f"@{self._others[text]['name']}"

    def finish(self, start: str, needed: dict[str, str]) -> str:
        """Returns llguidance's list of grammars, in JSON.

        `needed` maps each rule that must be finishable to the reason that the error gives if it is not.
        """
        bodies = self._finishable()
        for name, what in needed.items():
            if name not in bodies:
                raise InvalidRequestError(f"the schema cannot be enforced: it is unsatisfiable, as {what}")
        lines = [f"{self._heads[name]}: {' | '.join(each)}" for name, each in bodies.items()]
        lines += [f"{name}: {body}" for body, name in self._terminals.items()]
        lark = "\n".join([f"start: {start}", *lines, ""])
        grammar = json.dumps({"grammars": [{"name": "answer", "lark_grammar": lark}, *self._others.values()]})
        check_size(len(grammar))
        return grammar

    def _finishable(self) -> dict[str, list[str]]:
        """Returns the bodies of the alternatives that some text can finish, by rule."""
        missing = [each.enough for each in self._alternatives]
        waiting = defaultdict(list)
        for index, each in enumerate(self._alternatives):
            for name in each.needs:
                waiting[name].append(index)
        ready = [index for index, count in enumerate(missing) if not count]
        for index in ready:
            for other in waiting.pop(self._alternatives[index].rule, ()):
                missing[other] -= 1
                if not missing[other]:
                    ready.append(other)
        bodies: dict[str, list[str]] = {}
        for index in sorted(ready):
            name, body, *_ = self._alternatives[index]
            bodies.setdefault(name, []).append(body)
        return bodies
