"""`disagg status`, and the client that the commands share."""

import json
import socket

import pytest

from disagg.cli import status
from disagg.client import call
from disagg.errors import DisaggError
from disagg.protocol.messages import Usage


def test_the_table_and_the_json(serve, capsys):
    server = serve(api_key="secret")
    vars(server.dispatcher.counters).update(handoffs=1200, handoff_failures=3)
    server.dispatcher.workers[0].usage = Usage(3, 1, leases=2, running=1)
    status.command(url=server.url, api_key="secret")
    table = capsys.readouterr().out
    assert "decode-0 decode 7 fake fake 1 0 3/524288 1/0 2" in " ".join(table.split())
    assert "1,200 (0 bytes), 3 failed" in table
    status.command(url=f"127.0.0.1:{server.port}/v1/", api_key="secret", as_json=True)
    assert json.loads(capsys.readouterr().out) == server.dispatcher.status()


def test_a_rollout_shows_who_has_which_weights(server, capsys):
    status.command(url=server.url)
    assert "weights    dummy on decode-0\n" in capsys.readouterr().out
    server.dispatcher.membership.end_reading("0123456789abcdef")
    status.command(url=server.url)
    *_, newest, outdated = capsys.readouterr().out.splitlines()
    assert newest == "weights    0123456789ab (newest) on no worker"
    assert outdated == "weights    dummy (outdated) on decode-0"


@pytest.mark.parametrize(("as_json", "expected"), [(False, "500 out, "), (True, '"generated_tokens": 500')])
def test_watching_refreshes_until_ctrl_c(server, capsys, monkeypatch, as_json, expected):
    def sleep(seconds):
        if server.dispatcher.counters.generated_tokens:
            raise KeyboardInterrupt
        server.dispatcher.counters.generated_tokens = 500

    monkeypatch.setattr(status.time, "sleep", sleep)
    status.command(url=server.url, watch=True, as_json=as_json)
    assert expected in capsys.readouterr().out


def test_failures_are_one_line(serve):
    with pytest.raises(DisaggError, match="answered 401: the API key is missing or wrong"):
        call(serve(api_key="secret").url, "/status", None)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(DisaggError, match=r"cannot reach .*refused"):
            call(f"127.0.0.1:{silent.getsockname()[1]}", "/status", None)


def test_a_narrow_terminal_cuts_no_cell_short(serve, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    status.command(url=serve().url)
    table = capsys.readouterr().out
    assert "decode-0" in table
    assert "…" not in table
