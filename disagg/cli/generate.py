"""`disagg generate`: starts the workers, answers prompts, and says what was handed off."""

import dataclasses
import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from disagg.cli.flags import DECODE_TP, PREFILL_TP, Given, Model, Revision, given, with_flags
from disagg.cli.prompts import Line, read_prompts
from disagg.errors import DisaggError, InvalidRequestError
from disagg.offline.adapters import LoRARequest
from disagg.offline.llm import LLM
from disagg.offline.outputs import Output
from disagg.protocol.sampling_params import SamplingParams
from disagg.settings.options import EngineOptions, FileOptions, Policy

_DEFAULT_MAX_TOKENS = 256


@with_flags(files=FileOptions, engine=EngineOptions)
def command(
    model: Model,
    prompts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROMPT]...", help="The texts to answer.", show_default=False),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option("--input", help='A JSON Lines file of {"prompt": text or token ids}; - for stdin.'),
    ] = None,
    chat: Annotated[
        bool,
        typer.Option("--chat", help="Send each text prompt as a user's message, through the chat template."),
    ] = False,
    image: Annotated[
        list[str] | None,
        typer.Option(
            help="An image's file or URL, which is shown before each prompt. Repeat the flag for several. "
            "It implies --chat."
        ),
    ] = None,
    lora: Annotated[
        str | None,
        typer.Option(
            help="Answer with this LoRA adapter: a folder in PEFT's format, or a Hugging Face name."
        ),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="Max tokens of an answer.", show_default="256, or as many as fit")
    ] = None,
    temperature: Annotated[
        float, typer.Option(help="The sampling temperature; 0 takes the likeliest token.")
    ] = 0.0,
    top_p: Annotated[
        float,
        typer.Option(help="Draw only from the likeliest tokens that have this much probability together."),
    ] = 1.0,
    seed: Annotated[
        int | None, typer.Option(help="The seed of the draws, for answers that can be repeated.")
    ] = None,
    ignore_eos: Annotated[
        bool,
        typer.Option("--ignore-eos", help="Ignore end-of-sequence tokens, and generate until --max-tokens."),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each prompt.")] = False,
    prefill: Annotated[
        int, typer.Option(help="The number of prefill workers. With 0, decode workers prefill too.")
    ] = 1,
    decode: Annotated[int, typer.Option(help="The number of decode workers.")] = 1,
    prefill_tp: Annotated[int, PREFILL_TP] = 1,
    decode_tp: Annotated[int, DECODE_TP] = 1,
    policy: Annotated[
        Policy,
        typer.Option(
            help="strict hands every request from a prefill to a decode worker; adaptive decides by measured "
            "step costs."
        ),
    ] = "strict",
    revision: Revision = None,
    *,
    files: Given,
    engine: Given,
) -> None:
    """Answer prompts through a prefill and a decode worker."""
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed, ignore_eos=ignore_eos
    )
    named = {f"prompt {number}": Line(text, params) for number, text in enumerate(prompts or [], 1)}
    named |= read_prompts(source, params) if source is not None else {}
    if not named:
        raise DisaggError("no prompt is given: pass PROMPT or --input")
    for where, line in named.items():
        if not line.prompt:
            raise DisaggError(f"{where}: the prompt is empty")
        if image and not isinstance(line.prompt, str):
            raise DisaggError(f"{where}: --image needs a prompt of text, not token ids")
    sources = [_image_source(each) for each in image or ()]
    adapter = None if lora is None else LoRARequest("--lora", 1, lora)
    if adapter:
        engine = {"enable_lora": True, "max_loras": 1} | engine
    with LLM(
        model,
        prefill,
        decode,
        policy=policy,
        prefill_tp=prefill_tp,
        decode_tp=decode_tp,
        revision=revision,
        allowed_media_domains=_hosts(sources),
        **files,
        **engine,
    ) as llm:
        if sources:
            requests: list[Any] = [_with_images(line, sources) for line in named.values()]
        else:
            requests = [_prepare(llm, where, line, chat) for where, line in named.items()]
        answer = partial(
            llm.chat if sources else llm.generate, *zip(*requests, strict=True), lora_request=adapter
        )
        if len(requests) == 1 and not as_json:
            outputs = answer(on_text=lambda _, text: print(text, end="", flush=True))
            print(flush=True)
        else:
            outputs = answer(on_output=_Printer([*named.values()], as_json).add)
    if not as_json:
        print(_summary(outputs), file=sys.stderr)
    if failed := sum(output.error is not None for output in outputs):
        raise DisaggError(f"{failed} of {len(outputs)} prompts failed")


