"""A reply's real bytes are bounded, whatever was estimated for it."""

import pytest

from disagg.api import reply_budget
from disagg.errors import OverloadedError
from tests.disagg.api.served import until

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


def echoing(text, **fields):
    messages = [{"role": "assistant", "content": text}]
    return {"messages": messages, "echo": True, "truncate_prompt_tokens": 8, "max_tokens": 1} | fields


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_counts_with_its_real_size_however_the_prompt_is_cut(serve, stream):
    server = serve(max_reply_bytes=100_000)
    for text in ("word " * 200, "\x01" * 200):  # JSON spells the second with six bytes a character
        status, answer = server.ask(CHAT, echoing(text, n=128, stream=stream))
        assert status == 400
        assert "--max-reply-bytes" in answer["error"]["message"]
    assert server.submitted == []
    status, answer = server.ask(CHAT, echoing("word " * 200, n=64, stream=stream))
    assert status == 200
    messages = (
        [e["choices"][0]["delta"] for e in answer] if stream else [c["message"] for c in answer["choices"]]
    )
    assert messages == [{"role": "assistant", "content": "word " * 200 + "Hello"}] * 64


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_outgrows_its_estimate_fails_at_the_bound(serve, tokenizer, stream):
    server = serve(max_reply_bytes=200_000)
    longest = max(range(49152), key=lambda token: len(tokenizer.piece(token)))
    server.worker.answer = [longest]
    status, answer = server.ask(
        COMPLETE, {"prompt": "a", "max_tokens": 2000, "logprobs": 0, "stream": stream}
    )
    assert status == (200 if stream else 400)
    assert "--max-reply-bytes" in (answer[-1] if stream else answer)["error"]["message"]
    server.until_nothing_is_held()
    until(lambda: server.http.app.replies.held == 0)


def test_a_streams_chunks_are_not_charged_for_what_each_repeats(serve):
    status, events = serve(max_reply_bytes=4000).ask(
        COMPLETE, {"prompt": "a", "max_tokens": 200, "stream": True}
    )
    assert status == 200
    assert events[-1]["choices"][0]["finish_reason"] == "length"


def test_replies_that_are_being_gathered_share_a_budget(serve):
    server = serve(max_reply_bytes=32 << 20)
    budget, large = server.http.app.replies, object()
    budget.hold(large, 64 << 20)
    assert server.ask(COMPLETE, {"prompt": "a"})[0] == 200  # it is within its share
    until(lambda: budget.held == 64 << 20)
    with pytest.raises(OverloadedError):
        budget.hold(large, 1)


def test_a_reply_over_its_share_of_a_spent_budget_gets_a_429(server, monkeypatch):
    monkeypatch.setattr(reply_budget, "_REPLIES_HELD", 0)
    monkeypatch.setattr(reply_budget, "_MIN_HELD_BYTES", 100)
    server.http.app.replies = reply_budget.ReplyBudget(1 << 20)
    assert server.ask(COMPLETE, {"prompt": "a", "max_tokens": 500})[0] == 429
    assert server.ask(COMPLETE, {"prompt": "a", "max_tokens": 500, "stream": True})[0] == 200
