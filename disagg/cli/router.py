"""`disagg router`: a router that workers join by themselves."""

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
from disagg.protocol.frontend import ServerState
from disagg.settings.options import FileOptions, ServerOptions


@with_flags(server=ServerOptions, files=FileOptions)
def command(
    model: Model,
    max_model_len: Annotated[
        int | None, typer.Option(help="Max tokens of a prompt and its answer together.")
    ] = None,
    api_key: ServerKeys = None,
    admin_key: AdminKey = None,
    cluster_key_file: KeyFile = None,
    advertise: Advertise = None,
    revision: Revision = None,
    *,
    server: Given,
    files: Given,
) -> None:
    """Start a router and its API. Workers join it at --control, which is 127.0.0.1:7100 by default."""
    configure_logging("supervisor", logging.INFO)
    server.setdefault("control", net.DEFAULT_CONTROL)
    settings = ServerOptions(**server)
    key = net.control_key(server["control"], cluster_key.given(cluster_key_file))
    keys = api_keys(api_key, admin_key)
    service = Server(model, revision, FileOptions(**files), settings, key, keys, advertise)

    def ready(state: ServerState, address: str) -> None:
        print(f"Workers can join at {address}\nServing {model} at {service.url}", flush=True)

    service.run(settings, None, ready, max_model_len)
