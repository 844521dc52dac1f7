"""Rewords pydantic's validation errors for clients. pydantic's messages name Python types and functions."""

from collections.abc import Sequence
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from pydantic_core.core_schema import ErrorType

from disagg.errors import InvalidRequestError

_MAX_COMPARED = 16  # only this many of a request's errors are examined
_MAX_QUOTED = 64  # max characters of a client's text that a message quotes

# What a value must be, by the type of pydantic's error. The braces are filled from the error's context.
_EXPECTED = {
    **dict.fromkeys(("bool_type", "bool_parsing"), "true or false"),
    **dict.fromkeys(("int_type", "int_parsing", "int_parsing_size", "int_from_float"), "a whole number"),
    **dict.fromkeys(("float_type", "float_parsing", "finite_number"), "a number"),
    **dict.fromkeys(("string_type", "string_unicode"), "a string"),
    **dict.fromkeys(("list_type", "tuple_type", "set_type"), "a list"),
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), "an object"),
    "union_tag_not_found": "an object with a type",
    "none_required": "null",
    "literal_error": "{expected}",
    "greater_than": "more than {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "less than {lt}",
    "less_than_equal": "at most {le}",
    "too_short": "of length {min_length} or more",
    "too_long": "of length {max_length} or less",
    "string_too_short": "of length {min_length} or more",
    "string_too_long": "of length {max_length} or less",
    "string_pattern_mismatch": "a string that matches {pattern}",
}


def explain(error: ValidationError, fields: dict[str, Any]) -> InvalidRequestError:
    """Returns an error that says where in `fields` the problem is, and what is expected there.

    pydantic reports a problem for each branch of a union. The problem with the longest path is taken to be in
    the branch that the client meant.
    """
    problems = error.errors(include_input=False, include_url=False)[:_MAX_COMPARED]
    located = [(_path(each, fields), each) for each in problems if each["loc"][:1] == problems[0]["loc"][:1]]
    path = max((path for path, _ in located), key=len)
    message = _message(".".join(path) or "the body", [each for own, each in located if own == path])
    return InvalidRequestError(message, path[0] if path else None)


def _path(problem: ErrorDetails, fields: dict[str, Any]) -> list[str]:
    """Returns the keys and indices that lead to a problem, without the names of unions' branches."""
    steps, missing = problem["loc"], problem["type"] == "missing"
    path: list[int | str] = []
    node: Any = fields
    for number, step in enumerate(steps[:-1] if missing else steps):
        if not _holds(node, step):
            continue
        # A branch may be named like one of its own fields, as in {"type": "text", "text": ...}.
        goes_on_here = missing or any(_holds(node, later) for later in steps[number + 1 :])
        if isinstance(node[step], dict | list) or not goes_on_here:
            path.append(step)
            node = node[step]
    names = [str(step)[:_MAX_QUOTED] for step in (*path, *(steps[-1:] if missing else ()))]
    return [name if name.isidentifier() or name.isdigit() else repr(name) for name in names]


def _holds(node: object, step: int | str) -> bool:
    if isinstance(node, list):
        return isinstance(step, int) and step < len(node)
    return isinstance(node, dict) and step in node


def _message(place: str, problems: Sequence[ErrorDetails]) -> str:
    expected: dict[str, None] = {}
    for problem in problems:
        kind, context = problem["type"], problem.get("ctx", {})
        if kind == "missing":
            return f"{place} is required"
        if kind == "union_tag_invalid":
            given, known = context["tag"][:_MAX_QUOTED], context["expected_tags"]
            return f"{place} has the type {given!r}, which is not supported: use one of {known}"
        if kind == "value_error" or kind not in get_args(ErrorType):  # raised by a validator of ours
            return f"{place}: {context.get('error', problem['msg'])}"
        if kind in _EXPECTED:
            wanted = _EXPECTED[kind].format_map(context).replace("True", "true").replace("False", "false")
            expected[f"keyed by {wanted}" if problem["loc"][-1:] == ("[key]",) else wanted] = None
    return f"{place} must be {' or '.join(expected)}" if expected else f"{place} is not valid"
