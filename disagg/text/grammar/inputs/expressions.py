"""The parts of a grammar, whatever syntax it came in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Character:
    ranges: tuple[tuple[int, int], ...]  # of code points, with both ends


@dataclass(frozen=True)
class Series:
    parts: tuple["Expression", ...]


@dataclass(frozen=True)
class Either:
    parts: tuple["Expression", ...]


@dataclass(frozen=True)
class Repeat:
    part: "Expression"
    least: int = 0
    most: int | None = None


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
    """Returns the part under a regex's operator, such as `+` or `{2,5}`."""
    bounds = {"*": "0,", "+": "1,", "?": "0,1"}.get(operator, operator.strip("{}").replace(" ", ""))
    least, comma, most = bounds.partition(",")
    repeated = Repeat(part, int(least or 0), int(most or least) if most or not comma else None)
    if repeated.most is not None and repeated.most < repeated.least:
        raise ValueError(f"the repetition {operator} ends before it begins")
    return repeated


def without_end_recursion(name: str, body: Expression) -> Expression:
    """Returns the body of the rule `name`, with repetitions where it began or ended with that rule."""
    after, body = _peel(body, Name(name), 0)
    before, middle = _peel(body, Name(name), -1)
    operand = series(Repeat(before), middle)
    infix, suffix = _peel(after, Name(name), -1)
    return series(operand, Repeat(either(suffix, series(infix, operand))))


def _peel(whole: Expression, name: Name, end: int) -> tuple[Expression, Expression]:
    """Returns the texts that have the name at this end (0 or -1), less the name, and all the other texts."""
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
