"""The memory and processor time that this process may use: its container's, or else the host's."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

PROC = Path("/proc/self")
_PAGE_CACHE = ("active_file", "inactive_file")  # in memory.stat; cgroup v1 has them after "total_" too


def memory_limit() -> int:
    """Returns the bytes of memory that this process may use."""
    limits = [*_read("memory", "memory.max"), *_read("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def memory_available() -> int:
    """Returns the bytes of memory that this process could still take. The page cache counts as free."""
    room = [psutil.virtual_memory().available]
    for folder in _groups("memory"):
        for names in ("max", "current"), ("limit_in_bytes", "usage_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = (counts.get(f"total_{kind}", counts.get(kind, 0)) for kind in _PAGE_CACHE)
                room.append(limit - used + sum(map(int, cached)))
    return min(room)


def cpu_limit() -> float:
    """Returns this process's CPU quota in cores, or infinity if it has none."""
    quotas = [*_read("cpu", "cpu.max"), *_read("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((quota / period for quota, period in quotas if quota > 0), default=math.inf)


def _read(controller: str, *names: str) -> Iterator[list[int]]:
    """Yields the numbers in these files, for each cgroup that has them.

    A cgroup whose file says "max" sets no limit, and is skipped.
    """
    for folder in _groups(controller):
        with contextlib.suppress(OSError, ValueError):
            yield [int(word) for name in names for word in (folder / name).read_text().split()]


def _groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of its visible ancestors, under cgroup v1 and v2."""
    try:
        memberships = [line.split(":", 2) for line in (PROC / "cgroup").read_text().splitlines()]
        mounts = [line.split(" ") for line in (PROC / "mountinfo").read_text().splitlines()]
    except OSError:
        return
    paths = {name: path for _, names, path in memberships for name in names.split(",")}
    for _, _, _, root, point, *_, kind, _, options in mounts:
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            own = PurePosixPath(paths.get(controller if kind == "cgroup" else "", "/"))
            # A container is often shown only its own group, mounted as if it were the whole tree.
            root = _unescape(root)
            inner = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (Path(_unescape(point), part) for part in (inner, *inner.parents))


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
