"""`disagg store`: this process becomes a cache store."""

import logging
import os
import socket
from typing import Annotated

import typer

from disagg import cluster_key, net, process
from disagg.cli.flags import Advertise, Given, KeyFile, Model, Revision, with_flags
from disagg.logs import configure_logging
from disagg.options import FileOptions, StoreOptions, StoreSpec, Transport


@with_flags(store=StoreOptions, files=FileOptions)
def command(
    model: Model,
    router: Annotated[str, typer.Option(help="The router's control address.")] = net.DEFAULT_CONTROL,
    store_id: Annotated[
        str | None, typer.Option("--id", help="Its name; from host and pid by default.")
    ] = None,
    transport: Annotated[Transport, typer.Option(help="How pages move.")] = "auto",
    host: Annotated[
        str | None, typer.Option(help="Where peers pull from it; its address towards the router by default.")
    ] = None,
    advertise: Advertise = None,
    cluster_key_file: KeyFile = None,
    revision: Revision = None,
    *,
    store: Given,
    files: Given,
) -> None:
    """Keep a router's prefixes in memory and on disk. It needs no weights. SIGTERM lets it finish writing."""
    spec = StoreSpec(
        id=store_id or f"store-{socket.gethostname()}-{os.getpid()}",
        model=model,
        revision=revision,
        files=FileOptions(**files),
        options=StoreOptions(**store),
        transport=transport,
        router=router,
        key=cluster_key.find(cluster_key_file),
        host=host or net.address_towards(router),
        advertise=advertise,
    )
    configure_logging(spec.id, logging.INFO)
    with process.importing():
        from disagg.store.store import serve

    serve(spec)
