"""The entry point of a store that runs as a child process."""

from disagg import process
from disagg.settings.specs import StoreSpec

with process.importing():
    from disagg.store.store import serve

parent, start = process.meet_parent(process.Start[StoreSpec], lambda spec: spec.id)
process.run_for(parent, lambda _: serve(start.spec))
