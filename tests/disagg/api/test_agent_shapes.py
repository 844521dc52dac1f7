"""Requests shaped as those of coding agents. `make test-agents` runs the real ones."""

import contextlib
import re

import pytest

from disagg.checkpoint.hub import resolve
from tests import templates
from tests.agents import shapes
from tests.agents.programs import call
from tests.disagg.api.served import Served
from tests.disagg.api.test_agents import prompt, say

# How each API's stream says that the answer is a call.
CALLED = {
    "/v1/responses": r'"response.completed".*"function_call"',
    "/v1/messages": r'"stop_reason": ?"tool_use"',
    "/v1/chat/completions": r'"finish_reason": ?"tool_calls"',
}
AGENTS = pytest.mark.parametrize(("path", "shape"), shapes.SHAPES.values(), ids=shapes.SHAPES)


@pytest.fixture(scope="module")
def server(smollm):
    options = {"chat_template": templates.XML, "reasoning_parser": "auto", "served_model_name": shapes.MODEL}
    with contextlib.closing(Served(resolve(str(smollm)), **options)) as served:
        say(served, f"{shapes.THOUGHT}\n</think>\n\n{call('read', **shapes.ARGUMENTS)}")
        yield served


def ask(server, path, body):
    with contextlib.closing(server.send(path, body)) as connection:
        response = connection.getresponse()
        reply = response.read().decode()
    assert response.status == 200, reply
    return reply


@AGENTS
def test_an_agent_gets_its_call(server, path, shape):
    assert re.search(CALLED[path], ask(server, path, shape(0)))


@AGENTS
def test_the_prompt_has_the_whole_history_in_order(server, path, shape):
    ask(server, path, shape(2))
    each_round = [shapes.THOUGHT, shapes.REMARK, "<function=read>", shapes.RESULT]
    expected = [shapes.SYSTEM, shapes.TASK, *each_round, *each_round]
    assert re.findall("|".join(map(re.escape, expected)), prompt(server)) == expected


@AGENTS
def test_each_prompt_continues_the_one_before(server, path, shape):
    earlier = ""
    for rounds in range(3):
        ask(server, path, shape(rounds))
        assert prompt(server).startswith(earlier)
        earlier = prompt(server)


def test_a_deferred_tool_is_defined_where_a_search_finds_it(server):
    ask(server, "/v1/messages", shapes.claude(1))
    before, after = prompt(server).split(shapes.RESULT)
    assert "on demand" not in before
    assert after.count("on demand") == 1
    assert "later_1" not in before + after


def test_a_deferred_tool_is_listed_if_only_a_hosted_search_could_find_it(server):
    body = shapes.claude(0)
    body["tools"].append({"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"})
    ask(server, "/v1/messages", body)
    assert "on demand" in prompt(server)


def test_a_deferred_tool_can_be_called(server):
    body = shapes.claude(0)
    body["tools"][0]["defer_loading"] = True
    assert re.search(CALLED["/v1/messages"], ask(server, "/v1/messages", body))
