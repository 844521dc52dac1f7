"""The command's options and its table."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import uvloop
from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Column, Table
from typer import Option, echo

from disagg.bench.serve.results import VERSION, Results, Run, Settings
from disagg.bench.serve.trace import Arrival, read_trace
from disagg.checkpoint import hub
from disagg.checkpoint.config import Config
from disagg.client import ApiKey
from disagg.errors import DisaggError
from disagg.launcher.hardware import Hardware

_LABELS = {
    "tokens_per_s": "tokens/s",
    "floor_tokens_per_s": "the floor allows, tokens/s",
    "over_floor": "time over the floor",
    "decode_tokens_per_s": "a stream's tokens/s, once begun",
    "goodput_per_s": "goodput, requests/s",
    "saturated_per_s": "saturated, requests/s",
    "first_token_p50_ms": "first token p50, ms",
    "first_token_p99_ms": "first token p99, ms",
    "gap_p50_ms": "gap p50, ms",
    "gap_p99_ms": "gap p99, ms",
    "worst_gap_ms": "worst gap, ms",
    "long_first_token_ms": "long prompt's first token, ms",
    "reused_percent": "earlier turns cached, %",
    "met_percent": "met both targets, %",
    "handoffs": "hand-offs",
    "store_hit_tokens": "tokens from a store",
    "drafted_tokens": "drafts",
    "accepted_tokens": "drafts accepted",
}
_RARE = ("store_hit_tokens", "drafted_tokens", "accepted_tokens")  # shown only if they are not 0


def command(
    url: Annotated[list[str] | None, Option(help="A server, as URL or NAME=URL. Repeat to compare.")] = None,
    workload: Annotated[
        str | None,
        Option(
            help="Comma-separated: single, batch, interference, chat, chat-text, agent, schema, open, "
            "edit, open-batch, edit-batch, poisson, goodput.",
            show_default="single,batch,interference",
        ),
    ] = None,
    trace: Annotated[Path | None, Option(help="Replay this JSON Lines trace.")] = None,
    repeats: Annotated[int, Option(min=1, help="The table shows their median.")] = 3,
    streams: Annotated[int, Option(min=1, help="Clients in batch, and to saturate.")] = Settings.streams,
    conversations: Annotated[
        int, Option(min=1, help="In chat, chat-text and agent.")
    ] = Settings.conversations,
    long_prompt: Annotated[int, Option(min=1, help="Its tokens, in interference.")] = Settings.long_prompt,
    duration: Annotated[
        float, Option(min=0.1, help="Seconds of interference, and of each rate.")
    ] = Settings.duration,
    rate: Annotated[
        list[float] | None, Option(min=0.001, help="Requests a second; repeat for goodput.")
    ] = None,
    probes: Annotated[int, Option(min=1, help="Rates that goodput tries without --rate.")] = Settings.probes,
    ttft_target_ms: Annotated[float, Option(min=0, help="First-token target.")] = Settings.ttft_target_ms,
    gap_target_ms: Annotated[
        float, Option(min=0, help="A request's p99 gap target.")
    ] = Settings.gap_target_ms,
    vocab_size: Annotated[int, Option(min=2, help="Random token ids stay below this.")] = Settings.vocab_size,
    model: Annotated[str | None, Option(help="By default, the first that each server lists.")] = None,
    floor: Annotated[
        str | None,
        Option(help="The model whose floor to show, or off.", show_default="that of a local server"),
    ] = None,
    api_key: ApiKey = None,
    output: Annotated[Path | None, Option(help="Write the results here as JSON.")] = None,
    picture: Annotated[Path | None, Option(help="Draw them here: .png, .svg or .pdf.")] = None,
    load: Annotated[list[Path] | None, Option(help="Show saved results; repeat to merge.")] = None,
) -> None:
    """Measure and compare OpenAI servers."""
    if bool(url) == bool(load):
        raise DisaggError("give either --url, to measure, or --load, to show saved results")
    if picture and (picture.suffix not in (".png", ".svg", ".pdf") or not picture.parent.is_dir()):
        raise DisaggError(
            f"--picture must be a .png, .svg or .pdf file in a folder that exists, not {picture}"
        )
    if load:
        results, *others = map(Results.load, load)
        for other in others:
            results.models |= other.models
            results.runs += other.runs
        if output:
            results.save(output)
    else:
        rates = tuple(rate or ())
        targets = ttft_target_ms, gap_target_ms
        settings = Settings(
            streams, long_prompt, duration, rates, probes, *targets, vocab_size, conversations
        )
        results = Results(VERSION, settings, {}, [])
        default = [] if trace else ["single", "batch", "interference"]
        names = workload.replace(",", " ").split() if workload else default
        arrivals = read_trace(trace) if trace else []
        uvloop.run(_measure(results, url or [], model, floor, api_key, names, arrivals, repeats, output))
    Console().print(_table(results))
    if picture:
        from disagg.bench.serve.picture import draw

        draw(results, picture)
    _check(results)


async def _measure(
    results: Results,
    targets: list[str],
    model: str | None,
    floor: str | None,
    api_key: str | None,
    names: list[str],
    trace: list[Arrival],
    repeats: int,
    output: Path | None,
) -> None:
    from disagg.bench.serve.compare import Server, compare
    from disagg.bench.serve.workloads import WORKLOADS

    if unknown := [name for name in names if name not in WORKLOADS]:
        raise DisaggError(f"no workload is named {unknown[0]}; there are {', '.join(WORKLOADS)}")
    if "trace" in names and not trace:
        raise DisaggError("the trace workload needs --trace FILE")
    if "poisson" in names and len(results.settings.rates) > 1:
        raise DisaggError("poisson takes one --rate; goodput takes several")
    names = list(dict.fromkeys([*names, "trace"] if trace else names))
    servers = [Server.find(target, model, api_key) for target in targets]
    results.models = {server.name: server.model for server in servers}
    if len(results.models) < len(servers):
        raise DisaggError("two servers have one name; give each as NAME=URL")
    total = repeats * len(names) * len(servers)
    add_floor = _floor(floor, {server.name: (server.url, server.model) for server in servers})
    async for run in compare(servers, names, repeats, results.settings, trace):
        add_floor(run)
        results.runs.append(run)
        if output:  # after every run, so that Ctrl-C loses only one
            results.save(output)
        first = [f"{_LABELS[name]} {value:.4g}" for name, value in run.metrics.items() if name in _LABELS][:1]
        echo(f"[{len(results.runs)}/{total}] {run.workload} on {run.server}: {''.join(first)}", err=True)


def _floor(given: str | None, served: dict[str, tuple[str, str]]) -> Callable[[Run], None]:
    """Measures this machine, before any server is busy. `served` has each server's URL and model."""
    if given == "off" or (not given and Hardware.detect().gpus):
        return lambda run: None
    import torch

    from disagg.bench.floor import measure_machine
    from disagg.bench.serve.floor import add_floor, local_model

    configs = dict.fromkeys(served, Config(hub.fetch(given, weights=False))) if given else {}
    for name, (url, model) in served.items():
        if not given and (folder := local_model(url, model)):
            with contextlib.suppress(DisaggError):  # a peer may serve a model that we do not know
                configs[name] = Config(folder)
    if not configs:
        return lambda run: None
    machine = measure_machine(torch.device("cpu"), Hardware.detect().cores)
    echo(
        f"The floor is at {machine.bandwidth / 1e9:.1f} GB/s and {machine.peak / 1e9:.0f} GFLOP/s.", err=True
    )
    return lambda run: add_floor(run, configs[run.server], machine) if run.server in configs else None


