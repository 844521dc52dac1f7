"""The expression tree of a custom tool's grammar, whatever syntax it came in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Character:
    ranges: tuple[tuple[int, int], ...]  # inclusive ranges of code points


@dataclass(frozen=True)
class Series:
    parts: tuple["Expression", ...]


@dataclass(frozen=True)
class Either:
    parts: tuple["Expression", ...]


@dataclass(frozen=True)
class Repeat:
    part: "Expression"
    min_repeats: int = 0
    max_repeats: int | None = None


@dataclass(frozen=True)
class Name:
    name: str


Expression = Character | Series | Either | Repeat | Name

EMPTY, NOTHING = Series(()), Either(())


def series(*parts: Expression) -> Expression:
    if NOTHING in parts:
        return NOTHING
    kept = tuple(part for part in parts if part != EMPTY)
    return kept[0] if len(kept) == 1 else Series(kept)


def either(*parts: Expression) -> Expression:
    kept = tuple(part for part in parts if part != NOTHING)
    return kept[0] if len(kept) == 1 else Either(kept)


def repeat(part: Expression, operator: str) -> Expression:
    """Returns the part repeated as a regex's operator says, such as `+` or `{2,5}`."""
    bounds = {"*": "0,", "+": "1,", "?": "0,1"}.get(operator, operator.strip("{}").replace(" ", ""))
    min_count, comma, max_count = bounds.partition(",")
    repeated = Repeat(
        part, int(min_count or 0), int(max_count or min_count) if max_count or not comma else None
    )
    if repeated.max_repeats is not None and repeated.max_repeats < repeated.min_repeats:
        raise ValueError(f"the repetition {operator} ends before it begins")
    return repeated


def without_end_recursion(name: str, body: Expression) -> Expression:
    """Returns the body of the rule `name`, with its left and right recursion rewritten as repetition."""
    after, body = _peel(body, Name(name), 0)
    before, middle = _peel(body, Name(name), -1)
    operand = series(Repeat(before), middle)
    infix, suffix = _peel(after, Name(name), -1)
    return series(operand, Repeat(either(suffix, series(infix, operand))))


def _peel(whole: Expression, name: Name, end: int) -> tuple[Expression, Expression]:
    """Splits `whole` in two: what has `name` at this `end` (0 or -1), without the name, and the rest."""
    match whole:
        case Name() if whole == name:
            return EMPTY, NOTHING
        case Either(parts) if parts:
            peeled, others = zip(*(_peel(part, name, end) for part in parts), strict=True)
            return either(*peeled), either(*others)
        case Repeat(part, 0, 1):
            return _peel(either(part, EMPTY), name, end)
        case Series(parts) if parts:
            rest, other = _peel(parts[end], name, end)
            if end == 0:
                return series(rest, *parts[1:]), series(other, *parts[1:])
            return series(*parts[:-1], rest), series(*parts[:-1], other)
    return NOTHING, whole
