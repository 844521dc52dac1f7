"""Starts our processes as forks of a server that has imported torch and our modules, to save the imports.

`client.py` replaces `subprocess.Popen`, and `server.py` is the fork server. A fork is a true child of the
process that asked for it, with that process's environment, descriptors, cores, limits and signals. So
waiting, killing and /proc work as usual. These things differ from a real start:

- Linux ties the fork to its parent's main thread, and not to the thread that asked for it.
- Every module is already imported, and all forks hash strings alike.
- A command or a worker has one more child, its own fork server, which `children` leaves out.
- /proc has the server's command line.

A test to which those matter takes the marker `real_start`. A process also starts the real way if it needs
another network namespace or working folder, or a variable that takes effect before a fork could set it.
"""

import contextlib

import psutil

SERVER_NAME = "fork-server"


def children(pid, recursive=False):
    """Returns a process's children, without the fork servers."""
    found = []
    for child in psutil.Process(pid).children(recursive):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [] if child.name() == SERVER_NAME else [child]
    return found
