"""`disagg run-batch`: reads a batch file in OpenAI's format, and writes its output file."""

import contextlib
import dataclasses
import os
import sys
from typing import Annotated, Any

import typer
import xxhash

from disagg.api.app import Api
from disagg.api.batch import Json, answer_all
from disagg.bundles import Shelf
from disagg.checkpoint import hub
from disagg.checkpoint.identity import hash_weights
from disagg.checkpoint.overrides import read_generation_config
from disagg.cli.batch_results import ResultFile, ResultStream, result_ids
from disagg.cli.flags import DECODE_TP, PREFILL_TP, TP, Given, Model, Revision, given, with_flags
from disagg.errors import DisaggError
from disagg.launcher.embedded import SETTINGS, Embedded
from disagg.progress import progress_bar
from disagg.settings.options import EngineOptions, FileOptions, ServerOptions, StoreOptions
from disagg.settings.specs import ApiKeys
from disagg.text.template import read_template
from disagg.text_files import name_of, parse_line, read_lines

_Settings = dataclasses.make_dataclass(
    "_Settings",
    [(f.name, f.type, f.default) for f in dataclasses.fields(ServerOptions) if f.name in SETTINGS],
)

# A run resumes from another's results only if these flags are the same, since they change the answers.
# --tokenizer and the flags of the generation config count by what they choose, which `_origin` reads.
_ANSWER_FLAGS = {
    *("chat_template", "default_chat_template_kwargs", "tool_call_parser", "reasoning_parser", "seed"),
    *("dtype", "quantization", "kv_cache_dtype", "load_format", "hf_overrides"),
    *("language_model_only", "mm_processor_kwargs", "limit_mm_per_prompt"),
    *("max_image_bytes", "max_image_pixels", "allowed_media_domains", "allowed_local_media_path"),
}


@with_flags(server=_Settings, files=FileOptions, engine=EngineOptions, store=StoreOptions)
def command(
    model: Model,
    source: Annotated[
        str,
        typer.Option("-i", "--input-file", help="The batch file, with one request per line; - for stdin."),
    ],
    target: Annotated[
        str,
        typer.Option("-o", "--output-file", help="The output file, with one result per line; - for stdout."),
    ],
    prefill: Annotated[
        int | None, typer.Option(help="The number of prefill workers. With 0, decode workers prefill too.")
    ] = None,
    decode: Annotated[
        int | None, typer.Option(help="The number of decode workers.", show_default="1")
    ] = None,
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
    """Answer a batch file in OpenAI's format. A bad line gets its own error, and the rest are answered.

    A second run with the same output file answers only the requests that have no answer there yet.
    """
    records = {number: _record(line) for number, line in read_lines(source).items()}
    if not records:
        raise DisaggError(f"{name_of(source)} holds no request")
    if "-" not in (source, target) and os.path.exists(target) and os.path.samefile(source, target):
        raise DisaggError(f"the results would overwrite the requests in {source}")
    workers = given(prefill=prefill, decode=decode, tp=tp, prefill_tp=prefill_tp, decode_tp=decode_tp)
    options = server | files | engine | store
    ids = result_ids(records, _origin(hub.resolve(model, revision, FileOptions(**files)), options))
    failed = 0
    try:
        with contextlib.ExitStack() as stack:
            results = _open(target, ids, stack)
            if pending := {line: records[line] for line in results.pending}:
                if earlier := len(records) - len(pending):
                    print(f"Going on from the {earlier} answers in {target}.", file=sys.stderr)
                with contextlib.closing(Embedded(model, revision, **workers | options)) as embedded:
                    failed = _answer(embedded, pending, results)
            else:
                print(f"{target} has every answer already; remove it to answer again.", file=sys.stderr)
            results.tidy()
    except OSError as error:
        raise DisaggError(f"cannot write {target}: {error.strerror}") from None
    print(f"Answered {len(records) - failed} of {len(records)} requests.", file=sys.stderr)
    if failed == len(records):
        raise DisaggError(f"every line failed; {target} has the reasons")


def _origin(checkpoint: hub.Checkpoint, options: Given) -> list[object]:
    """Returns all that decides the answers: the flags, the digests of the small files, and the weights' id.

    The model's name would not do, since a folder may get new weights between runs.
    """
    flags = {name: options[name] for name in options.keys() & _ANSWER_FLAGS}
    if "chat_template" in flags:
        flags["chat_template"] = read_template(flags["chat_template"])
    if modules := ServerOptions(lora_modules=options.get("lora_modules")).adapters:
        with contextlib.closing(Shelf("", b"")) as shelf:
            flags["lora_modules"] = {each.name: shelf.stage_adapter(each.path).digest for each in modules}
    folder, is_dummy = checkpoint.folder, flags.get("load_format") == "dummy"
    if options.keys() & {"generation_config", "override_generation_config"}:
        flags["generation_config"] = read_generation_config(folder, checkpoint.files)
    paths = [folder / name for name in hub.CONFIG_FILES]
    paths += [checkpoint.tokenizer / name for name in hub.TOKENIZER_FILES]
    try:
        files = [xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in paths if path.exists()]
        return [flags, files, checkpoint.commit or is_dummy or hash_weights(folder)]
    except OSError as error:
        raise DisaggError(f"cannot read {error.filename}: {error.strerror}") from None


def _open(target: str, ids: dict[int, str], stack: contextlib.ExitStack) -> ResultFile | ResultStream:
    if target == "-":
        return ResultStream(sys.stdout, ids)
    if os.path.exists(target) and not os.path.isfile(target):
        return ResultStream(stack.enter_context(open(target, "a", encoding="utf-8")), ids)
    return ResultFile(target, ids)


def _answer(embedded: Embedded, records: dict[int, Any], results: ResultFile | ResultStream) -> int:
    """Answers the records, and returns how many failed."""
    failures: list[bool] = []

    def finished(line: int, result: Json) -> None:
        results.add(line, result)
        failures.append(bool(result["error"]))
        advance()

    results.tidy()  # drops a torn last line, to which the next result would otherwise be appended
    with progress_bar("Answering", len(records)) as advance:
        api = Api(embedded.frontend, embedded.frontend.options, ApiKeys())
        embedded.run(answer_all(api, records, finished))
    return sum(failures)


def _record(line: str) -> Any:
    """Returns a line's parsed JSON, or the error, which becomes that line's result."""
    try:
        return parse_line(line)
    except DisaggError as error:
        return error
