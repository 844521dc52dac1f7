"""The options of `disagg bench chaos`, and the printing of its results."""

import secrets
import tempfile
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from disagg.bench.chaos import report
from disagg.bench.chaos.run import Chaos, Fault, Record
from disagg.bench.chaos.workload import make_workload
from disagg.bench.presets import PRESETS, write_preset
from disagg.bench.serve.client import open_session
from disagg.bench.spawn import Spawned, spawn
from disagg.checkpoint import hub
from disagg.checkpoint.config import Config
from disagg.errors import DisaggError
from disagg.settings.options import Policy, Transport


def command(
    model: Annotated[
        str, typer.Argument(help=f"A Hugging Face name, a folder, or a preset: {', '.join(PRESETS)}.")
    ] = "hybrid",
    duration: Annotated[
        float, typer.Option(min=1, help="How long to keep the server under load, in seconds.")
    ] = 600.0,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds from one fault to the next.")] = 10.0,
    streams: Annotated[int, typer.Option(min=1, help="The number of concurrent clients.")] = 4,
    adapters: Annotated[
        bool, typer.Option(help="Also send requests to LoRA adapters, and load and unload others meanwhile.")
    ] = True,
    policy: Policy = "adaptive",
    transport: Transport = "auto",
) -> None:
    """Kill, freeze and drain a server's processes under load.

    Fails if a request is lost, an answer changes, or anything leaks. A model that reads images, such as
    HuggingFaceTB/SmolVLM-256M-Instruct, is also sent pictures.
    """
    if transport == "loopback":
        raise DisaggError("loopback workers are threads, which cannot be killed: choose another transport")
    count, admin_key = max(1, round(duration / interval)), secrets.token_hex()

    def done(fault: Fault) -> None:
        typer.echo(f"[{fault.at:4.0f} s] {fault.kind}", err=True)

    async def run(server: Spawned) -> Record:
        async with open_session(admin_key) as session:
            chaos = Chaos(server, session, str(folder), Config(folder).size("vocab_size"), workload)
            return await chaos.run(streams, count, interval, done)

    with tempfile.TemporaryDirectory() as scratch:
        folder = write_preset(model, Path(scratch)) if model in PRESETS else hub.fetch(model)
        workload = make_workload(folder, Path(scratch), has_weights=model not in PRESETS, adapters=adapters)
        flags = ["--policy", policy, "--transport", transport, "--store-dir", f"{scratch}/store"]
        flags += ["--prefill", "1"]  # by default, a machine with one GPU starts no prefill worker
        flags += ["--store-disk", "1G", "--admin-key", admin_key, *workload.flags]
        with spawn(
            "serve", folder, "--load-format", "dummy" if model in PRESETS else "auto", *flags
        ) as server:
            record = uvloop.run(run(server))
    for name, value in report.figures(record).items():
        print(f"{name:<32}{value}")
    if found := report.problems(record):
        raise DisaggError("; ".join(found))
