import io
import json
from pathlib import Path

import pytest

from disagg.cli.batch_results import ResultFile, ResultStream, result_ids
from disagg.errors import DisaggError

RECORDS = {line: {"custom_id": name, "body": {"prompt": name}} for line, name in enumerate("abbc", 1)}
IDS = result_ids(RECORDS, "model")


def result(line, error=None):
    return {"custom_id": RECORDS[line]["custom_id"], "response": {"body": f"é{line}"}, "error": error}


def bodies(text):
    return [json.loads(line)["response"]["body"] for line in text.splitlines()]


@pytest.fixture
def stopped(tmp_path):
    """The file of a run that was stopped while its first request was still running."""
    results = ResultFile(str(path := tmp_path / "out.jsonl"), IDS)
    results.add(4, result(4))
    results.add(2, result(2))
    return path


def finish(path):
    results = ResultFile(str(path), IDS)
    results.tidy()
    for line in results.pending:
        results.add(line, result(line))
    assert len(bodies(path.read_text())) == 4
    results.tidy()
    assert bodies(path.read_text()) == ["é1", "é2", "é3", "é4"]
    return results.pending


def test_a_run_goes_on_from_a_file_cut_at_any_byte(stopped):
    whole = stopped.read_bytes()
    first, second = whole.index(b"\n"), len(whole) - 1
    for length in range(len(whole) + 1):
        stopped.write_bytes(whole[:length])
        expected = [1, 3] if length >= second else [1, 2, 3] if length >= first else [1, 2, 3, 4]
        assert ResultFile(str(stopped), IDS).pending == expected


@pytest.mark.parametrize("tail", ["", '{"id": "batch_req_1', "\0\0\0"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_was_torn_or_saved_again_ends_whole_and_in_order(stopped, encoding, tail):
    stopped.write_text(stopped.read_text() + tail, encoding, newline="\r\n")
    assert finish(stopped) == [1, 3]


def test_a_file_that_cannot_be_replaced_is_written_in_place(stopped, monkeypatch):
    def busy(*_):
        raise OSError("busy")

    monkeypatch.setattr(Path, "replace", busy)
    finish(stopped)
    assert [*stopped.parent.iterdir()] == [stopped]


def test_an_error_is_tried_again(stopped):
    ResultFile(str(stopped), IDS).add(1, result(1, {"code": "unavailable"}))
    assert finish(stopped) == [1, 3]


def test_requests_may_be_added_and_moved(stopped):
    moved = {1: {"custom_id": "new"}, 5: dict(reversed(RECORDS[4].items())), 9: RECORDS[2]}
    assert ResultFile(str(stopped), result_ids(moved, "model")).pending == [1]


@pytest.mark.parametrize(
    ("ids", "tail", "cause"),
    [
        (result_ids(RECORDS | {4: {"custom_id": "c", "body": {}}}, "model"), "", "line 1 .* another request"),
        (result_ids(RECORDS, "other"), "", "line 1 .* another model"),
        (IDS, "my notes", "line 3 .* no batch result"),
    ],
)
def test_what_is_not_this_runs_is_never_overwritten(stopped, ids, tail, cause):
    stopped.write_text(before := stopped.read_text() + tail)
    with pytest.raises(DisaggError, match=cause):
        ResultFile(str(stopped), ids)
    assert stopped.read_text() == before


def test_a_stream_is_in_the_order_of_the_requests():
    results = ResultStream(output := io.StringIO(), IDS)
    for line in (2, 4, 1):
        results.add(line, result(line))
    assert bodies(output.getvalue()) == ["é1", "é2"]
