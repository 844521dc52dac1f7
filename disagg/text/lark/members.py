"""Rules for the members of an object or the parameters of a call: in the schema's order, or in any."""

from typing import NamedTuple

from disagg.text.lark.rules import Rules

_BITS, _COUNTER_BITS = 64, 16  # of a rule's parameter, in llguidance
_COUNTER = f"[{_BITS - _COUNTER_BITS}:{_BITS}]"


class Members(NamedTuple):
    """The members that an object may have, and the bounds on their number."""

    declared: list[tuple[str, bool]]  # each declared member's rule, and whether the member is required
    other: str | None  # the rule for an undeclared member; None if none is allowed
    min_repeats: int  # the min number of members besides the required ones
    max_repeats: int | None  # the max number of members besides the required ones

    @property
    def counted(self) -> bool:
        return bool(self.min_repeats) or self.max_repeats is not None

    @property
    def fit_a_parameter(self) -> bool:
        """Whether a rule's parameter has room for a bit for each declared member, and for any counter."""
        return len(self.declared) <= _BITS - _COUNTER_BITS * self.counted


def repeated(symbols: str, min_count: int, max_count: int | None) -> str:
    return "" if max_count == 0 else f"({symbols}){{{min_count},{'' if max_count is None else max_count}}}"


def in_order(rules: Rules, members: Members, separator: str) -> str:
    """Returns a rule for one or more members, in the declared order. Only undeclared members are counted."""
    listed = list(members.declared)
    if members.other and members.max_repeats != 0:
        max_count = None if members.max_repeats is None else members.max_repeats - 1
        more = repeated(f"{separator} {members.other}", max(members.min_repeats - 1, 0), max_count)
        listed.append((rules.rule(f"{members.other} {more}"), members.min_repeats > 0))

    def some(part: list[tuple[str, bool]]) -> str:
        """Returns a rule for one or more of these members. Halving keeps the grammar shallow and linear."""
        if len(part) == 1:
            return part[0][0]
        if all(required for _, required in part):
            return rules.rule(f" {separator} ".join(name for name, _ in part))
        halves = part[: len(part) // 2], part[len(part) // 2 :]
        left, right = map(some, halves)
        left_optional, right_optional = (not any(required for _, required in half) for half in halves)
        rest = rules.rule(f"{separator} {right}", *['""'] * right_optional)
        return rules.rule(f"{left} {rest}", *[right] * left_optional)

    return some(listed) if listed else rules.rule()


def in_any_order(rules: Rules, members: Members, separator: str) -> str:
    """Returns a rule for one or more members, in any order.

    The parameter of the rule `rest` has a bit for each declared member that was written, and a counter of the
    undeclared ones. `rest` refers only to itself: llguidance panics on parametric rules that refer to each
    other.
    """
    required = [name for name, needed in members.declared if needed]
    optional = [name for name, needed in members.declared if not needed]
    counts = _Counts(len(required), len(optional), bool(members.other))
    first, rest = rules.rule(), rules.rule(options="::_")
    complete = [f"is_ones([0:{len(required)}])"] * bool(required)
    if members.min_repeats:
        complete.append(counts.at_least(members.min_repeats))
    enough = rules.some_of(optional, 0 if members.other else members.min_repeats)
    rules.add(rest, f'"" %if {_joined("and", complete or ["ge(_, 0)"])}', needs=[*required, enough])
    room = [counts.below(members.max_repeats)] if members.max_repeats else []
    for bit, name in enumerate(required + optional * (members.max_repeats != 0)):
        free = _joined("and", [f"bit_clear({bit})", *room * (bit >= len(required))])
        rules.add(first, f"{name} {rest}::{1 << bit:#x}")
        rules.add(rest, f"{separator} {name} {rest}::set_bit({bit}) %if {free}")
    if members.other and members.max_repeats != 0:
        one, more = (1 << _BITS - _COUNTER_BITS, f"incr({_COUNTER})") if members.counted else (0, "_")
        rules.add(first, f"{members.other} {rest}::{one:#x}")
        rules.add(rest, " %if ".join([f"{separator} {members.other} {rest}::{more}", *room]))
    return first


class _Counts(NamedTuple):
    """Writes conditions on the number of optional and undeclared members so far."""

    required: int
    optional: int
    undeclared: bool

    def _bits(self, comparison: str, count: int) -> list[str]:
        bits = f"[{self.required}:{self.required + self.optional}]"
        return [f"bit_count_{comparison}({bits}, {count})"] * bool(self.optional)

    def at_least(self, count: int) -> str:
        """Returns the condition for `count` members or more.

        One undeclared member is taken to be enough, since further ones might only repeat its key.
        """
        return _joined(
            "or", self._bits("ge", min(count, self.optional)) + [f"ge({_COUNTER}, 1)"] * self.undeclared
        )

    def below(self, count: int) -> str:
        count = min(count, (1 << _COUNTER_BITS) - 1)
        largest = min(self.optional, count - 1)
        splits = range(largest + 1) if self.undeclared else [largest]
        ways = [
            _joined("and", [*self._bits("le", some), f"lt({_COUNTER}, {count - some})"]) for some in splits
        ]
        return _joined("or", ways)


def _joined(operator: str, conditions: list[str]) -> str:
    if len(conditions) == 1:
        return conditions[0]
    half = len(conditions) // 2
    return f"{operator}({_joined(operator, conditions[:half])}, {_joined(operator, conditions[half:])})"
