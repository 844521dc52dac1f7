"""Watches the memory of every process of a server, and caps it, so that a fault cannot take the machine."""

import contextlib
import resource

import psutil

from disagg.bench.spawn import private_bytes

_PROCESS_CAP = 2 << 30  # beyond what a process has when the server is ready
_TOTAL_CAP = 4 << 30  # on the growth of all processes together


def cap(process: psutil.Process) -> None:
    """Limits a process's data. The children that it starts later inherit the limit."""
    soft, hard = process.rlimit(resource.RLIMIT_DATA)
    most = process.memory_info().data + _PROCESS_CAP
    process.rlimit(resource.RLIMIT_DATA, (most if soft == resource.RLIM_INFINITY else min(most, soft), hard))


class Growth:
    """The most that any descendant of `root` has grown. One that starts later grows from nothing."""

    def __init__(self, root: psutil.Process) -> None:
        self._root = root
        self._before = self._sizes()
        self.most = 0  # bytes

    def _sizes(self) -> dict[psutil.Process, int]:
        sizes = {}
        for process in self._root.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes[process] = private_bytes(process)
        return sizes

    def sample(self) -> None:
        """Measures every process. Beyond the total cap, it kills the server and raises."""
        grown = [size - self._before.get(process, 0) for process, size in self._sizes().items()]
        self.most = max([self.most, *grown])
        if sum(grown) > _TOTAL_CAP:
            self._root.kill()
            raise MemoryError(f"the server's processes grew by {sum(grown) / 1e6:.0f} MB together")
