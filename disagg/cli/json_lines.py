"""Reads JSON Lines as people save them: in UTF-8 or UTF-16, with a byte-order mark, CRLF or blank lines."""

import io
import json
import sys
from pathlib import Path
from typing import Any

from disagg.errors import DisaggError


def name_of(source: str) -> str:
    return "standard input" if source == "-" else source


def read_lines(source: str) -> dict[int, str]:
    """Returns the non-blank lines of a file, or of standard input for `-`, by their line numbers.

    A line with invalid UTF-8 is kept, and `parse` refuses it.
    """
    try:
        data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except OSError as error:
        raise DisaggError(f"cannot read {name_of(source)}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise DisaggError(f"{name_of(source)} is damaged {error.encoding}: {error.reason}") from None
    # Files that were joined with `cat` have a byte-order mark at the start of each part.
    lines = (line.removeprefix("\ufeff").strip() for line in io.StringIO(text, newline=None))
    return {number: line for number, line in enumerate(lines, 1) if line}


def parse(line: str) -> Any:
    try:
        return json.loads(line.encode())
    except UnicodeError:
        raise DisaggError("not UTF-8 or UTF-16") from None
    except json.JSONDecodeError as error:
        raise DisaggError(f"not JSON ({error.msg}, at column {error.colno})") from None
    except (ValueError, RecursionError):
        raise DisaggError("nested too deeply, or a number is too long") from None
