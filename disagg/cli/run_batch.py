"""`disagg run-batch`: an OpenAI batch file in, and its output file out."""

import contextlib
import dataclasses
import json
import os
import sys
from collections import deque
from collections.abc import Callable
from typing import IO, Annotated, Any

import typer

from disagg.api.app import Api
from disagg.api.batch import Json, answer_all
from disagg.cli.flags import DECODE_TP, PREFILL_TP, TP, Given, Model, Revision, given, with_flags
from disagg.cli.json_lines import name_of, parse, read_lines
from disagg.errors import DisaggError
from disagg.launcher.embedded import SETTINGS, Embedded
from disagg.options import ApiKeys, EngineOptions, FileOptions, ServerOptions, StoreOptions
from disagg.progress import progress_bar

_Settings = dataclasses.make_dataclass(
    "_Settings",
    [(f.name, f.type, f.default) for f in dataclasses.fields(ServerOptions) if f.name in SETTINGS],
)


@with_flags(server=_Settings, files=FileOptions, engine=EngineOptions, store=StoreOptions)
def command(
    model: Model,
    source: Annotated[str, typer.Option("-i", "--input-file", help="A request a line; - for stdin.")],
    target: Annotated[str, typer.Option("-o", "--output-file", help="A result a line; - for stdout.")],
    prefill: Annotated[int | None, typer.Option(help="Prefill workers; 0 is no split.")] = None,
    decode: Annotated[int | None, typer.Option(help="Decode workers.", show_default="1")] = None,
    tp: Annotated[int | None, TP] = None,
    prefill_tp: Annotated[int | None, PREFILL_TP] = None,
    decode_tp: Annotated[int | None, DECODE_TP] = None,
    revision: Revision = None,
    *,
    server: Given,
    files: Given,
    engine: Given,
    store: Given,
) -> None:
    """Answer a batch file in OpenAI's format. A bad line gets its own error, and the rest are answered."""
    records = {number: _record(line) for number, line in read_lines(source).items()}
    if not records:
        raise DisaggError(f"{name_of(source)} holds no request")
    if "-" not in (source, target) and os.path.exists(target) and os.path.samefile(source, target):
        raise DisaggError(f"the results would overwrite the requests in {source}")
    workers = given(prefill=prefill, decode=decode, tp=tp, prefill_tp=prefill_tp, decode_tp=decode_tp)
    with contextlib.ExitStack() as stack:
        try:
            # It is emptied only once the model has started, so a mistake costs no earlier results.
            output = sys.stdout if target == "-" else stack.enter_context(open(target, "a", encoding="utf-8"))
            embedded = Embedded(model, revision, **workers | server | files | engine | store)
            stack.callback(embedded.close)
            if os.path.isfile(target) and target != "-":
                output.truncate(0)
            writer = _Writer(output, [*records], stack.enter_context(progress_bar("Answering", len(records))))
            api = Api(embedded.frontend, embedded.frontend.options, ApiKeys())
            embedded.run(answer_all(api, records, writer.add))
        except OSError as error:
            with contextlib.suppress(OSError):
                stack.close()
            raise DisaggError(f"cannot write {target}: {error.strerror}") from None
    print(f"Answered {len(records) - writer.failed} of {len(records)} requests.", file=sys.stderr)
    if writer.failed == len(records):
        raise DisaggError(f"every line failed; {target} has the reasons")


def _record(line: str) -> Any:
    try:
        return parse(line)
    except DisaggError as error:
        return error


class _Writer:
    """Writes results in the order of their requests, as early as it can."""

    def __init__(self, output: IO[str], lines: list[int], advance: Callable[[], None]) -> None:
        self._output, self._lines, self._advance = output, deque(lines), advance
        self._early: dict[int, Json] = {}
        self.failed = 0

    def add(self, line: int, result: Json) -> None:
        self._advance()
        self._early[line] = result
        self.failed += bool(result["error"])
        while self._lines and self._lines[0] in self._early:
            print(json.dumps(self._early.pop(self._lines.popleft())), file=self._output, flush=True)
