import pytest

from disagg.text import Tokenizer
from tests.disagg.api.fake import FakeRouter, Served


@pytest.fixture(scope="session")
def tokenizer(smollm):
    return Tokenizer.load(smollm)


@pytest.fixture
def serve(tokenizer):
    """serve(**options) starts a server on a fake router of its own."""
    started = []

    def start(**options):
        started.append(Served(FakeRouter(tokenizer), **options))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def server(serve):
    return serve()
