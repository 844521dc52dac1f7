"""The writers of `run-batch`'s results. A file keeps every finished answer, so that a later run can resume.

A result's `id` is a digest of its request and of the model. By that id a later run tells its own results from
those of other requests, even if they have the same `custom_id`.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections import Counter, deque
from pathlib import Path
from typing import IO, Any

import xxhash

from disagg.api.batch import Json
from disagg.errors import DisaggError
from disagg.text_files import parse_line, read_lines

_ID_PREFIX = "batch_req_"
_LINE_START = f'{{"id": "{_ID_PREFIX}'


def result_ids(records: dict[int, Any], model: object) -> dict[int, str]:
    """Returns each line's id, which depends neither on the line's place nor on its spacing or encoding."""
    ids, seen = {}, Counter[str]()
    for line, record in records.items():
        try:
            text = json.dumps([model, record], sort_keys=True, default=str)
        except RecursionError:  # this record's result will be an error, and a later run never keeps errors
            text = ""
        seen[text] += 1  # a request that is given twice is answered twice
        ids[line] = _ID_PREFIX + xxhash.xxh3_128_hexdigest(f"{seen[text]} {text}".encode())
    return ids


class ResultStream:
    """Writes to a pipe or a terminal in the order of the requests, as early as that allows."""

    def __init__(self, output: IO[str], ids: dict[int, str]) -> None:
        self._output, self._ids = output, ids
        self.pending = [*ids]
        self._unwritten = deque(ids)
        self._early: dict[int, Json] = {}

    def add(self, line: int, result: Json) -> None:
        self._early[line] = {"id": self._ids[line]} | result
        while self._unwritten and self._unwritten[0] in self._early:
            print(json.dumps(self._early.pop(self._unwritten.popleft())), file=self._output, flush=True)

    def tidy(self) -> None:
        """Does nothing, since a stream is already in order."""


class ResultFile:
    """Appends each result to a file as it finishes, so that a slow request delays no other.

    `tidy` sorts the file into the order of the requests.
    """

    def __init__(self, path: str, ids: dict[int, str]) -> None:
        """Reads the answers of an earlier run, and raises if anything else in the file would be lost."""
        self._path, self._ids = Path(path).resolve(), ids
        self._path.open("a").close()
        self._results = _earlier_answers(path, ids)
        self.pending = [line for line in ids if line not in self._results]

    def add(self, line: int, result: Json) -> None:
        self._results[line] = text = json.dumps({"id": self._ids[line]} | result)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(text + "\n")

    def tidy(self) -> None:
        """Writes the file again with the results so far, in the order of the requests."""
        try:
            self._replace()
        except OSError:  # the folder is full or read-only, or the file itself is mounted into a container
            with self._path.open("r+", encoding="utf-8") as file:
                self._write(file)
                file.truncate()

    def _replace(self) -> None:
        with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
            with (temporary := Path(folder, "results")).open("w", encoding="utf-8") as file:
                self._write(file)
                os.fsync(file.fileno())
            shutil.copymode(self._path, temporary)
            temporary.replace(self._path)

    def _write(self, file: IO[str]) -> None:
        file.writelines(self._results[line] + "\n" for line in sorted(self._results))
        file.flush()


def _earlier_answers(path: str, ids: dict[int, str]) -> dict[int, str]:
    """Returns the answers that an earlier run left in the file, by the line numbers of their requests.

    Errors and a torn last line are left out, so that their requests are tried again.
    """
    lines, line_of = read_lines(path), {id_: line for line, id_ in ids.items()}
    answers, last = {}, max(lines, default=0)
    for number, text in lines.items():
        result = None
        with contextlib.suppress(DisaggError):
            result = parse_line(text)
        if result is None and number == last and _is_torn(text):
            continue
        if not (isinstance(result, dict) and result.keys() >= {"id", "custom_id", "response", "error"}):
            problem = "is no batch result"
        elif result["error"]:
            continue
        elif str(result["id"]) not in line_of:
            problem = "answers another request, or comes from another model or other settings"
        else:
            answers[line_of[result["id"]]] = json.dumps(result)
            continue
        raise DisaggError(f"line {number} of {path} {problem}: remove that file, or give -o another")
    return answers


def _is_torn(text: str) -> bool:
    """Returns whether a line is the start of a result. After a power cut, a file may end in zeros."""
    return _LINE_START.startswith(text.rstrip("\0")[: len(_LINE_START)])
