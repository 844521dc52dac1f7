"""Reads the text files that users give: UTF-8, or UTF-16 with a byte-order mark, with any line endings."""

import io
import json
import sys
from pathlib import Path
from typing import Any

import webencodings

from disagg.errors import DisaggError

_UNREADABLE = "not UTF-8, nor UTF-16 with a byte-order mark; save the file as UTF-8"


def name_of(source: Path | str) -> str:
    return "standard input" if source == "-" else str(source)


def read_text(source: Path | str, errors: str = "strict") -> str:
    """Returns the text of a file, or of standard input for the string `-`.

    `errors` is as in `bytes.decode`.
    """
    try:
        data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
        text, _ = webencodings.decode(data, "utf-8", errors)
    except OSError as error:
        raise DisaggError(f"cannot read {name_of(source)}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise DisaggError(f"{name_of(source)}: line {line}: {_UNREADABLE}") from None
    if text[:2].count("\0") == 1:  # unmarked UTF-16 decodes as UTF-8, with a NUL beside each letter
        raise DisaggError(f"{name_of(source)}: {_UNREADABLE}")
    return io.StringIO(text, newline=None).read()


def read_lines(source: Path | str, errors: str = "surrogateescape") -> dict[int, str]:
    """Returns the non-blank lines of a file by their line numbers.

    By default a line with invalid UTF-8 is kept, so that `parse_line` can refuse that line alone.
    """
    # Files that were joined with `cat` have a byte-order mark at the start of each part.
    lines = (line.removeprefix("\ufeff").strip() for line in read_text(source, errors).split("\n"))
    return {number: line for number, line in enumerate(lines, 1) if line}


def parse_line(line: str) -> Any:
    """Returns the value on one line of JSON Lines."""
    try:
        return json.loads(line.encode())
    except UnicodeError:
        raise DisaggError(_UNREADABLE) from None
    except json.JSONDecodeError as error:
        raise DisaggError(f"not JSON ({error.msg}, at column {error.colno})") from None
    except (ValueError, RecursionError):
        raise DisaggError("nested too deeply, or a number is too long") from None
