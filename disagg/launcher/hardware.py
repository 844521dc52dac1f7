"""The cores and GPUs that this process may use, found without importing torch."""

import importlib.metadata
import logging
import os
import random
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from disagg.errors import DisaggError
from disagg.worker.cgroup import cpu_limit

_SAMPLE_SECONDS = 0.05
_DEVICES = Path("/dev")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    cores: list[int]  # the hyperthreads of one core are neighbours
    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them

    @staticmethod
    def detect() -> "Hardware":
        installed = _installed_gpus()
        visible = visible_gpus(installed, os.environ)
        if installed and not visible:
            log.warning(
                "serving on the CPU: CUDA_VISIBLE_DEVICES=%r names none of the %d GPUs",
                os.environ["CUDA_VISIBLE_DEVICES"],
                len(installed),
            )
        return Hardware(usable_cores(), visible)


def usable_cores() -> list[int]:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return sorted(_within_quota(list(allowed)), key=_position)


def _within_quota(cores: list[int]) -> list[int]:
    """Returns as many cores as the container's CPU quota allows. More threads would be throttled mid-step.

    It takes the idlest cores, so that the containers of one host do not all pin themselves to the first ones.
    """
    if cpu_limit() >= len(cores):
        return cores
    busy = dict(enumerate(psutil.cpu_percent(_SAMPLE_SECONDS, percpu=True)))
    random.shuffle(cores)
    return sorted(cores, key=lambda core: busy.get(core, 0))[: max(1, round(cpu_limit()))]


def visible_gpus(installed: list[str], environment: Mapping[str, str]) -> list[str]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES lists. As in CUDA, the first invalid entry ends the list."""
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(index) for index in range(len(installed))]
    visible = []
    for name in (entry.strip() for entry in listed.split(",")):
        by_index = name.isdecimal() and int(name) < len(installed)
        by_uuid = name.startswith("GPU-") and any(uuid.startswith(name) for uuid in installed)
        if not (by_index or by_uuid or (installed and name.startswith("MIG-"))):
            break
        visible.append(name)
    return visible


def _installed_gpus() -> list[str]:
    """Returns the UUIDs of the GPUs, or none if they are hidden or torch cannot use them.

    It warns or raises if a GPU is present but unusable, so that no host becomes a CPU server unnoticed.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    has_card, remedy = any(_DEVICES.glob("nvidia[0-9]*")), "set CUDA_VISIBLE_DEVICES= to serve on the CPU"
    if importlib.metadata.version("torch").endswith("+cpu"):
        if has_card:
            log.warning(
                "this machine has a GPU, but torch is its CPU build: install a CUDA build, or %s", remedy
            )
        return []
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError) as error:
        said = error.stdout + error.stderr if isinstance(error, subprocess.CalledProcessError) else ""
        cause = " ".join(said.split()) or str(error)
        if has_card:
            raise DisaggError(
                f"this machine has a GPU, but nvidia-smi failed ({cause}): mend that, or {remedy}"
            ) from None
        if not isinstance(error, FileNotFoundError):
            log.warning("serving on the CPU, since nvidia-smi failed: %s", cause)
        return []


def _position(cpu: int) -> tuple[int, ...]:
    """Returns (socket, core, cpu), a sort key that puts the hyperthreads of one core side by side."""
    folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        return (*(int((folder / name).read_text()) for name in ("physical_package_id", "core_id")), cpu)
    except (OSError, ValueError):
        return (0, cpu, cpu)