def _table(results: Results) -> Table:
    """With several servers, each figure is followed by its ratio to the last server's."""
    columns = [Column(escape(server), justify="right") for server in results.models]
    table = Table("workload", "median", *columns, box=box.SIMPLE_HEAD)
    for workload in results.workloads:
        title = workload
        for metric, label in _LABELS.items():
            *values, last = (results.median(server, workload, metric) for server in results.models)
            if any(value is not None and (value or metric not in _RARE) for value in (*values, last)):
                table.add_row(title, label, *(_cell(value, last) for value in values), _cell(last, None))
                title = ""
        table.add_section()
    return table


def _cell(value: float | None, baseline: float | None) -> str:
    if value is None:
        return "-"
    number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{number} ({value / baseline:.3g}x)" if baseline else number


def _check(results: Results) -> None:
    """Raise if a request or a hand-off failed, since that run's figures would mislead."""
    from disagg.bench.serve.workloads import REAL_TEXT

    made_up = [run for run in results.runs if run.workload not in (*REAL_TEXT, "trace")]
    for server in dict.fromkeys(run.server for run in made_up if run.metrics.get("accepted_tokens")):
        echo(
            f"warning: {server} accepted drafts on random prompts. Answers to those often loop, so the gain "
            "is false: serve them with --speculative-config off",
            err=True,
        )
    for run in results.runs:
        where = f"{run.workload} on {run.server}"
        if errors := [stream.error for stream in run.streams if stream.error]:
            share = f"{len(errors)} of {len(run.streams)}"
            raise DisaggError(f"{where}: {share} requests failed; the first: {errors[0]}")
        if failures := run.metrics.get("handoff_failures"):
            raise DisaggError(f"{where}: {failures:.0f} hand-offs failed")
