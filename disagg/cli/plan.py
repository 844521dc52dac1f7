"""`disagg plan`: how many prefill and decode workers a load needs."""

import json
import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from disagg.checkpoint import hub
from disagg.cli.flags import TP, Given, Model, Revision, with_flags
from disagg.client import ApiKey, call
from disagg.errors import DisaggError
from disagg.launcher.hardware import Hardware
from disagg.planning import profiles, report
from disagg.planning.estimates import GOOD_SHARE
from disagg.planning.search import choices, predict
from disagg.planning.simulation import Cluster
from disagg.planning.workload import Workload
from disagg.settings.conversions import parse_size
from disagg.settings.options import EngineOptions, FileOptions, ServerOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker.files import fetch_for

_PACED_SHARE = 0.85  # in a search, --itl-target-ms defaults to this share of --gap-target-ms
_TURN_SECONDS = 30  # from one turn of a conversation to the next, unless --conversations is given
_OF_THE_SERVER = {
    *("page_size", "num_pages", "num_state_slots", "kv_cache_memory_bytes", "gpu_memory_utilization"),
    *("max_num_seqs", "max_num_batched_tokens"),
}


def _option(text: str, panel: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


@with_flags(files=FileOptions, engine=EngineOptions)
def command(
    model: Model,
    rate: Annotated[
        float | None, _option("Requests per second, which arrive at random times.", "Load", min=1e-3, max=1e7)
    ] = None,
    streams: Annotated[
        int | None,
        _option(
            "Instead of --rate: the number of concurrent clients. Each sends two requests in a row.",
            "Load",
            min=1,
        ),
    ] = None,
    prompt_tokens: Annotated[
        str,
        _option(
            "New tokens per prompt, not counting a shared prefix or earlier turns: N or LOW-HIGH.", "Load"
        ),
    ] = "1024",
    output_tokens: Annotated[str, _option("Tokens per answer: N or LOW-HIGH.", "Load")] = "256",
    prefix_len: Annotated[
        int,
        _option(
            "Tokens that all prompts begin with, such as a system prompt. They add to --prompt-tokens.",
            "Load",
            *("--prefix-len", "--random-prefix-len"),
            min=0,
        ),
    ] = 0,
    turns: Annotated[
        int,
        _option("Requests in a conversation. Each repeats the earlier prompts and answers.", "Load", min=1),
    ] = 1,
    conversations: Annotated[
        int | None,
        _option(
            "With --turns: the conversations that are open at once, and compete for the caches.",
            "Load",
            min=1,
            show_default=f"--streams, or {_TURN_SECONDS} times --rate",
        ),
    ] = None,
    ttft_target_ms: Annotated[
        float, _option("The target for a request's time to first token, in ms.", "Load", min=1)
    ] = 2000,
    gap_target_ms: Annotated[
        float, _option("The target for the p99 gap between a request's tokens, in ms.", "Load", min=1)
    ] = 50,
    card: Annotated[
        str | None,
        _option(
            f"Estimate step costs from this GPU's data sheet: {', '.join(profiles.CARDS)}.", "Step costs"
        ),
    ] = None,
    costs: Annotated[
        str | None,
        _option("Take step costs from a server: its URL, or a file of its /status.", "Step costs"),
    ] = None,
    link_gb_per_s: Annotated[
        float,
        _option(
            "The speed, in GB/s, at which each rank pulls KV cache from another worker.",
            "Step costs",
            min=1e-3,
        ),
    ] = 10,
    tp: Annotated[int, TP] = 1,
    prefill: Annotated[
        int | None, typer.Option(min=0, help="Predict for this many prefill workers, and do not search.")
    ] = None,
    decode: Annotated[
        int | None, typer.Option(min=1, help="Predict for this many decode workers, and do not search.")
    ] = None,
    itl_target_ms: Annotated[
        float | None,
        typer.Option(
            help="Size a decode worker's prefill chunks to keep its steps within this time.",
            show_default=f"in a search, {_PACED_SHARE} times --gap-target-ms",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write the chosen cluster to this file, for `disagg serve --config`.")
    ] = None,
    picture: Annotated[
        Path | None, typer.Option(help="Plot the clusters that were tried in this file: .png, .svg or .pdf.")
    ] = None,
    revision: Revision = None,
    api_key: ApiKey = None,
    *,
    files: Given,
    engine: Given,
) -> None:
    """Work out how many prefill and decode workers a load needs.

    The command simulates the real scheduler and router. Without --card or --costs, it measures the step costs
    on this host's cores.
    """
    searching = prefill is None and decode is None
    if bool(rate) == bool(streams) or (streams and searching):
        raise DisaggError("give --rate, or else --streams with --prefill and --decode")
    if (card and costs) or tp < 1:
        raise DisaggError("give --card or --costs, not both" if tp > 0 else "-tp must be 1 or more")
    if costs and (own := sorted(engine.keys() & _OF_THE_SERVER) or ["tp"] * (tp > 1)):
        raise DisaggError(f"with --costs, {own[0]} is that of the server")
    if picture and picture.suffix not in (".png", ".svg", ".pdf"):
        raise DisaggError(f"--picture must be a .png, .svg or .pdf file, not {picture}")
    if conversations and turns == 1:
        raise DisaggError("--conversations needs --turns of 2 or more")
    if turns > 1:
        conversations = conversations or streams or math.ceil((rate or 0) * _TURN_SECONDS)
    lengths = _range("--prompt-tokens", prompt_tokens), _range("--output-tokens", output_tokens)
    targets = ttft_target_ms / 1000, gap_target_ms / 1000
    load = Workload(*lengths, rate or 0, streams or 0, *targets, prefix_len, turns, conversations or 1)
    checkpoint, options = hub.resolve(model, revision, FileOptions(**files)), EngineOptions(**engine)
    context = options.context_length(checkpoint.config().max_positions)
    if load.longest > context:
        raise DisaggError(
            f"the longest prompt and answer, of {load.longest} tokens, do not fit the context of {context}"
        )
    spec = WorkerSpec(
        id="", role="decode", model=model, options=options, tp=tp, gpus=["0"] * bool(card or costs)
    )
    [spec] = fetch_for([replace(spec, options=replace(options, load_format="dummy"))], checkpoint)
    counts = 1 if prefill is None else prefill, decode or 1
    if card:
        profile = profiles.of_card(spec, card, load)
    elif costs:
        profile = profiles.of_server(spec, _status(costs, api_key), costs)
    else:
        profile = profiles.of_this_machine(spec, Hardware.detect().cores, sum(counts), load.context)
    profile = replace(profile, prefix_caching=options.enable_prefix_caching)
    paced = itl_target_ms or (_PACED_SHARE * gap_target_ms if searching else None)
    settings = ServerOptions(itl_target_ms=paced, max_requests=1 << 40)
    cluster, console = (
        Cluster(profile, *counts, settings, link_gb_per_s * 1e9),
        Console(highlight=False, markup=False),
    )
    console.print(f"Step costs: {profile.origin}.")
    if turns > 1 and profile.prefix_caching:
        console.print(
            f"Open conversations: {load.conversations:,}, of {load.own_tokens:,} tokens on average. "
            f"A worker's cache holds {profile.cache_tokens:,} tokens"
            + "".join(
                f" and {pages * profile.layout.page_size // window:,} windows of {window:,} tokens"
                for window, pages in profile.windows.items()
            )
            + (f" and {profile.num_slots:,} states." if profile.num_slots else ".")
        )
    with console.status("Simulating"):
        found = [*choices(cluster, load)] if searching else [predict(cluster, load)]
    good = [each for each in found if each.met >= GOOD_SHARE or not searching]
    best = min(good, key=lambda each: (each.workers, -each.met), default=None)
    console.print(report.table(found, best, with_cached=load.shares_prefixes))
    if not all(each.whole for each in found):
        console.print("Large clusters were simulated by a few workers of each role.")
    try:
        if picture:
            report.draw(found, load, picture)
        if not best:
            raise DisaggError("none of these meets the targets: raise them, or try --prefill and --decode")
        if output:
            top = {"model": model if checkpoint.commit else os.path.abspath(model), "revision": revision}
            output.write_text(report.topology(best, top, {"files": files, "engine": engine}), "utf-8")
    except OSError as error:
        raise DisaggError(f"cannot write {error.filename}: {error.strerror}") from None
    if searching:
        console.print(f"Take {best.cluster.prefill} prefill and {best.cluster.decode} decode workers.")


def _range(flag: str, text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    bounds = parse_size(flag, low), parse_size(flag, high or low)
    if not 0 < bounds[0] <= bounds[1]:
        raise DisaggError(f"{flag} must be above 0, or a range such as 64-1024, not {text!r}")
    return bounds


def _status(source: str, api_key: str | None) -> Any:
    if "://" in source or re.fullmatch(r"[^/]+:\d+", source):
        return call(source, "/status", api_key)
    try:
        return json.loads(Path(source).read_bytes())
    except (OSError, ValueError) as error:
        raise DisaggError(f"cannot read {source}: {error}") from None
