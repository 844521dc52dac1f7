"""Terminals for the JSON numbers in a range. The digits are compared exactly, never as floats."""

import math
from collections.abc import Iterable
from fractions import Fraction

from disagg.text.lark.rules import Rules
from disagg.text.schema.document import Schema

_DIGITS = 40  # of a bound, on each side of the point; a longer bound is rounded inwards
_EXACT = 2**53  # floats hold every integer up to this one
_MAX_LISTED = 256
_WHOLE, _FRACTION = "(0|[1-9][0-9]*)", r"(\.[0-9]+)?"
_LARGE = "([0-2][0-9]{2}|30[0-7])"  # the exponents of three digits that keep a float finite
_ANY = rf"/-?({_WHOLE}{_FRACTION}([eE](-[0-9]{{1,3}}|\+?[0-9]{{1,2}}))?|[0-9]{_FRACTION}[eE]\+?{_LARGE})/"


def number(rules: Rules, nodes: tuple[Schema, ...], integer: bool) -> str | None:
    """Returns a grammar symbol for the numbers that all the nodes allow, or None if there are none."""
    steps = [Fraction(str(node["multipleOf"])) for node in nodes if "multipleOf" in node]
    low = max(_lower_bounds(nodes, "minimum", "exclusiveMinimum", 1), default=None)
    high = max(_lower_bounds(nodes, "maximum", "exclusiveMaximum", -1), default=None)
    high = None if high is None else -high
    # A client would round a number this large if it had a fraction, perhaps to beyond its bound.
    integer |= (low or 0) >= _EXACT or (high or 0) <= -_EXACT
    ending = "" if integer else _FRACTION
    if steps:
        steps += [Fraction(1)] * integer
        step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))
        if (fractions := _fractions(step)) is None:
            return _multiples(rules, low, high, step)
        if low is not None and high is not None and math.ceil(low / step) * step > high:
            return None
        ending = fractions
    elif low is None and high is None:
        return rules.terminal(f"/-?{_WHOLE}/" if integer else _ANY)
    unit, limit = Fraction(1, 1 if integer else 10**_DIGITS), Fraction(10**_DIGITS)
    low = None if low is None else max(math.ceil(low / unit) * unit, -limit)
    high = None if high is None else min(math.floor(high / unit) * unit, limit)
    if (-limit if low is None else low) > (limit if high is None else high):
        return None
    signs = []
    if high is None or high >= 0:
        signs.append(_between(max(low or Fraction(0), Fraction(0)), high, ending))
    if low is None or low < 0:
        min_magnitude = max(-(high or Fraction(0)), Fraction(0))
        signs.append(f'"-" {_between(min_magnitude, None if low is None else -low, ending)}')
    return rules.terminal(" | ".join(signs))


def _lower_bounds(nodes: tuple[Schema, ...], inclusive: str, exclusive: str, sign: int) -> Iterable[Fraction]:
    """Yields inclusive lower bounds on `sign` times the number, which hold even if it is read as a float."""
    for node in nodes:
        for keyword in node.keys() & {inclusive, exclusive}:
            bound = sign * node[keyword]
            if abs(bound) >= _EXACT:
                yield Fraction(bound) + (keyword == exclusive)
            else:
                yield Fraction(str(math.nextafter(bound, math.inf) if keyword == exclusive else bound))


def _multiples(rules: Rules, low: Fraction | None, high: Fraction | None, step: Fraction) -> str | None:
    """Returns a symbol for the multiples of `step` in a range: a list if few, else llguidance's own."""
    first = None if low is None else math.ceil(max(low, Fraction(-_EXACT)) / step)
    last = None if high is None else math.floor(min(high, Fraction(_EXACT)) / step)
    whole = step.denominator == 1
    plain = int if whole else float
    if first is not None and last is not None and last - first < _MAX_LISTED:
        texts = [text for count in range(first, last + 1) for text in spellings(plain(count * step))]
        return rules.literal(*texts) if texts else None
    schema = {"type": "integer" if whole else "number", "multipleOf": plain(step)}
    for keyword, count in (("minimum", first), ("maximum", last)):
        if count is not None:
            schema[keyword] = plain(count * step)
    return rules.other(json_schema=schema | {"x-guidance": {"whitespace_flexible": False}})


def _fractions(step: Fraction) -> str | None:
    """Returns a regex for the fraction of a multiple of `step`, or None if it depends on the whole part."""
    places = len(str(step.denominator)) - 1
    if step == 1:
        return ""
    if step == Fraction(1, 10**places):
        return rf"(\.[0-9]{{1,{places}}}0*)?"
    if step.numerator > 1 or step.denominator > _MAX_LISTED:
        return None
    listed = (_digits(count * step)[1] or "0" for count in range(step.denominator))
    return rf"(\.({'|'.join(listed)})0*)?"


def spellings(value: float) -> list[str]:
    """Returns the ways to write one number in JSON."""
    if isinstance(value, int):
        return [str(value)]
    return [repr(value), *[str(int(value))] * value.is_integer()] if math.isfinite(value) else []


def _between(low: Fraction, high: Fraction | None, ending: str) -> str:
    """Returns a terminal's body for unsigned numbers from `low` to `high`.

    The regex `ending` matches what follows the whole part.
    """
    bounds = [f"/{_WHOLE}{ending}/"]
    if low:
        whole, fraction = _digits(low)
        same = _fraction_at_least(fraction)
        bounds.append(rf"/([0-9]{{{len(whole) + 1},}}{_beyond(whole, '9')})(\..*)?|{whole}{same}/")
    if high is not None:
        whole, fraction = _digits(high)
        same = _fraction_at_most(fraction)
        bounds.append(rf"/([0-9]{{0,{len(whole) - 1}}}{_beyond(whole, '0')})(\..*)?|{whole}(\.{same})?/")
    return f"({' & '.join(bounds)})"


def _digits(value: Fraction) -> tuple[str, str]:
    whole, fraction = divmod(int(value * 10**_DIGITS), 10**_DIGITS)
    return str(whole), str(fraction).zfill(_DIGITS).rstrip("0")


def _past(digit: str, end: str) -> str:
    """Returns the regex class of the digits past `digit`, in the direction of `end` ("9" or "0")."""
    return f"[{int(digit) + 1}-9]" if end == "9" else f"[0-{int(digit) - 1}]"


def _beyond(digits: str, end: str) -> str:
    """Returns regex alternatives for the numbers as long as `digits` that lie past it, towards `end`.

    Each alternative begins with "|", so that the result can be appended to another regex.
    """
    return "".join(
        f"|{digits[:at]}{_past(digit, end)}[0-9]{{{len(digits) - at - 1}}}"
        for at, digit in enumerate(digits)
        if digit != end
    )


def _fraction_at_least(digits: str) -> str:
    regex = ".*"
    for digit in reversed(digits):
        regex = f"9{regex}" if digit == "9" else f"({digit}{regex}|{_past(digit, '9')}.*)"
    return rf"\.{regex}" if digits else r"(\..*)?"


def _fraction_at_most(digits: str) -> str:
    regex = "0*"
    for digit in reversed(digits):
        regex = f"(0{regex})?" if digit == "0" else f"({digit}{regex}|{_past(digit, '0')}.*)?"
    return regex
