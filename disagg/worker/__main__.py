"""The entry point of a worker's or a rank's child process. It pins its cores before it imports torch."""

from collections.abc import Callable

from disagg import process
from disagg.settings.specs import WorkerSpec
from disagg.worker import affinity


def main() -> None:
    parent, start = process.meet_parent(process.Start[WorkerSpec], lambda spec: spec.id)
    affinity.pin(affinity.rank_cores(start.spec, start.rank))
    if start.rank:
        with process.importing():
            from disagg.worker.followers import follow

        follow(start, parent)

    def work(fail: Callable[[str], None]) -> None:
        with process.importing():
            from disagg.worker.worker import serve

        serve(start.spec, fail)

    process.run_for(parent, work)


main()
