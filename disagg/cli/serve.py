"""`disagg serve`: a router and its workers."""

import dataclasses
import logging
import secrets
from pathlib import Path
from typing import Annotated

import typer

from disagg import cluster_key, net
from disagg.cli.flags import (
    DECODE_TP,
    PREFILL_TP,
    TP,
    AdminKey,
    Advertise,
    Given,
    KeyFile,
    Revision,
    ServerKeys,
    api_keys,
    given,
    with_flags,
)
from disagg.errors import DisaggError
from disagg.launcher.backends import open_backend
from disagg.launcher.server import Server
from disagg.launcher.topology import Backend, read_topology, resolve
from disagg.logs import configure_logging
from disagg.protocol.frontend import ServerState
from disagg.settings.options import EngineOptions, FileOptions, ServerOptions, StoreOptions


@with_flags(server=ServerOptions, files=FileOptions, engine=EngineOptions, store=StoreOptions)
def command(
    model: Annotated[str | None, typer.Argument(help="A Hugging Face name or a folder.")] = None,
    prefill: Annotated[
        int | None,
        typer.Option(
            help="The number of prefill workers. With 0, decode workers prefill too.",
            show_default="1, if a GPU is left for it",
        ),
    ] = None,
    decode: Annotated[
        int | None, typer.Option(help="The number of decode workers.", show_default="1")
    ] = None,
    tp: Annotated[int | None, TP] = None,
    prefill_tp: Annotated[int | None, PREFILL_TP] = None,
    decode_tp: Annotated[int | None, DECODE_TP] = None,
    config: Annotated[
        Path | None,
        typer.Option(help="A TOML topology file, or vLLM's YAML config. Flags override the file."),
    ] = None,
    backend: Annotated[
        Backend | None,
        typer.Option(help="Where workers run: on this host, or on a Ray cluster.", show_default="local"),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Print where the workers would run, check the settings without loading weights, and exit.",
        ),
    ] = False,
    api_key: ServerKeys = None,
    admin_key: AdminKey = None,
    cluster_key_file: KeyFile = None,
    advertise: Advertise = None,
    revision: Revision = None,
    *,
    server: Given,
    files: Given,
    engine: Given,
    store: Given,
) -> None:
    """Start the router and its workers, and serve the OpenAI API."""
    flags = given(model=model, revision=revision, backend=backend, server=server, files=files, store=store)
    flags |= {
        "engine": engine | given(tp=tp),
        "prefill": given(workers=prefill, tp=prefill_tp),
        "decode": given(workers=decode, tp=decode_tp),
    }
    topology = resolve(read_topology(config) if config else {}, flags)
    if topology.model is None:
        raise DisaggError("no model is named: give MODEL, or `model` in the topology file")
    configure_logging("supervisor", logging.INFO)
    with open_backend(topology.model, topology, advertise) as launch:
        if dry_run:
            print(launch.layout, flush=True)
        private = net.join_address(launch.router_host or "127.0.0.1", 0)
        settings = dataclasses.replace(topology.server, control=topology.server.control or private)
        key = cluster_key.given(cluster_key_file)
        if joinable := topology.server.control:
            key = net.control_key(joinable, key)
        else:  # no other command will join, so a random key needs no file
            key = key or secrets.token_bytes(32)
        keys = api_keys(api_key, admin_key)
        service = Server(topology.model, topology.revision, topology.files, settings, key, keys, advertise)

        def ready(state: ServerState, address: str) -> None:
            print(launch.layout)
            for name, worker in state.workers.items():
                print(f"The cache of {name} holds {worker.cache_size}")
            if joinable:
                print(f"More workers can join at {address}")
            print(f"Serving {topology.model} at {service.url}", flush=True)

        lengths = [group.options.max_model_len for group in topology.groups if group.count]
        longest = max(filter(None, lengths)) if all(lengths) else None
        if dry_run:
            service.rehearse(settings, launch, longest)
        else:
            service.run(settings, launch, ready, longest)
