"""`disagg drain` and `disagg role`: changes to a running server's workers."""

import time
from typing import Annotated
from urllib.parse import quote

import typer

from disagg.cli.flags import AdminKey
from disagg.client import DEFAULT_URL, ApiKey, Url, call
from disagg.errors import DisaggError
from disagg.protocol.peers import Role

Worker = Annotated[
    str, typer.Argument(help="A worker's id, as `disagg status` shows it.", show_default=False)
]

_POLL_SECONDS = 0.1


def drain(
    worker: Worker,
    wait: Annotated[bool, typer.Option(help="Return only when the worker has left.")] = True,
    replaced: Annotated[
        bool, typer.Option("--replaced", help="Also wait until a replacement worker has joined.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(min=0, help="With --replaced: the seconds to wait for the replacement.")
    ] = 600,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Move a worker's requests elsewhere, then stop it. `disagg serve` starts a fresh one in its place."""
    key = admin_key or api_key

    def workers() -> dict[tuple[str, str, int], bool]:
        return {(w["id"], w["host"], w["pid"]): w["draining"] for w in call(url, "/status", key)["workers"]}

    before = workers()
    call(url, f"/workers/{quote(worker, safe='')}/drain", key, {})
    while (wait or replaced) and any(each[0] == worker and draining for each, draining in workers().items()):
        time.sleep(_POLL_SECONDS)
    print(f"{worker} {'has left' if wait or replaced else 'is draining'}", flush=True)
    deadline = time.monotonic() + timeout
    while replaced:
        if new := workers().keys() - before.keys():
            print(f"{min(new)[0]} has joined")
            return
        if time.monotonic() > deadline:
            raise DisaggError(f"no worker has joined in the place of {worker} within {timeout:g} s")
        time.sleep(_POLL_SECONDS)


def role(
    worker: Worker,
    role: Annotated[Role, typer.Argument(help="The worker's new role.", show_default=False)],
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Change a worker's role. The change lasts until the worker's process restarts."""
    call(url, f"/workers/{quote(worker, safe='')}/role", admin_key or api_key, {"role": role})
    print(f"{worker} is now a {role} worker")
