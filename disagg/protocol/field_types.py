"""Checks a dataclass's fields against their annotations with msgspec, and words the errors."""

import functools
import reprlib
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import msgspec
from msgspec import Meta, ValidationError, convert, inspect

MAX_INT = 2**63 - 1  # the upper bound of a number that has no bound of its own

Positive = Annotated[int, Meta(ge=1, le=MAX_INT)]
NonNegative = Annotated[int, Meta(ge=0, le=MAX_INT)]

_REFUSED = (ValidationError, UnicodeEncodeError)  # msgspec raises the second for a lone surrogate
_NOUNS = {inspect.BoolType: "true or false", inspect.StrType: "a string"}


def convert_fields(
    instance: Any,
    error: Callable[[str, str], Exception],
    adapt: Callable[[str, Any], Any] = lambda name, value: value,
) -> dict[str, Any]:
    """Returns the values of a dataclass's fields, each converted to its annotated type.

    A value that msgspec refuses is tried again as `adapt(name, value)`. If that is refused too, this raises
    `error(message, name)`. For a list or a dict, the message quotes the annotation's `Meta(description=...)`.
    """
    values = {}
    for name, box in _boxes(instance.__class__).items():
        value = getattr(instance, name)
        try:
            values[name] = convert((value,), box).value
        except _REFUSED:
            value = adapt(name, value)
            try:
                values[name] = convert((value,), box).value
            except _REFUSED:
                raise error(f"{name} must be {_complaint(value, box)}", name) from None
    return values


@functools.cache
def _boxes(kind: Any) -> dict[str, Any]:
    """Returns, for each field of a dataclass, a struct that has one field of the same type.

    msgspec analyzes a struct's annotations once, but a bare annotation at every call.
    """
    return {f.name: msgspec.defstruct("Box", [("value", f.type)], array_like=True) for f in fields(kind)}


def _complaint(value: Any, box: Any) -> str:
    """Returns what a field takes and what it was given, such as "an integer of at least 1, not 0"."""
    huge = isinstance(value, int | float) and value > MAX_INT
    wanted = _describe(inspect.type_info(box.__annotations__["value"]), huge)
    # Halve a list or dict down to the one entry that is refused, since it may have thousands.
    while type(value) in (list, dict) and len(value) > 1:
        entries, middle = list(value.items() if isinstance(value, dict) else value), len(value) // 2
        try:
            convert((first := type(value)(entries[:middle]),), box)
            value = type(value)(entries[middle:])
        except _REFUSED:
            value = first
    return f"{wanted}, not {reprlib.repr(value)}"


def _describe(kind: inspect.Type, huge: bool) -> str:
    """Returns a type in words. Every number type must have a lower bound.

    An upper bound of `MAX_INT` or more is named only if the refused value is `huge`.
    """
    match kind:
        case inspect.Metadata(extra_json_schema={"description": str(description)}):
            return description
        case inspect.UnionType():
            return " or ".join(_describe(each, huge) for each in kind.types if each != inspect.NoneType())
        case inspect.LiteralType():
            return "one of " + ", ".join(map(str, kind.values))
        case inspect.IntType() | inspect.FloatType():
            noun = "an integer" if isinstance(kind, inspect.IntType) else "a number"
            lower = f"of at least {kind.ge}" if kind.gt is None else f"above {kind.gt}"
            if kind.le is None or (kind.le >= MAX_INT and not huge):
                return f"{noun} {lower}"
            return f"{noun} {lower} and at most {kind.le}"
    return _NOUNS.get(type(kind), "of its declared type")
