"""Grammars, templates and parsed bodies cost what a client chooses. None of them may hurt another client."""

import asyncio
import contextlib
import json
import sys
from types import SimpleNamespace

import pytest

from disagg.api import charges, intake
from disagg.api.batch import answer_all
from disagg.checkpoint.hub import resolve
from disagg.errors import OverloadedError
from tests.disagg.api.served import Served, until

pytestmark = pytest.mark.real_start

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
# The client's variables choose this template's time and memory.
TEMPLATE = (
    "{% for _ in range(rounds | default(0)) %}{% for _ in range(rounds) %}{% endfor %}{% endfor %}"
    "{{ ' ' * (width | default(0)) }}"
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{{ messages[0].content }}"
)


@pytest.fixture(scope="module")
def shared(smollm):
    with contextlib.closing(
        Served(resolve(str(smollm)), chat_template=TEMPLATE, tool_call_parser="qwen3_xml")
    ) as server:
        yield server


@pytest.fixture
def server(shared):
    """After each test nothing is held or at work, and the worker is still there."""
    shared.worker.before_token = lambda count: None
    yield shared
    shared.until_nothing_is_held()
    until(lambda: not any(map(at_work, sandboxes(shared))))
    until(lambda: shared.http.app.intake.charges.held == 0)
    until(lambda: shared.http.app.intake.charges.unprepared == 0)
    assert shared.frontend.healthy


def sandboxes(server):
    return (
        server.frontend.grammars.sandbox,
        server.frontend.renderer.sandbox,
        server.worker.constraints.sandbox,
    )


def at_work(sandbox):
    return sum(len(lane.waiting) + len(lane.running) for lane in sandbox._lanes)


def say(server, text):
    server.worker.answer = server.frontend.tokenizer.encode(text)


def under(grammar, **fields):
    return {"prompt": "a", "structured_outputs": {"grammar": grammar}, **fields}


def assert_a_new_schema_is_served(server, word, other):
    body = {"prompt": "a", "max_tokens": 1, "structured_outputs": {"choice": [word, other]}}
    status, answer = server.ask(COMPLETE, body)
    assert status == 200, answer
    assert answer["choices"][0]["text"] == word


def test_a_mask_that_takes_gigabytes_fails_alone(server):
    say(server, "x")
    with contextlib.closing(server.send(COMPLETE, under("start: /x+/", max_tokens=60))) as bystander:
        status, answer = server.ask(COMPLETE, under('start: ("x"|"y") L{100000}\nL: /a{10000}/'))
        assert json.load(bystander.getresponse())["choices"][0]["text"] == "x" * 60
    assert status == 400
    assert "its grammar failed: it is too" in answer["error"]["message"]


def test_slow_grammars_keep_nobody_waiting_and_end_when_their_clients_leave(server):
    say(server, "x")
    sandbox = server.frontend.grammars.sandbox
    with contextlib.ExitStack() as stack:
        for number in range(40):
            body = under(f'start: "{number}" | T\nT: /{"a?" * 15_000}/')
            stack.enter_context(contextlib.closing(server.send(COMPLETE, body)))
        until(lambda: at_work(sandbox) >= 30)
        assert_a_new_schema_is_served(server, "x", "slow")
        jobs = list(sandbox._jobs)
        assert len(jobs) >= 20
    until(lambda: all(job.future.done() for job in jobs))
    assert sum(job.future.cancelled() for job in jobs) >= 15


def test_an_ambiguous_grammar_with_many_samples_takes_turns_and_ends_with_its_client(server):
    say(server, "x")
    body = under("start: a\na: a a | /[a-z ]/", n=128, max_tokens=2000)
    with contextlib.closing(server.send(COMPLETE, body)):
        until(lambda: at_work(server.worker.constraints.sandbox) > 64)
        assert_a_new_schema_is_served(server, "x", "ambiguous")
        assert server.live


def test_tools_whose_references_multiply_keep_no_large_body_waiting(server):
    parameters = {
        "properties": {f"p{number}": {"$ref": "#/$defs/any"} for number in range(300)},
        "$defs": {
            "any": {"anyOf": [{"$ref": "#/$defs/name"}] * 120},
            "name": {"enum": [f"n{number}" for number in range(2500)]},
        },
    }
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    body = {"messages": HI, "tools": [tool], "tool_choice": "required", "max_tokens": 1}
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(contextlib.closing(server.send(CHAT, body))) for _ in range(4)]
        assert server.ask(COMPLETE, json.dumps({"prompt": "a"}) + " " * 4096)[0] == 200
        first = connections[0].getresponse()
        assert first.status == 200 or "schema" in json.load(first)["error"]["message"]


@pytest.mark.parametrize(
    ("path", "variables", "cause"),
    [(CHAT, {"rounds": 99_999}, "too complex"), ("/tokenize", {"width": 1 << 32}, "too large")],
)
def test_a_template_that_a_client_makes_costly_is_refused(server, path, variables, cause):
    status, answer = server.ask(path, {"messages": HI, "chat_template_kwargs": variables})
    assert status == 400
    assert f"the chat template cannot render this chat: it is {cause}" in answer["error"]["message"]


