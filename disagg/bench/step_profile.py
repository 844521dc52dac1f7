"""Finds where a GPU's time goes in a step, kernel by kernel."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any

from rich.table import Table
from torch.profiler import ProfilerActivity, profile

_SHOWN = 24  # how many of the costliest kernels get a row


def profile_table(title: str, run: Callable[[], object], steps: int) -> Table:
    """Profiles `run`, which waits for `steps` steps, and returns each kernel's share of a step."""
    with profile(activities=[ProfilerActivity.CUDA]) as seen:
        run()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        seen.export_chrome_trace(file.name)
        # torch renames a new file over this one, so the open handle would read nothing.
        with open(file.name) as trace:
            events = json.load(trace)["traceEvents"]
    return kernel_table(title, events, steps)


def kernel_table(title: str, events: list[dict[str, Any]], steps: int) -> Table:
    """Returns the table for the `events` of a Chrome trace of `steps` steps.

    Launches with different grids count apart, which tells a model's products from each other. A kernel may
    start while the one before it runs, so its time is counted from that one's end to its own.
    """
    kernels = [event for event in events if event.get("cat") == "kernel"]
    launches: Counter[tuple[str, str]] = Counter()
    microseconds: Counter[tuple[str, str]] = Counter()
    last_end = 0
    for event in sorted(kernels, key=lambda event: event["ts"] + event["dur"]):
        key = event["name"][:40], " x ".join(map(str, event["args"]["grid"]))
        end = event["ts"] + event["dur"]
        launches[key] += 1
        microseconds[key] += end - max(last_end, event["ts"])
        last_end = end

    caption = f"{launches.total() / steps:.0f} kernels, {microseconds.total() / steps:.0f} µs"
    table = Table("Kernel", "Grid", "Launches", "Each (µs)", "All (µs)", title=title, caption=caption)
    for key, time in microseconds.most_common(_SHOWN):
        table.add_row(
            *key, f"{launches[key] / steps:g}", f"{time / launches[key]:.1f}", f"{time / steps:.0f}"
        )
    return table
