"""Workers on an existing Ray cluster. Each is the child process of an actor that holds its GPUs or cores.

Ray only starts and ends workers. Orders go through the router's socket, and cache bytes through a transport.
"""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from disagg import net
from disagg.errors import DisaggError
from disagg.extras import install_command
from disagg.launcher.hardware import Hardware
from disagg.launcher.local import start_child
from disagg.launcher.ray_plan import Node
from disagg.protocol import wire
from disagg.settings.specs import WorkerSpec

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise DisaggError(f"--backend ray needs the extra `ray`: {install_command('ray')}") from None


@contextlib.contextmanager
def connect() -> Iterator[tuple[str, list[Node]]]:
    """Joins the Ray cluster of RAY_ADDRESS, or else this host's, and yields our address and the nodes."""
    try:
        ray.init(address="auto", logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise DisaggError(f"cannot join a Ray cluster: {error}") from None
    try:
        nodes = [
            Node(
                n["NodeID"], n["NodeManagerAddress"], *(int(n["Resources"].get(k, 0)) for k in ("CPU", "GPU"))
            )
            for n in ray.nodes()
            if n["Alive"]
        ]
        yield ray.util.get_node_ip_address(), nodes
    finally:
        ray.shutdown()


class _WorkerActor:
    async def run(self, encoded: bytes) -> str | None:
        spec = wire.decode(encoded, WorkerSpec)
        cores = Hardware.detect().cores
        here = dataclasses.replace(
            spec,
            cores=sorted({cores[index % len(cores)] for index in spec.cores}),
            gpus=[str(gpu) for gpu in ray.get_gpu_ids()],
            host=net.address_towards(spec.router),
        )
        logging.getLogger("disagg").setLevel(logging.INFO)
        return await start_child(here).ended


class RayWorker:
    """A worker in a Ray actor. It runs on its `home` node, or wherever there is room once that has died."""

    def __init__(self, spec: WorkerSpec, home: Node) -> None:
        actor: Any = ray.remote(_WorkerActor).options(
            num_cpus=len(spec.cores),
            num_gpus=len(spec.gpus),
            scheduling_strategy=NodeAffinitySchedulingStrategy(home.id, soft=True),
        )
        self._actor = actor.remote()
        self.ended: asyncio.Future[str | None] = asyncio.ensure_future(self._run(spec))

    def kill(self) -> None:
        ray.kill(self._actor)

    async def _run(self, spec: WorkerSpec) -> str | None:
        try:
            why: str | None = await self._actor.run.remote(wire.encode(spec))
        except ray.exceptions.RayError as error:
            why = f"its Ray actor ended: {str(error).strip().splitlines()[-1]}"
        self.kill()  # frees the actor's GPUs for its replacement
        return why
