"""The entry point of a sandbox's fork server, which runs as a child process."""

from disagg import process
from disagg.sandbox.inside import serve_forks

parent, start = process.meet_parent(process.Start[bytes], lambda _: "sandbox")
serve_forks(parent, start.spec)
