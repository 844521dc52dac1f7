"""`disagg prefill` and `disagg decode`: this process becomes one worker."""

import dataclasses
import logging
import os
import socket
import sys
from typing import Annotated, NoReturn

import typer

from disagg import cluster_key, net, process
from disagg.cli.flags import Advertise, Command, Given, KeyFile, Model, Revision, with_flags
from disagg.errors import DisaggError
from disagg.launcher.hardware import Hardware
from disagg.launcher.plan import Group, plan
from disagg.logs import configure_logging
from disagg.protocol.peers import Role
from disagg.settings.options import EngineOptions, FileOptions
from disagg.worker import affinity


def _fail(why: str) -> NoReturn:
    print(f"error: {' '.join(why.split())}", file=sys.stderr)
    process.exit_now(1)


def _command(role: Role) -> Command:
    @with_flags(files=FileOptions, engine=EngineOptions)
    def command(
        model: Model,
        router: Annotated[
            str, typer.Option(help="The HOST:PORT of the router to join (its --control).")
        ] = net.DEFAULT_CONTROL,
        worker_id: Annotated[
            str | None,
            typer.Option(
                "--id", help="The worker's id; by default made from its role, the host's name and the pid."
            ),
        ] = None,
        tp: Annotated[
            int,
            typer.Option(f"--{role}-tp", "--tensor-parallel-size", help="The worker's tensor-parallel size."),
        ] = 1,
        host: Annotated[
            str | None,
            typer.Option(
                help="The address on which the worker listens for peers that pull from it; by default "
                "this host's address on the route to the router."
            ),
        ] = None,
        advertise: Advertise = None,
        cluster_key_file: KeyFile = None,
        revision: Revision = None,
        *,
        files: Given,
        engine: Given,
    ) -> None:
        """Start a worker and join a router.

        The worker runs on this process's cores and on the first visible GPUs. SIGTERM drains it.
        """
        options = EngineOptions(**engine)
        if options.transport == "loopback":
            raise DisaggError("the loopback transport reaches no other process: choose another")
        spec = dataclasses.replace(
            plan(model, [Group(role, 1, tp, options)], Hardware.detect())[0],
            id=worker_id or f"{role}-{socket.gethostname()}-{os.getpid()}",
            revision=revision,
            files=FileOptions(**files),
            router=router,
            key=cluster_key.find(cluster_key_file),
            core_group="",
            host=host or net.address_towards(router),
            advertise=advertise,
        )
        configure_logging(spec.id, logging.INFO)
        os.environ.update(affinity.environment(spec, 0))
        try:
            with process.importing():
                from disagg.worker.worker import serve

            serve(spec, _fail)
        except KeyboardInterrupt:
            process.exit_now(130)
        except Exception as error:
            _fail(process.describe(error))
        process.exit_now(0)

    return command


prefill, decode = _command("prefill"), _command("decode")
