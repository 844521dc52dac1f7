"""Watches and caps the memory of a server's processes, so that a bug cannot exhaust the machine's."""

import contextlib
import resource

import psutil

from disagg.bench.spawn import private_bytes

_PROCESS_CAP = 2 << 30  # the bytes that a process may add to what it has when the server is ready
_TOTAL_CAP = 4 << 30  # the bytes by which all processes together may grow


def cap(process: psutil.Process) -> None:
    """Limits a process's data segment. The children that it starts later inherit the limit."""
    soft, hard = process.rlimit(resource.RLIMIT_DATA)
    limit = process.memory_info().data + _PROCESS_CAP
    process.rlimit(
        resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard)
    )


class Growth:
    """Tracks the max growth in memory of any descendant of `root`. A new process grows from zero."""

    def __init__(self, root: psutil.Process) -> None:
        self._root = root
        self._before = self._sizes()
        self.max_bytes = 0  # the most that any one process's private memory has grown

    def _sizes(self) -> dict[psutil.Process, int]:
        sizes = {}
        for process in self._root.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes[process] = private_bytes(process)
        return sizes

    def sample(self) -> None:
        """Measures every process. If their total growth exceeds the cap, kills the server and raises."""
        grown = [size - self._before.get(process, 0) for process, size in self._sizes().items()]
        self.max_bytes = max([self.max_bytes, *grown])
        if sum(grown) > _TOTAL_CAP:
            self._root.kill()
            raise MemoryError(f"the server's processes grew by {sum(grown) / 1e6:.0f} MB together")
