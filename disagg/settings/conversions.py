"""Converts options from the forms in which users give them (text, tables, paths) to their annotated types."""

import re
from decimal import Decimal
from os import PathLike, fspath
from typing import Any

import msgspec

from disagg.errors import DisaggError
from disagg.protocol.field_types import convert_fields
from disagg.protocol.speculation import Speculation

# The integer options that may also be written with a unit, such as 8k or 1G.
SIZES = {"max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes", "store_memory", "store_disk"}
PARSED = {*SIZES, "speculative_config"}  # the options that may be given as text, which their dataclass parses


def check_fields(options: Any) -> None:
    """Raises unless every field has its annotated type and is within its bounds."""
    convert_fields(options, lambda message, name: DisaggError(message))


def parse_size(name: str, text: str) -> int:
    """Returns the integer that a text such as 8k or 1.5G stands for.

    As in vLLM, k, m, g and t are powers of 1,000, and their capitals are powers of 1,024.
    """
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgtKMGT])(i?B)?)?", text.strip())):
        raise DisaggError(f"{name} must be a number such as 4096, 8k or 1.5G, not {text!r}")
    number, unit, suffix = match.groups("")
    base = 1024 if suffix == "iB" or (unit.isupper() and not suffix) else 1000
    return int(Decimal(number) * base ** " kmgt".index(unit.lower() or " "))


def as_sizes(options: Any) -> None:
    """Parses the options of `SIZES` that were given as text."""
    for name in SIZES & vars(options).keys():
        if isinstance(text := getattr(options, name), str):
            object.__setattr__(options, name, parse_size(name, text))


def as_json_text(options: Any, name: str, wanted: str = "a JSON object") -> None:
    """Turns the option `name` into the text of a JSON object, or raises.

    The option is text on a command line, but may be a table in a file or a dict in Python.
    """
    if (value := getattr(options, name)) is not None:
        try:
            text = value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=fspath).decode()
            msgspec.json.decode(text, type=dict)
        except (msgspec.DecodeError, TypeError) as error:
            raise DisaggError(f"{name} must be {wanted}: {error}") from None
        object.__setattr__(options, name, text)


def as_speculation(options: Any, name: str) -> None:
    """Parses the option `name` into a `Speculation`, if it was given as JSON text or as a dict."""
    value = getattr(options, name)
    if value != "off" and not isinstance(value, Speculation | None):
        as_json_text(options, name, "off or a JSON object")
        object.__setattr__(options, name, Speculation.parse(getattr(options, name)))


def as_lists(options: Any, *names: str) -> None:
    """Turns these options into lists. A single string is a list of one item, or a whole list in JSON."""
    for name in names:
        value = getattr(options, name)
        value = [value] if isinstance(value, str) else list(value) if isinstance(value, tuple) else value
        if (
            isinstance(value, list)
            and len(value) == 1
            and str(value[0]).startswith(('["', "['", "[]", "[ ", "[*"))
        ):
            try:
                value = msgspec.json.decode(str(value[0]), type=list[str])
            except msgspec.DecodeError as error:
                raise DisaggError(f"{name} is no JSON list of strings: {error}") from None
        object.__setattr__(options, name, value)


def as_paths(options: Any, *names: str) -> None:
    """Turns these options into strings, if they were given as paths."""
    for name in names:
        if isinstance(path := getattr(options, name), PathLike):
            object.__setattr__(options, name, fspath(path))
