"""`disagg frontend`: an additional HTTP server for a running router."""

import logging
from typing import Annotated

import typer

from disagg import cluster_key, net
from disagg.cli.flags import (
    AdminKey,
    Advertise,
    Given,
    KeyFile,
    Model,
    Revision,
    ServerKeys,
    api_keys,
    with_flags,
)
from disagg.launcher.server import Server
from disagg.logs import configure_logging
from disagg.settings.options import FileOptions, FrontEndOptions


@with_flags(server=FrontEndOptions, files=FileOptions)
def command(
    model: Model,
    router: Annotated[
        str, typer.Option(help="The HOST:PORT of the router to join (its --control).")
    ] = net.DEFAULT_CONTROL,
    api_key: ServerKeys = None,
    admin_key: AdminKey = None,
    cluster_key_file: KeyFile = None,
    advertise: Advertise = None,
    revision: Revision = None,
    *,
    server: Given,
    files: Given,
) -> None:
    """Serve the API for a router that runs elsewhere. Running streams survive a restart of that router."""
    configure_logging("supervisor", logging.INFO)
    net.split_address(router)
    keys = cluster_key.find(cluster_key_file), api_keys(api_key, admin_key)
    service = Server(model, revision, FileOptions(**files), FrontEndOptions(**server), *keys, advertise)
    logging.getLogger(__name__).info("listening at %s; joining %s", service.url, router)
    service.join(router, lambda _: print(f"Serving {model} at {service.url}", flush=True))
