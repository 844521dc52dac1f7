"""`disagg plan`: how many prefill and decode workers a load needs."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from disagg.checkpoint import hub
from disagg.checkpoint.config import Config
from disagg.cli.flags import TP, Given, Model, Revision, with_flags
from disagg.client import ApiKey, call
from disagg.errors import DisaggError
from disagg.launcher.hardware import Hardware
from disagg.options import EngineOptions, FileOptions, ServerOptions, WorkerSpec, parse_size
from disagg.planning import profiles, report
from disagg.planning.search import GOOD_SHARE, Workload, choices, predict
from disagg.planning.simulation import Cluster
from disagg.worker.files import fetch_for

_PACED_SHARE = 0.85  # of the gap target, for --itl-target-ms
_OF_THE_SERVER = {
    *("page_size", "num_pages", "num_state_slots", "kv_cache_memory_bytes", "gpu_memory_utilization"),
    *("max_num_seqs", "max_num_batched_tokens"),
}


def _option(text: str, panel: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **more)


@with_flags(files=FileOptions, engine=EngineOptions)
def command(
    model: Model,
    rate: Annotated[float | None, _option("Requests a second.", "Load", min=1e-3, max=1e7)] = None,
    streams: Annotated[int | None, _option("Or clients that send two each.", "Load", min=1)] = None,
    prompt_tokens: Annotated[str, _option("Those that no cache has: N or LOW-HIGH.", "Load")] = "1024",
    output_tokens: Annotated[str, _option("N or LOW-HIGH.", "Load")] = "256",
    ttft_target_ms: Annotated[float, _option("First-token target.", "Load", min=1)] = 2000,
    gap_target_ms: Annotated[float, _option("A request's p99 gap target.", "Load", min=1)] = 50,
    card: Annotated[
        str | None, _option(f"Estimate for one of: {', '.join(profiles.CARDS)}.", "Step costs")
    ] = None,
    costs: Annotated[str | None, _option("A server's URL, or a file of its /status.", "Step costs")] = None,
    link_gb_per_s: Annotated[float, _option("The speed of a rank's pulls.", "Step costs", min=1e-3)] = 10,
    tp: Annotated[int, TP] = 1,
    prefill: Annotated[
        int | None, typer.Option(min=0, help="Predict for so many, and do not search.")
    ] = None,
    decode: Annotated[int | None, typer.Option(min=1, help="Likewise.")] = None,
    itl_target_ms: Annotated[float | None, typer.Option(help="As in serve; a search sets one.")] = None,
    output: Annotated[Path | None, typer.Option(help="Write the choice here, as a topology file.")] = None,
    picture: Annotated[Path | None, typer.Option(help="Draw the choices here: .png, .svg or .pdf.")] = None,
    revision: Revision = None,
    api_key: ApiKey = None,
    *,
    files: Given,
    engine: Given,
) -> None:
    """Simulate the real scheduler and router. Without --card or --costs, steps are timed on these cores."""
    searching = prefill is None and decode is None
    if bool(rate) == bool(streams) or (streams and searching):
        raise DisaggError("give --rate, or else --streams with --prefill and --decode")
    if (card and costs) or tp < 1:
        raise DisaggError("give --card or --costs, not both" if tp > 0 else "-tp must be 1 or more")
    if costs and (own := sorted(engine.keys() & _OF_THE_SERVER) or ["tp"] * (tp > 1)):
        raise DisaggError(f"with --costs, {own[0]} is that of the server")
    if picture and picture.suffix not in (".png", ".svg", ".pdf"):
        raise DisaggError(f"--picture must be a .png, .svg or .pdf file, not {picture}")
    lengths = _range("--prompt-tokens", prompt_tokens), _range("--output-tokens", output_tokens)
    load = Workload(*lengths, rate or 0, streams or 0, ttft_target_ms / 1000, gap_target_ms / 1000)
    checkpoint, options = hub.resolve(model, revision, FileOptions(**files)), EngineOptions(**engine)
    context = options.context_length(Config(checkpoint.folder).max_positions)
    if load.prompt[1] + load.output[1] > context:
        raise DisaggError(f"the longest prompt and answer do not fit the context of {context} tokens")
    spec = WorkerSpec(
        id="", role="decode", model=model, options=options, tp=tp, gpus=["0"] * bool(card or costs)
    )
    [spec] = fetch_for([replace(spec, options=replace(options, load_format="dummy"))], checkpoint)
    counts = 1 if prefill is None else prefill, decode or 1
    if card:
        profile = profiles.of_card(spec, card)
    elif costs:
        profile = profiles.of_server(spec, _status(costs, api_key), costs)
    else:
        profile = profiles.of_this_machine(spec, Hardware.detect().cores, sum(counts), load.context)
    paced = itl_target_ms or (_PACED_SHARE * gap_target_ms if searching else None)
    settings = ServerOptions(itl_target_ms=paced, max_requests=1 << 40)
    cluster, console = (
        Cluster(profile, *counts, settings, link_gb_per_s * 1e9),
        Console(highlight=False, markup=False),
    )
    console.print(f"Step costs: {profile.origin}.")
    with console.status("Simulating"):
        found = [*choices(cluster, load)] if searching else [predict(cluster, load)]
    good = [each for each in found if each.met >= GOOD_SHARE or not searching]
    best = min(good, key=lambda each: (each.workers, -each.met), default=None)
    console.print(report.table(found, best))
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
