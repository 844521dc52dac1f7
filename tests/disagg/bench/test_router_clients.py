"""The clients of `disagg bench router`, on a real front end with a scripted worker."""

import asyncio
from typing import get_args

import pytest

from disagg.bench.router_clients import CHAT_TEMPLATE, Api, request_for, send_all
from disagg.errors import DisaggError
from disagg.text.formats.hermes import HermesCalls
from tests.disagg.api.conftest import serve  # noqa: F401
from tests.disagg.api.served import lose_the_worker_at


def tokens_from(server, api, max_tokens=20):
    return asyncio.run(send_all(server.url, 2, [request_for(api, 1000, max_tokens) for _ in range(3)]))


def test_each_apis_tokens_are_counted_and_chats_are_parsed(serve):  # noqa: F811
    server = serve(chat_template=CHAT_TEMPLATE, reasoning_parser="auto")
    assert [tokens_from(server, api) for api in get_args(Api)] == [60] * 4
    for chat in server.submitted[3:]:
        assert chat.form.parser is HermesCalls
        assert chat.form.split_reasoning
        assert chat.form.thinking != "none"


def test_a_refusal_fails_the_run(serve):  # noqa: F811
    with pytest.raises(DisaggError, match="max_tokens is too large"):
        tokens_from(serve(), "completions", 5000)


@pytest.mark.parametrize("api", get_args(Api))
def test_a_stream_that_breaks_off_fails_the_run(serve, api):  # noqa: F811
    server = serve(chat_template=CHAT_TEMPLATE, worker_wait=0)
    lose_the_worker_at(server, 5)
    with pytest.raises(DisaggError, match="no worker"):
        tokens_from(server, api)
