"""`disagg store`: this process becomes a cache store."""

import logging
import os
import socket
from typing import Annotated

import typer

from disagg import cluster_key, net, process
from disagg.cli.flags import Advertise, Given, KeyFile, Model, Revision, with_flags
from disagg.logs import configure_logging
from disagg.settings.options import FileOptions, StoreOptions, Transport
from disagg.settings.specs import StoreSpec


@with_flags(store=StoreOptions, files=FileOptions)
def command(
    model: Model,
    router: Annotated[
        str, typer.Option(help="The HOST:PORT of the router to join (its --control).")
    ] = net.DEFAULT_CONTROL,
    store_id: Annotated[
        str | None,
        typer.Option("--id", help="The store's id; by default made from the host's name and the pid."),
    ] = None,
    transport: Annotated[
        Transport,
        typer.Option(help="The transport that moves the KV cache between the store and the workers."),
    ] = "auto",
    host: Annotated[
        str | None,
        typer.Option(
            help="The address on which the store listens for peers that pull from it; by default this host's "
            "address on the route to the router."
        ),
    ] = None,
    advertise: Advertise = None,
    cluster_key_file: KeyFile = None,
    revision: Revision = None,
    *,
    store: Given,
    files: Given,
) -> None:
    """Start a cache store, which keeps the prefixes of a router's workers in memory and on disk.

    The store needs no weights. On SIGTERM it finishes its writes before it exits.
    """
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
