import contextlib
import copy
import functools
import threading
from pathlib import Path

import pytest

from disagg.checkpoint import identity
from disagg.checkpoint.hub import resolve
from disagg.text import Tokenizer
from tests.disagg.api.served import Served
from tests.disagg.api.shared_sandboxes import SharedServers


@pytest.fixture(scope="package")
def fork_servers():
    with contextlib.closing(SharedServers()) as servers:
        yield servers


@pytest.fixture(scope="module", autouse=True)
def shared_sandboxes(request, fork_servers):
    """In a module with the marker `real_start`, each sandbox starts its own fork server."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("real_start"):
            patch.setattr("disagg.sandbox.lanes.ForkServer", fork_servers.borrow)
        yield


def once_for_each_state(read):
    """Returns `read(folder, ...)`, which reads again only if one of the folder's files has changed."""
    cached = functools.lru_cache(8)(lambda _, *arguments, **options: read(*arguments, **options))

    def read_once(folder, *arguments, **options):
        state = frozenset((path, path.stat().st_ctime_ns) for path in Path(folder).rglob("*"))
        return copy.copy(cached(state, folder, *arguments, **options))

    return read_once


@pytest.fixture(scope="package", autouse=True)
def tokenizers_read_once():
    """Each server would parse SmolLM2's tokenizer three times, which takes longer than most tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tokenizer, "load", once_for_each_state(Tokenizer.load))
        patch.setattr(identity, "_hash_tokenizer", once_for_each_state(identity._hash_tokenizer))
        yield


@pytest.fixture(scope="session")
def tokenizer(smollm):
    return Tokenizer.load(smollm)


@pytest.fixture
def serve(smollm):
    """serve(**options) starts a server of its own."""
    started = []

    def start(**options):
        started.append(Served(resolve(str(smollm)), **options))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def hold():
    """hold(server, count) stops its worker before that token, until the result is set or the test ends."""
    release = threading.Event()

    def hold(server, position):
        server.worker.before_token = lambda count: count == position and release.wait()
        return release

    yield hold
    release.set()
