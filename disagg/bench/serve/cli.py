"""The options of `disagg bench serve`, and its table of results."""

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
_RARE = ("store_hit_tokens", "drafted_tokens", "accepted_tokens")  # metrics that are hidden when 0


def command(
    url: Annotated[
        list[str] | None,
        Option(help="A server to measure, as URL or NAME=URL. Repeat it to compare servers."),
    ] = None,
    workload: Annotated[
        str | None,
        Option(
            help="The workloads to run, separated by commas: single, batch, interference, chat, chat-text, "
            "agent, schema, open, edit, open-batch, edit-batch, edit-interference, poisson, goodput.",
            show_default="single,batch,interference",
        ),
    ] = None,
    trace: Annotated[Path | None, Option(help="Replay the requests of this JSON Lines file.")] = None,
    repeats: Annotated[
        int, Option(min=1, help="How often to run each workload. The table shows the median.")
    ] = 3,
    streams: Annotated[
        int,
        Option(
            min=1,
            help="The number of concurrent clients in the batch, open-batch, edit-batch and schema "
            "workloads, and when goodput saturates the server.",
        ),
    ] = Settings.streams,
    conversations: Annotated[
        int, Option(min=1, help="The number of conversations in the chat, chat-text and agent workloads.")
    ] = Settings.conversations,
    long_prompt: Annotated[
        int, Option(min=1, help="The tokens of each long prompt in the interference workload.")
    ] = Settings.long_prompt,
    duration: Annotated[
        float,
        Option(
            min=0.1,
            help="How many seconds the interference workload lasts, and each rate of the poisson and "
            "goodput workloads.",
        ),
    ] = Settings.duration,
    rate: Annotated[
        list[float] | None,
        Option(
            min=0.001,
            help="Requests a second, for the poisson and goodput workloads. Repeat it to give goodput "
            "several rates to try.",
        ),
    ] = None,
    probes: Annotated[
        int, Option(min=1, help="How many rates the goodput workload tries, if --rate is not given.")
    ] = Settings.probes,
    ttft_target_ms: Annotated[
        float, Option(min=0, help="The target for a request's time to first token, in ms.")
    ] = Settings.ttft_target_ms,
    gap_target_ms: Annotated[
        float, Option(min=0, help="The target for the p99 of a request's gaps between tokens, in ms.")
    ] = Settings.gap_target_ms,
    vocab_size: Annotated[
        int, Option(min=2, help="The token ids of random prompts stay below this.")
    ] = Settings.vocab_size,
    model: Annotated[
        str | None, Option(help="The model to request. Default: the first that each server lists.")
    ] = None,
    floor: Annotated[
        str | None,
        Option(
            help="The model for which to show the floor, which is the min time that the local CPU needs "
            "for the work. `off` shows none.",
            show_default="a local server's model",
        ),
    ] = None,
    api_key: ApiKey = None,
    output: Annotated[Path | None, Option(help="Write the results to this file as JSON.")] = None,
    picture: Annotated[Path | None, Option(help="Plot the results in this file: .png, .svg or .pdf.")] = None,
    load: Annotated[
        list[Path] | None,
        Option(help="Show results that --output saved, and measure nothing. Repeat it to merge files."),
    ] = None,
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
    """Runs the named workloads on every server, and adds each run to `results`."""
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
        if output:  # save after every run, so that Ctrl-C loses only the current run
            results.save(output)
        first = [f"{_LABELS[name]} {value:.4g}" for name, value in run.metrics.items() if name in _LABELS][:1]
        echo(f"[{len(results.runs)}/{total}] {run.workload} on {run.server}: {''.join(first)}", err=True)


def _floor(given: str | None, served: dict[str, tuple[str, str]]) -> Callable[[Run], None]:
    """Returns a function that adds the floor's metrics to a run, if its server's model is known.

    `given` is `--floor`, and `served` has each server's URL and model by its name. This call measures the
    CPU, so it must come before any server is busy.
    """
    if given == "off" or (not given and Hardware.detect().gpus):
        return lambda run: None
    import torch

    from disagg.bench.floor import measure_machine
    from disagg.bench.serve.floor import add_floor, local_model
    from disagg.models.outline import outline

    models = dict.fromkeys(served, outline(Config(hub.fetch(given, weights=False)))) if given else {}
    for name, (url, model) in served.items():
        if not given and (folder := local_model(url, model)):
            with contextlib.suppress(DisaggError):  # another server may run a model that disagg does not know
                models[name] = outline(Config(folder))
    if not models:
        return lambda run: None
    machine = measure_machine(torch.device("cpu"), Hardware.detect().cores)
    echo(
        f"The floor is at {machine.bandwidth / 1e9:.1f} GB/s and {machine.peak / 1e9:.0f} GFLOP/s.", err=True
    )
    return lambda run: add_floor(run, models[run.server], machine) if run.server in models else None


def _table(results: Results) -> Table:
    """Returns the table of medians. With several servers, each figure has its ratio to the last server's."""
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
    """Raises if a request or a hand-off failed, since that run's figures would mislead.

    Also warns if a server accepted drafts on random prompts.
    """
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
