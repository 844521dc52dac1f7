"""Dataclasses as msgpack, checked against their annotations on receipt.

A dataclass travels as [name, *fields]. pydantic would do this, but workers must run without it.
"""

import dataclasses
import functools
import operator
import types
from collections.abc import Callable
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgpack

VERSION = 1
MAX_BYTES = 256 << 20

T = TypeVar("T")
Reader = Callable[[Any], Any]
_cache: Callable[[Callable[[Any], Reader]], Callable[[Any], Reader]] = functools.cache


class MalformedError(ValueError):
    """The bytes are not a message of this version."""


def encode(value: object) -> bytes:
    data: bytes = msgpack.packb([VERSION, value], default=lambda item: _writer(type(item))(item))
    return data


def decode(data: bytes, kind: type[T]) -> T:
    try:
        version, raw = msgpack.unpackb(data, strict_map_key=False)
        if version != VERSION:
            raise ValueError(f"the peer speaks protocol version {version!r:.20}, and we speak {VERSION}")
        value: T = _reader(kind)(raw)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise MalformedError(str(error) or type(error).__name__) from None
    return value


@_cache
def _writer(kind: type) -> Callable[[object], tuple[object, ...]]:
    names = [field.name for field in dataclasses.fields(kind)]
    if not names:
        return lambda _: (kind.__name__,)
    return operator.attrgetter("__class__.__name__", *names)


def _expect(raw: Any, kind: type) -> Any:
    if type(raw) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {type(raw).__name__}")
    return raw


@_cache
def _reader(hint: Any) -> Reader:
    origin, args = get_origin(hint), get_args(hint)
    if dataclasses.is_dataclass(hint):
        return _dataclass_reader(hint)
    if origin in (Union, types.UnionType):
        return _union_reader(args)
    if origin is Literal:
        return lambda raw: args[args.index(raw)]
    if origin is dict:
        key, value = map(_reader, args)
        return lambda raw: {key(k): value(v) for k, v in _expect(raw, dict).items()}
    if origin is list or (origin is tuple and args[-1] is Ellipsis):
        item = _reader(args[0])
        if args[0] is int:  # token lists are long: check them at C speed
            return lambda raw: origin(raw if set(map(type, _expect(raw, list))) <= {int} else map(item, raw))
        return lambda raw: origin(map(item, _expect(raw, list)))
    if origin is tuple:
        items = [_reader(arg) for arg in args]
        return lambda raw: tuple([read(part) for read, part in zip(items, _expect(raw, list), strict=True)])
    if hint is float:
        return lambda raw: float(raw) if type(raw) is int else _expect(raw, float)
    return lambda raw: _expect(raw, hint)


def _dataclass_reader(kind: Any) -> Reader:
    hints = get_type_hints(kind)
    fields = [(field.name, _reader(hints[field.name])) for field in dataclasses.fields(kind)]

    def read(raw: Any) -> Any:
        name, *parts = _expect(raw, list)
        if name != kind.__name__:
            raise TypeError(f"expected {kind.__name__}")
        return kind(**{field: reader(part) for (field, reader), part in zip(fields, parts, strict=True)})

    return read


def _union_reader(options: tuple[Any, ...]) -> Reader:
    named = {option.__name__: _reader(option) for option in options if dataclasses.is_dataclass(option)}  # type: ignore[union-attr]
    plain = {get_origin(o) or o: _reader(o) for o in options if not dataclasses.is_dataclass(o)}
    if float in plain:
        plain.setdefault(int, plain[float])

    def read(raw: Any) -> Any:
        reader = named.get(raw[0]) if named and type(raw) is list and raw else plain.get(type(raw))
        if reader is None:
            raise TypeError(f"unexpected {type(raw).__name__}")
        return reader(raw)

    return read
