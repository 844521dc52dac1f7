"""Presents a plan as a table, a picture and a topology file."""

import json
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from disagg.launcher.topology import VERSION
from disagg.planning.estimates import GOOD_SHARE
from disagg.planning.search import Prediction
from disagg.planning.workload import Workload

_BAR, _SHORT_BAR = 12, 5  # the max width of a cluster's bar, without and with the `cached` column


def table(found: list[Prediction], best: Prediction | None, *, with_cached: bool) -> Table:
    """Returns a table with a row for each predicted cluster, in which `best` is marked."""
    titles = ["prefill", "decode", "tokens/s", "first ms\np50 / p90", "gap ms\np50 / p99", "in time"]
    titles += ["cached"] * with_cached
    shown = Table(
        *(Column(title, justify="right") for title in titles), "", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0)
    )
    scale = min(1, (_SHORT_BAR if with_cached else _BAR) / max(each.workers for each in found))
    for each in sorted(found, key=lambda each: each.workers):
        counts = each.cluster.prefill, each.cluster.decode
        bar = Text.assemble(
            ("P" * round(counts[0] * scale), "cyan"), ("D" * round(counts[1] * scale), "magenta")
        )
        latencies = (
            " / ".join(f"{1000 * seconds:,.0f}" for seconds in pair) for pair in (each.first_token, each.gap)
        )
        cells = [*map(str, counts), f"{each.tokens_per_s:,.0f}", *latencies, f"{each.met:.0%}"]
        cells += [f"{each.cached:.0%}"] * with_cached
        shown.add_row(*cells, bar + " <" * (each is best), style="bold" if each is best else None)
    return shown


def draw(found: list[Prediction], load: Workload, path: Path) -> None:
    """Plots first-token times and gaps against the number of workers, and saves the picture to `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), dpi=140, layout="constrained")
    figure.suptitle(f"Step costs: {found[0].cluster.profile.origin}", fontsize=9, parse_math=False)
    for axes, (title, name) in zip(
        figure.subplots(1, 2), (("First token", "first_token"), ("p99 gap", "gap")), strict=True
    ):
        for label, split in (("split", True), ("no split", False)):
            own = [each for each in found if bool(each.cluster.prefill) == split]
            points = [each.workers for each in own], [1000 * getattr(each, name)[1] for each in own]
            axes.plot(*points, "o-", label=label)
            for each, *point in zip(own, *points, strict=True):
                axes.annotate(
                    f" {each.cluster.prefill}+{each.cluster.decode}", (point[0], point[1]), fontsize=8
                )
        axes.axhline(1000 * getattr(load, name), color="grey", linestyle="--", label="target")
        axes.set(
            title=f"{title} of {GOOD_SHARE:.0%} of requests", xlabel="Workers", ylabel="ms", ylim=(0, None)
        )
        axes.legend()
    figure.savefig(path)


def topology(chosen: Prediction, top: dict[str, Any], tables: dict[str, dict[str, Any]]) -> str:
    """Returns the text of a topology file for the chosen cluster.

    `top` and `tables` are the user's settings for the model: the file's top-level keys, and its other tables.
    """
    cluster, profile = chosen.cluster, chosen.cluster.profile
    on_one_host = chosen.workers * (profile.cores or profile.tp) <= (profile.host_cores or 8)
    tables = tables | {
        "server": {"itl_target_ms": cluster.settings.itl_target_ms},
        "prefill": {"workers": cluster.prefill, "tp": profile.tp},
        "decode": {"workers": cluster.decode, "tp": profile.tp},
    }

    def lines(values: dict[str, Any]) -> str:
        given = {name: value for name, value in values.items() if value is not None}
        return "".join(f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in given.items())

    head = lines({"version": VERSION, **top, "backend": "local" if on_one_host else "ray"})
    body = "".join(f"\n[{name}]\n{text}" for name, values in tables.items() if (text := lines(values)))
    return f"# From `disagg plan`. Step costs: {' '.join(profile.origin.split())}.\n{head}{body}"
