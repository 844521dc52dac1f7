"""Saves Triton's interpreter from checking the same types again and again.

A call such as `x + 1` or `tl.load(p, mask)` checks, converts and broadcasts its arguments, and then asks the
interpreter's builder for a few numpy operations. Which operations those are depends only on the arguments'
types and constants, as it does in the compiler. So Triton's own code runs once for each such signature, on
placeholders, and later calls replay what it asked of the builder.
"""

from collections.abc import Callable
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton.language as tl
from triton.runtime import interpreter

_MAX_PLANS = 4096  # for each function; a loop's counter is a constant here, so signatures have no bound
_SEQUENCES = tuple, list, tl.tuple


class _Placeholder:
    """Stands for a tensor's values."""

    data = SimpleNamespace(size=2)  # so that `if mask` is true, as in the compiler; any other use fails


class _Plan(NamedTuple):
    """What a call does. Positions count the constants, then the tensors given, then the steps' results."""

    constants: list[Any]
    steps: list[tuple[Callable[..., Any], Callable[..., Any]]]  # a builder's method; what picks its arguments
    result: int
    fields: dict[str, Any]  # of the resulting tensor


class _Recorder:
    """A builder that notes the operations that it is asked for. The real one makes types and constants."""

    def __init__(self) -> None:
        self.calls: list[tuple[Callable[..., Any], list[Any], _Placeholder]] = []

    def __getattr__(self, name: str) -> Any:
        member = getattr(interpreter.interpreter_builder, name)

        def note(*arguments: Any) -> _Placeholder:
            self.calls.append((member, [*map(_plain, arguments)], result := _Placeholder()))
            return result

        return note if name.startswith("create_") else member


def replaying(builtin: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function of `triton.language` in the form in which an interpreted kernel calls it."""
    plans: dict[tuple[Any, ...], _Plan | None] = {}
    tensor, semantic = tl.tensor, interpreter.interpreter_semantic

    def call(*arguments: Any, _semantic: Any = None, **options: Any) -> Any:
        if _semantic is not None:  # the caller is another builtin, which may be being recorded
            return builtin(*arguments, _semantic=_semantic, **options)
        handles: list[Any] = []
        signature: list[Any] = [*options]
        try:
            for each in (*arguments, *options.values()) if options else arguments:
                if type(each) is tensor:
                    handles.append(each.handle)
                    signature.append(each.type.name)
                else:
                    signature.append(each if type(each) is int else _describe(each))
            plan = plans[key := tuple(signature)]
        except TypeError:
            plan = None
        except KeyError:
            if len(plans) == _MAX_PLANS:
                plans.clear()
            plan = plans[key] = _record(builtin, arguments, options)
        if plan is None:
            return builtin(*arguments, _semantic=semantic, **options)
        constants, steps, position, fields = plan
        values = constants + handles
        for method, pick in steps:
            values.append(method(*pick(values)))
        result = object.__new__(tensor)
        result.__dict__ = {**fields, "handle": values[position]}
        return result

    return call


def _describe(constant: Any) -> Any:
    """Returns a key that only an equal constant has. It raises TypeError for a kind that it does not know."""
    kind = type(constant)
    if kind in (int, bool, str) or constant is None:
        return kind, constant
    if kind is float:
        return kind, constant.hex()  # which tells 0.0 from -0.0
    if kind is tl.constexpr:
        return kind, _describe(constant.value)
    if kind is slice:
        return kind, _describe(constant.start), _describe(constant.stop), _describe(constant.step)
    if kind in _SEQUENCES:
        return kind, *map(_describe, constant)
    if isinstance(constant, tl.dtype):
        return kind, constant.name
    raise TypeError(kind)


def _plain(argument: Any) -> Any:
    """Returns a builder's argument with shapes as Python's own tuples, which numpy reads much faster."""
    if type(argument) not in _SEQUENCES:
        return argument
    return tuple(map(int, argument))


def _picker(positions: list[int]) -> Callable[..., Any]:
    """Returns a function that gives the sequence of a list's items at these positions."""
    return itemgetter(*positions) if len(positions) > 1 else lambda values: [values[at] for at in positions]


def _record(builtin: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> _Plan | None:
    """Returns a call's plan, or None if the call needs its tensors' values, fails, or returns no tensor."""
    recorder, given = _Recorder(), []

    def hide(argument: Any) -> Any:
        if type(argument) is not tl.tensor:
            return argument
        given.append(_Placeholder())
        return tl.tensor(given[-1], argument.type)

    hidden = [*map(hide, arguments)]
    semantic = type(interpreter.interpreter_semantic)(recorder)
    try:
        result = builtin(*hidden, _semantic=semantic, **{name: hide(each) for name, each in options.items()})
    except Exception:  # the real call will raise it again, unless a placeholder was the cause
        return None
    if type(result) is not tl.tensor:
        return None
    used = [result.handle, *(each for _, inputs, _ in recorder.calls for each in inputs)]
    constants = [each for each in used if not isinstance(each, _Placeholder)]
    values = [*constants, *given, *(output for _, _, output in recorder.calls)]
    positions = {id(each): position for position, each in enumerate(values)}
    steps = [
        (method, _picker([positions[id(each)] for each in inputs])) for method, inputs, _ in recorder.calls
    ]
    return _Plan(constants, steps, positions[id(result.handle)], vars(result))
