"""Draws results: each stream's tokens over time, then throughput, and latency against load."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from disagg.bench.serve.results import Results, Run
from disagg.errors import DisaggError

_COLOURS = ["#0b6fb8", "#d9622b", "#2e9c6a", "#8a5cc2", "#b8860b", "#c2457e"]
_INK, _SHADE = "#30343b", "#e4e6ea"
_STYLE: dict[Any, Any] = {"axes.spines.top": False, "axes.spines.right": False, "axes.titlelocation": "left"}
_STYLE |= {"font.size": 9.5, "axes.titlesize": 10.5, "text.color": _INK}


def draw(results: Results, path: Path) -> None:
    if not results.runs:
        raise DisaggError("the results hold no runs to draw")
    colours = {server: _COLOURS[index % len(_COLOURS)] for index, server in enumerate(results.models)}
    timed = [name for name in results.workloads if name != "goodput"]
    shown = "interference" if "interference" in timed else next(iter(timed), "")
    runs = [_median_run(runs) for server in colours if (runs := results.of(server, shown))]
    shading = " Shaded: a long prompt waits for its first token." if shown == "interference" else ""
    loaded = any(run.loads for run in results.runs)
    heights = [1.45] * len(runs) + [2.9]
    with rc_context(_STYLE):
        figure = Figure(figsize=(11, sum(heights) + 0.5), dpi=140, layout="constrained")
        rows = figure.add_gridspec(len(heights), 1, height_ratios=heights, hspace=0.06)
        end = max((one.times[-1] for run in runs for one in run.streams if one.times), default=1.0)
        for index, run in enumerate(runs):
            axes = figure.add_subplot(rows[index])
            _tokens(axes, run, colours[run.server])
            axes.set_title(_medians(results, run.server, shown), loc="right")
            axes.set_xlim(0, results.settings.duration if shown == "interference" else end)
            if run is runs[-1]:
                axes.set_xlabel(f"Seconds of the {shown} workload. A tick is a token.{shading}")
        cells = rows[-1].subgridspec(1, bool(timed) + 2 * loaded or 1, wspace=0.06)
        panels = (figure.add_subplot(cells[index]) for index in range(cells.ncols))
        if timed:
            _throughput(next(panels), results, timed, colours)
        if loaded:
            targets = results.settings
            _latency(next(panels), results, colours, "first_token_ms", "First token", targets.ttft_target_ms)
            _latency(next(panels), results, colours, "gap_p99_ms", "p99 gap", targets.gap_target_ms)
        keys = [Patch(color=colour, label=server) for server, colour in colours.items()]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
        try:
            figure.savefig(path)
        except OSError as error:
            raise DisaggError(f"cannot write {path}: {error.strerror}") from None


def _median_run(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.metrics.get("tokens_per_s", 0))[(len(runs) - 1) // 2]


def _tokens(axes: Axes, run: Run, colour: str) -> None:
    """Plots a tick for each token, in a row for each lane, and shades the time that long prompts wait."""
    lanes: dict[int, list[float]] = defaultdict(list)
    for stream in run.streams:
        if not stream.intruder:
            lanes[stream.lane] += stream.times
        elif stream.times:
            axes.axvspan(stream.sent, stream.times[0], facecolor=_SHADE, edgecolor="white", zorder=0)
    axes.eventplot([lanes[lane] for lane in sorted(lanes)], colors=colour, linelengths=0.72, linewidths=0.5)
    axes.set(yticks=[], ylabel="streams", ylim=(len(lanes) - 0.3, -0.7))
    axes.spines["left"].set_visible(False)
    axes.set_title(run.server, color=colour, fontweight="bold")


def _medians(results: Results, server: str, workload: str) -> str:
    """Returns a server's rate and worst gap as the table has them: each is the median of all repeats."""
    rate, gap = (results.median(server, workload, name) or 0 for name in ("tokens_per_s", "worst_gap_ms"))
    return f"medians: {rate:,.0f} tokens/s, worst gap {gap:,.0f} ms"


def _throughput(axes: Axes, results: Results, workloads: list[str], colours: dict[str, str]) -> None:
    width = 0.8 / len(colours)
    for index, (server, colour) in enumerate(colours.items()):
        rates = [results.median(server, workload, "tokens_per_s") or 0 for workload in workloads]
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(workloads))]
        bars = axes.bar(places, rates, width * 0.92, color=colour)
        labels = [f"{rate:,.0f}" if rate else "" for rate in rates]
        axes.bar_label(bars, labels, padding=2, fontsize=min(8.5, 26 / len(colours)))  # to fit narrow bars
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set(title="Tokens a second", yticks=[], ymargin=0.12)
    axes.spines["left"].set_visible(False)


def _latency(
    axes: Axes, results: Results, colours: dict[str, str], name: str, title: str, target: float
) -> None:
    """Plots the latency `name` against the request rate. A rate that was run repeatedly shows its median."""
    for server, colour in colours.items():
        by_rate: dict[float, list[float]] = defaultdict(list)
        for load in (load for run in results.runs if run.server == server for load in run.loads):
            if (latency := getattr(load, name)) is not None:
                by_rate[load.rate].append(latency)
        rates = sorted(by_rate)
        medians = [statistics.median(by_rate[rate]) for rate in rates]
        axes.plot(rates, medians, "o-", color=colour, markersize=4)
    axes.axhline(target, color=_INK, linestyle=(0, (4, 3)), linewidth=0.8)
    axes.annotate("target", (1, target), (0, 3), ("axes fraction", "data"), "offset points", ha="right")
    axes.set_title(f"{title} of 90% of requests, ms")
    axes.set(xlabel="requests a second", yscale="log", xlim=(0, None))
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, target / 5) or None, max(high, target * 2.5))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_minor_formatter(lambda value, _: f"{value:,.0f}" if f"{value:e}"[0] in "25" else "")
    axes.grid(axis="y", color=_SHADE)
