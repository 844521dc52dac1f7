"""`disagg status`: a server's workers and counters."""

import contextlib
import json
import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from disagg.client import DEFAULT_URL, ApiKey, Url, call
from disagg.errors import DisaggError
from disagg.protocol.desired import FIRST_VERSION

_PERIOD_SECONDS = 1.0


def command(
    url: Url = DEFAULT_URL,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second until Ctrl-C.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the status as JSON, on one line for each refresh.")
    ] = False,
    worker: Annotated[
        str | None,
        typer.Option(
            help="Fail unless the worker or store with this id has joined. It suits a readiness probe."
        ),
    ] = None,
    api_key: ApiKey = None,
) -> None:
    """Show a running server's workers and counters."""
    status = call(url, "/status", api_key)
    if worker is not None and all(
        each["id"] != worker for each in status["workers"] + status.get("stores", [])
    ):
        raise DisaggError(f"no worker named {worker!r} has joined")
    with contextlib.suppress(KeyboardInterrupt):
        if as_json:
            print(json.dumps(status), flush=True)
            while watch:
                time.sleep(_PERIOD_SECONDS)
                print(json.dumps(call(url, "/status", api_key)), flush=True)
        elif watch:
            with Live(_view(status), auto_refresh=False) as live:
                for view in _views(url, api_key, status):
                    live.update(view, refresh=True)
        else:
            Console().print(_view(status))


def _views(url: str, api_key: str | None, before: dict[str, Any]) -> Iterator[RenderableType]:
    then = time.monotonic()
    while True:
        time.sleep(_PERIOD_SECONDS)
        try:
            status = call(url, "/status", api_key)
        except DisaggError as error:  # the server may be restarting
            yield Text(str(error), "red")
            continue
        now = time.monotonic()
        yield _view(status, max(0, status["generated_tokens"] - before["generated_tokens"]) / (now - then))
        before, then = status, now


def _view(status: dict[str, Any], rate: float | None = None) -> RenderableType:
    units = {"pages": "pages", "slots": "slots"}
    if any(worker["num_window_pages"] for worker in status["workers"]):
        units["window_pages"] = "window"
    # In a narrow terminal a cell is folded, and not cut short. A worker's id stays whole, to be copied.
    column = partial(Column, overflow="fold")
    names = [column("worker", no_wrap=True), *map(column, ("role", "pid", "runs on"))]
    numbers = [column(name, justify="right") for name in ("run", "wait", *units.values(), "leases")]
    table = Table(*names, *numbers, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for worker in status["workers"]:
        cells = [
            worker["id"],
            "draining" if worker["draining"] else worker["role"],
            worker["pid"],
            f"{worker['kernels']} {worker['transport']}" + (f" tp{worker['tp']}" if worker["tp"] > 1 else ""),
            worker["running"],
            worker["waiting"],
            *(f"{worker[f'{unit}_in_use']}/{worker[f'num_{unit}']}" for unit in units),
            worker["leases"],
        ]
        table.add_row(*(Text(str(cell)) for cell in cells))
    summary = (
        "requests   {requests:,} in progress, {waiting:,} waiting\n"
        "tokens     {prompt_tokens:,} in ({cached_tokens:,} cached), {generated_tokens:,} out{rate}\n"
        "hand-offs  {handoffs:,} ({size}), {handoff_failures:,} failed\n"
        "recovery   {failovers:,} failovers, {migrations:,} migrations, {preemptions:,} preemptions, "
        "{recomputed_tokens:,} tokens recomputed"
    ).format(
        **status, size=decimal(status["bytes_transferred"]), rate="" if rate is None else f", {rate:,.0f}/s"
    )
    if status.get("drafted_tokens"):
        summary += "\ndrafts     {drafted_tokens:,}, {accepted_tokens:,} accepted".format(**status)
    for store in status.get("stores", ()):
        disk = f", {decimal(store['disk_bytes'])} of {decimal(store['disk_capacity'])} on disk"
        summary += f"\nstore      {store['id']}, pid {store['pid']}" + disk * bool(store["disk_capacity"])
    if status.get("stores"):
        summary += "\n           {store_hit_tokens:,} tokens read, {store_failures:,} failures".format(
            **status
        )
    return Group(table, Text("\n".join([summary, *_weights_lines(status), *_desired_lines(status)])))


def _desired_lines(status: dict[str, Any]) -> Iterator[str]:
    """Yields a line for each way in which the operator has changed the server since its start."""
    if status["version"] != FIRST_VERSION:
        yield f"version    {status['version']}"
    if status["adapters"]:
        yield f"adapters   {', '.join(status['adapters'])}"
    if status["paused"]:
        yield f"paused     in mode {status['paused']}, until /resume"
    if status["sleep_level"]:
        yield f"asleep     at level {status['sleep_level']}, until /wake_up"
    for change in status["changes"]:
        yield f"changing   {change['kind']}: {change['phase']}"
    for worker in status["workers"]:
        if worker["stuck_because"]:
            yield f"stuck      {worker['id']}: {worker['stuck_because']}"


def _weights_lines(status: dict[str, Any]) -> Iterator[str]:
    """Yields a line for each set of weights and its workers. The newest is first, even with no worker."""
    newest = status.get("weights")
    holders: dict[str | None, list[str]] = {newest: []} if newest else {}
    for worker in status["workers"]:
        holders.setdefault(worker["weights"], []).append(worker["id"])
    for weights, workers in holders.items():
        age = "" if len(holders) == 1 else " (newest)" if weights == newest else " (outdated)"
        yield f"weights    {weights!s:.12}{age} on {', '.join(workers) or 'no worker'}"