def _image_source(text: str) -> str | Path:
    """Returns the URL or the file that `--image` names. Refuses a missing file, before any worker starts."""
    if text.startswith(("http://", "https://", "data:")):
        return text
    if not os.path.isfile(path := Path(text).expanduser()):
        raise DisaggError(f"--image {text}: there is no such file")
    return path


def _hosts(sources: list[str | Path]) -> list[str]:
    """Returns the hosts of the URLs. A URL on the command line needs no further permission to be fetched."""
    try:
        return [host for each in sources if isinstance(each, str) and (host := urlsplit(each).hostname)]
    except ValueError as error:
        raise DisaggError(f"--image is not a valid URL: {error}") from None


def _with_images(line: Line, sources: list[str | Path]) -> tuple[list[dict[str, Any]], SamplingParams]:
    """Returns a line as a chat that begins with the images, and its parameters."""
    parts = [*({"type": "image", "image": each} for each in sources), {"type": "text", "text": line.prompt}]
    max_tokens = line.params.max_tokens or _DEFAULT_MAX_TOKENS
    return [{"role": "user", "content": parts}], dataclasses.replace(line.params, max_tokens=max_tokens)


def _prepare(llm: LLM, where: str, line: Line, chat: bool) -> tuple[list[int], SamplingParams]:
    """Returns a line's token ids and its checked parameters, with the default `max_tokens` filled in."""
    prompt, params, _ = line
    try:
        if isinstance(prompt, str):
            messages = [{"role": "user", "content": prompt}]
            prompt = llm.tokenizer.encode_chat(messages) if chat else llm.tokenizer.encode(prompt)
        room = llm.check(prompt, params)
    except InvalidRequestError as error:
        raise DisaggError(f"{where}: {error}") from None
    return prompt, dataclasses.replace(params, max_tokens=params.max_tokens or min(room, _DEFAULT_MAX_TOKENS))


class _Printer:
    """Prints outputs in the order of their prompts, as early as it can."""

    def __init__(self, lines: list[Line], as_json: bool) -> None:
        self._lines, self._as_json = lines, as_json
        self._early: dict[int, Output] = {}
        self._next = 0

    def add(self, index: int, output: Output) -> None:
        self._early[index] = output
        while ready := self._early.pop(self._next, None):
            named = given(custom_id=self._lines[self._next].custom_id)
            self._next += 1
            if self._as_json:
                record = {name: getattr(ready, name) for name in ("text", "token_ids", "finish_reason")}
                print(
                    json.dumps(named | record | {"handoff": ready.handoff and vars(ready.handoff)}),
                    flush=True,
                )
            else:
                print(f"[{named.get('custom_id', self._next)}] {ready.text}", flush=True)


def _summary(outputs: list[Output]) -> str:
    reports = [output.handoff for output in outputs if output.handoff]
    if not reports:
        return "Nothing was handed off."
    sources = ", ".join(map(str, sorted({report.prefill_pid for report in reports})))
    receivers = ", ".join(map(str, sorted({report.decode_pid for report in reports})))
    pages, nbytes = sum(report.pages for report in reports), sum(report.bytes for report in reports)
    ms = sum(report.ms for report in reports) / len(reports)
    what, each = (
        ("", "") if len(outputs) == 1 else (f"{len(reports)} of {len(outputs)} prompts, ", " on average")
    )
    return (
        f"Handed off {what}{pages} pages ({nbytes / 2**20:.1f} MiB) from prefill (pid {sources}) "
        f"to decode (pid {receivers}) in {ms:.1f} ms{each}."
    )
