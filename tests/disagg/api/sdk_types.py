"""Walks the request types of an SDK, which are `TypedDict`s, and makes example values from them."""

import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any, Literal, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

fields_of = functools.cache(get_type_hints)


def nested_names(kind: Any, seen: set[Any]) -> set[str]:
    """Return the name of every field, at any depth."""
    if not is_typeddict(kind):
        return set().union(*(nested_names(each, seen) for each in get_args(kind)))
    if kind in seen:
        return set()
    seen.add(kind)
    return set(fields_of(kind)).union(*(nested_names(each, seen) for each in fields_of(kind).values()))


def examples(kind: Any, name: str) -> Iterator[Any]:
    """Yield values in which each field, literal and branch of a union occurs. A string is its `<name>`."""
    origin, inner = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        yield from _objects(kind)
    elif origin is Literal:
        yield from inner
    elif origin in (Union, types.UnionType):
        yield from (value for branch in inner for value in examples(branch, name))
    elif origin is dict or kind is object:
        yield {}
    elif origin in (list, Iterable) or getattr(origin, "__name__", "") == "SequenceNotStr":
        yield from ([value] for value in examples(inner[0], name))
    elif kind in (str, int, float, bool):
        yield {str: f"<{name}>", int: 1, float: 0.5, bool: True}[kind]


def _objects(kind: Any) -> Iterator[dict[str, Any]]:
    marked = get_type_hints(kind, include_extras=True)
    required = [name for name, hint in marked.items() if "Required[" in str(hint)[:40]]
    least = {name: next(examples(fields_of(kind)[name], name)) for name in required}
    yield least
    for name, hint in fields_of(kind).items():
        values = examples(hint, name)
        if name == "cache_control":  # which nearly every type has
            values = iter([next(values)])
        yield from (least | {name: value} for value in values if value != least.get(name))


def leaves(kind):
    """Return the typed dictionaries and constants that a type allows, through its unions and lists."""
    if is_typeddict(kind) or isinstance(kind, str):
        return [kind]
    return [leaf for each in get_args(kind) for leaf in leaves(each)]


def types_of(kind):
    return {
        name for each in leaves(kind) if not isinstance(each, str) for name in leaves(fields_of(each)["type"])
    }


def example(kind):
    """Return one value of a type. A dictionary has its required fields, and its `type`."""
    if is_typeddict(kind):
        marked = get_type_hints(kind, include_extras=True)
        required = [name for name, each in marked.items() if "Required[" in str(each)[:30] or name == "type"]
        return {name: example(fields_of(kind)[name]) for name in required}
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Literal:
        return inner[0]
    if origin is Union:
        return example(inner[0])
    if origin is dict or kind is object:
        return {}
    return [example(inner[0])] if origin else {str: "word", bool: True}.get(kind, 1)
