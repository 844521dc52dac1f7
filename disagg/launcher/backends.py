"""Where `disagg serve` runs its workers: on this host, or on a Ray cluster."""

import contextlib
import dataclasses
import math
import os
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from disagg import net
from disagg.checkpoint.hub import Checkpoint
from disagg.errors import DisaggError
from disagg.launcher.hardware import Hardware
from disagg.launcher.local import start_local
from disagg.launcher.plan import describe, fit_default, idle_gpus, plan
from disagg.launcher.ray_plan import describe_cluster, plan_cluster
from disagg.launcher.supervisor import Running
from disagg.launcher.topology import Topology
from disagg.settings.specs import StoreSpec, WorkerSpec
from disagg.worker import proposer
from disagg.worker.files import fetch_for


@dataclass(frozen=True)
class Launch:
    """A backend's plan for a server's workers, and the functions that start them."""

    layout: str
    prepare: Callable[[Checkpoint], list[WorkerSpec]]  # returns the workers' specs; may download the weights
    start: Callable[[WorkerSpec], Running]
    router_host: str | None = None  # this host's address for workers that run elsewhere
    store: StoreSpec | None = None  # its `model` and `router` are filled in later
    # For --dry-run: raises the errors that starting the workers would raise.
    rehearse: Callable[[Checkpoint, bytes], None] = lambda checkpoint, key: None


@contextlib.contextmanager
def open_backend(model: str, topology: Topology, advertise: str | None) -> Iterator[Launch]:
    if topology.backend == "local":
        yield _local(model, topology, advertise)
        return
    if advertise or any(group.options.transport == "loopback" for group in topology.groups):
        raise DisaggError("--backend ray takes neither --advertise nor the loopback transport")
    from disagg.launcher import ray_backend

    with ray_backend.connect() as (address, nodes):
        assignments = plan_cluster(model, topology.groups, nodes)
        homes = {each.spec.id: each.node for each in assignments}

        def prepare(checkpoint: Checkpoint) -> list[WorkerSpec]:
            """Returns the workers' specs.

            Each node downloads the router's commit for itself, or finds the model's folder at the same path.
            """
            name = checkpoint.name if checkpoint.commit else os.path.abspath(os.path.expanduser(model))
            # The nodes' GPUs are unknown here, so any size is assumed.
            specs = proposer.agree([each.spec for each in assignments], checkpoint, math.inf)
            return [
                dataclasses.replace(spec, model=name, revision=checkpoint.commit, files=topology.files)
                for spec in specs
            ]

        def rehearse(checkpoint: Checkpoint, key: bytes) -> None:
            from disagg.worker.rank import empty_runner

            for spec in _one_of_each([each.spec for each in assignments]):
                empty_runner(checkpoint.given_to(spec))

        yield Launch(
            describe_cluster(assignments),
            prepare,
            lambda spec: ray_backend.RayWorker(spec, homes[spec.id]),
            address,
            _store(topology, address, None),
            rehearse,
        )


def _local(model: str, topology: Topology, advertise: str | None) -> Launch:
    hardware = Hardware.detect()
    groups, why = (topology.groups, "") if topology.chose_prefill else fit_default(topology.groups, hardware)
    specs = plan(model, groups, hardware)
    layout = "\n".join(filter(None, [describe(specs), textwrap.fill(why, 100), idle_gpus(specs, hardware)]))
    host = net.split_address(topology.server.control or "127.0.0.1:0")[0]
    specs = [dataclasses.replace(s, host=host, advertise=advertise) for s in specs]

    def prepare(checkpoint: Checkpoint) -> list[WorkerSpec]:
        fetch_for(specs, checkpoint)
        return [checkpoint.given_to(spec) for spec in proposer.agree(specs, checkpoint)]

    def rehearse(checkpoint: Checkpoint, key: bytes) -> None:
        from disagg.worker import defaults, rehearsal

        for spec in _one_of_each(proposer.agree(fetch_for(specs, checkpoint, download=False), checkpoint)):
            rehearsal.rehearse(dataclasses.replace(defaults.settle(spec), key=key))

    return Launch(layout, prepare, start_local, None, _store(topology, host, advertise), rehearse)


def _one_of_each(specs: list[WorkerSpec]) -> list[WorkerSpec]:
    return list({spec.role: spec for spec in specs}.values())


def _store(topology: Topology, host: str, advertise: str | None) -> StoreSpec | None:
    """Returns the spec of the store, which runs on the router's host, or None if no store is wanted."""
    if not topology.store.wanted:
        return None
    transport = topology.groups[-1].options.transport
    return StoreSpec(
        model="", options=topology.store, transport=transport, router="", host=host, advertise=advertise
    )