def test_a_body_of_too_many_objects_is_refused_unparsed(server):
    variables = {"quote": '\\"', "backslash": "\\", "unused": [{}, []] * 140_000}
    status, answer = server.ask(CHAT, {"messages": HI, "chat_template_kwargs": variables})
    assert status == 413
    assert "262,144 JSON objects and arrays" in answer["error"]["message"]


def test_brackets_in_a_text_are_no_objects(server):
    variables = {"unused": '{"a\\": [' * 200_000}
    assert server.ask(CHAT, {"messages": HI, "chat_template_kwargs": variables, "max_tokens": 1})[0] == 200


def test_parsing_rests_in_proportion_to_the_last_body(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100.0, thread_time=iter([0, 0.25, 1, 1.001, 2, 2]).__next__)
    rests = []
    monkeypatch.setattr(intake, "time", SimpleNamespace(sleep=rests.append, **vars(clock)))
    share = intake.ParsingShare()
    for _ in range(3):
        with share.taken():
            pass
    assert rests == pytest.approx([0, 0.5, 0.002])


MANY = [{"a": []}] * 50_000


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": HI, "chat_template_kwargs": {"unused": MANY}}),
        (CHAT, {"messages": [{**HI[0], "unused": MANY}]}),
        ("/v1/responses", {"input": "Hi", "chat_template_kwargs": {"unused": MANY}}),
        (COMPLETE, {"prompt": [1000] * 100_000, "truncate_prompt_tokens": 4, "max_tokens": 2000}),
    ],
    ids=["variables", "message", "responses", "prompt"],
)
def test_a_running_request_holds_nothing_that_only_its_prompt_needed(server, hold, path, fields):
    assert server.ask(CHAT, {"messages": HI, "max_tokens": 1})[0] == 200
    hold(server, 2)
    before = sys.getallocatedblocks()
    with contextlib.closing(server.send(path, fields | {"stream": True})) as connection:
        assert connection.getresponse().status == 200
        assert sys.getallocatedblocks() - before < 30_000
        assert server.http.app.intake.charges.held == 0


def test_a_running_request_is_charged_for_the_tools_that_it_keeps(server, hold):
    hold(server, 2)
    tool = {"type": "function", "function": {"name": "f", "parameters": {"examples": MANY[:5000]}}}
    with contextlib.closing(server.send(CHAT, {"messages": HI, "tools": [tool], "stream": True})) as sent:
        assert sent.getresponse().status == 200
        assert server.http.app.intake.charges.held > 5000 * sys.getsizeof(MANY[0])


def test_long_prompts_share_a_budget_that_a_short_one_does_not_need(server, hold, monkeypatch):
    monkeypatch.setattr("disagg.api.intake.BUDGET_BYTES", 5000 * charges.PROMPT_TOKEN_BYTES)
    monkeypatch.setattr("disagg.api.intake.POOLS_OF_PROMPTS", 0)
    release, path, long = hold(server, 2), "/v1/completions", {"prompt": [5] * 2000, "max_tokens": 4}
    with contextlib.closing(server.send(path, long | {"stream": True})) as first:
        assert first.getresponse().status == 200
        assert server.ask(path, long)[0] == 429
        release.set()
        assert server.ask(path, {"prompt": [5] * 10, "max_tokens": 1})[0] == 200
    until(lambda: server.http.app.intake.prompt_charges.held == 0)
    assert server.ask(path, long)[0] == 200


@pytest.mark.parametrize(("room", "statuses"), [(2, {200}), (0, {429})])
def test_a_batch_waits_for_room_unless_there_never_is_any(room, statuses):
    running, results = set(), {}

    async def app(scope, receive, send):
        status = 200 if len(running) < room else 429
        if status == 200:
            running.add(send)
            await asyncio.sleep(0)
            running.remove(send)
        await send({"status": status, "headers": [(b"x-request-id", b"")]})
        await send({"body": b'{"error": {"type": "full", "message": "full"}}'})

    records = {line: {"custom_id": line, "url": CHAT, "body": {}} for line in range(9)}
    asyncio.run(answer_all(app, records, results.__setitem__))
    assert results.keys() == records.keys()
    assert {result["response"]["status_code"] for result in results.values()} == statuses


def test_large_bodies_wait_for_room_and_leave_some_for_smaller_ones():
    async def run():
        room, large = charges.Charges(), charges.BUDGET_BYTES * 2 // 5
        first, second, medium = (charges.Charge(room) for _ in range(3))
        assert room.admit(first, large).done()
        waiting = room.admit(second, large)
        assert not waiting.done()
        assert room.admit(medium, 1 << 20).done()
        with pytest.raises(OverloadedError):
            medium.keep(large)
        first.keep(0)
        assert waiting.done()
        assert room.held == large + (1 << 20)

    asyncio.run(run())
