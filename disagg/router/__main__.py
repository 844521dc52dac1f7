"""The router as a child process. Its parent ends it, once the front ends have finished."""

import gc
import signal

from disagg import process
from disagg.router.loop import RouterLoop
from disagg.settings.specs import RouterSpec


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a service manager sends these to every process
        signal.signal(number, signal.SIG_IGN)
    parent, start = process.meet_parent(process.Start[RouterSpec], lambda _: "router")
    gc.freeze()
    process.run_for(parent, lambda _: RouterLoop(start.spec).run(start.descriptor))


main()
