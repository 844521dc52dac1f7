"""`disagg doctor`: tries each kernel set and transport, and says how to get those that are missing.

The checks run in two processes that the launcher's plan places, so they see the GPUs as workers do.
"""

import contextlib
import importlib.util
import platform
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from disagg import process
from disagg.errors import DisaggError
from disagg.extras import install_command
from disagg.kernels.traits import TRAITS
from disagg.launcher.hardware import Hardware, usable_cores
from disagg.launcher.plan import Group, plan
from disagg.protocol import wire
from disagg.settings.specs import WorkerSpec
from disagg.worker import affinity
from disagg.worker.cgroup import memory_limit
from transfer.ucx_agent import rdma_ports

Check = Callable[[], str]  # returns a description of what works, or raises with what is missing

_TRANSPORTS = ("shm", "tcp", "ucx", "nccl", "gloo", "auto")
_TRIAL_SECONDS = 120.0


class _Child:
    """A `disagg.worker.probe` process. If it crashes or hangs it is restarted, and only that check fails."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self._start()

    def _start(self) -> None:
        variables = affinity.environment(self.spec, 0)
        self._process, self._connection = process.spawn(
            "disagg.worker.probe", process.Start(self.spec), variables
        )

    def ask(self, *question: str) -> str:
        try:
            self._connection.send_bytes(wire.encode(question))
            if not self._connection.poll(_TRIAL_SECONDS):
                raise TimeoutError
            works, text = wire.decode(self._connection.recv_bytes(), tuple[bool, str])
        except (EOFError, OSError) as error:
            self.close()
            self._start()
            works, text = False, f"the trial {'hung' if isinstance(error, TimeoutError) else 'crashed'}"
        if not works:
            raise DisaggError(text)
        return str(text)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


def command() -> None:
    """Report the kernels, devices and transports that work here, and how to get the missing ones."""
    try:
        hardware, unseen = Hardware.detect(), None
    except DisaggError as error:
        hardware, unseen = Hardware(usable_cores(), []), error

    def cuda() -> str:
        if unseen:
            raise unseen
        return f"{len(hardware.gpus)} visible; the first is {source.ask('cuda')}"

    with contextlib.ExitStack() as stack:
        specs = plan("", [Group("prefill"), Group("decode")], hardware)
        source, sink = (stack.enter_context(contextlib.closing(_Child(spec))) for spec in specs)
        print(f"Python {platform.python_version()}, torch {version('torch')}, {platform.system()}")
        sections: dict[str, dict[str, Check]] = {
            "devices": {"cpu": partial(_cpu, hardware), "cuda": cuda, "rdma": _rdma},
            "kernels": {name: partial(source.ask, "kernels", name) for name in TRAITS},
            "transports": {name: partial(_transport, name, source, sink) for name in _TRANSPORTS},
            "clusters": {"ray": _ray},
        }
        Console().print(_table(sections))


def _table(sections: dict[str, dict[str, Check]]) -> Table:
    table = Table(*(Column(no_wrap=True) for _ in range(3)), Column(), box=None, show_header=False)
    for section, checks in sections.items():
        for row, (name, check) in enumerate(checks.items()):
            try:
                verdict, detail = Text("yes", "green"), check()
            except DisaggError as error:
                verdict, detail = Text("no", "yellow"), str(error)
            table.add_row("" if row else section, name, verdict, Text(detail))
    return table


def _cpu(hardware: Hardware) -> str:
    return f"{len(hardware.cores)} {platform.machine()} cores, {memory_limit() / 2**30:.0f} GiB"


def _rdma() -> str:
    if not rdma_ports():
        raise DisaggError(
            "no InfiniBand or RoCE port is up and in /dev/infiniband, so ucx uses TCP between hosts"
        )
    return ", ".join(rdma_ports())


def _transport(name: str, source: _Child, sink: _Child) -> str:
    if name == "nccl" and source.spec.gpus and source.spec.gpus == sink.spec.gpus:
        raise DisaggError("it needs two GPUs")
    used = sink.ask("pull", name, source.ask("offer", name))
    where = f"from GPU {source.spec.gpus[0]} to GPU {sink.spec.gpus[0]}" if source.spec.gpus else "on cpu"
    return f"takes {used} {where}" if name == "auto" else where


def _ray() -> str:
    if not importlib.util.find_spec("ray"):
        raise DisaggError(f"--backend ray needs it: {install_command('ray')}")
    return f"version {version('ray')}"
