"""Real coding agents edit a file through a real server. Only `make test-agents` runs this file."""

import json
import operator
import os
from unittest import mock

import pytest

from tests.agents.programs import AGENTS, INSTALLED
from tests.agents.scripted import make_model, scripted_server
from tests.agents.shapes import SHAPES, fields
from tests.e2e.namespaces import Host

pytestmark = pytest.mark.timeout(600)

TEMPLATE = INSTALLED / "python/trl/chat_templates/qwen3_6.jinja"
BEFORE = 'colour = "grene"\nshape = "rund"\nsize = 3\n'
AFTER = 'colour = "green"\nshape = "round"\nsize = 3\n'


@pytest.fixture(scope="module")
def model(smollm, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), smollm / "tokenizer.json", TEMPLATE.read_text())


@pytest.fixture(scope="module")
def isolation(model, tmp_path_factory):
    """What the tests start has only loopback, and none of the user's environment."""
    env = {"HOME": str(tmp_path_factory.mktemp("home")), "PATH": os.defpath}
    with Host() as host, host.entered(), mock.patch.dict(os.environ, env, clear=True):
        yield


@pytest.fixture(scope="module", params=["strict", "adaptive"])
def policy(request):
    return request.param


@pytest.fixture(scope="module")
def relay(isolation, model, policy, tmp_path_factory):
    with scripted_server(model, policy, tmp_path_factory.mktemp("answers")) as relay:
        yield relay


def script(agent, path):
    """Returns the reasoning and the answer of each turn: three turns for each of two tasks."""
    return [
        ("I have not seen the file yet, so I will read it first.", agent.read(path)),
        (
            "The first line misspells green.",
            "Fixing it.\n\n" + agent.edit(path, 'colour = "grene"', 'colour = "green"'),
        ),
        ("The edit went through, so I can report.", "The colour is fixed."),
        ("The file may have changed, so I will read it again.", f"{agent.read(path)}\n{agent.other}"),
        ("The second line misspells round.", agent.edit(path, 'shape = "rund"', 'shape = "round"')),
        ("Both words are right now.", "The shape is fixed."),
    ]


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_edits_a_file_and_keeps_its_cache(name, policy, relay, tmp_path):
    agent, home, path = AGENTS[name], tmp_path / "home", tmp_path / "project/box.toml"
    path.parent.mkdir()
    path.write_text(BEFORE)
    agent.set_up(home)
    turns = script(agent, path)
    answers = (f"{reasoning}\n</think>\n\n{answer}" for reasoning, answer in turns)
    # A request without tools is on the side, such as one for the conversation's title.
    relay.answer = lambda body: next(answers, "") if body.get("tools") else "A title.\n</think>\n\nSpelling"
    relay.exchanges.clear()
    before = relay.server.settled()

    try:
        first = agent.ask(home, path.parent, "Fix the spelling of the colour in box.toml")
        second = agent.ask(home, path.parent, "Now fix the shape", resume=True)
    finally:
        (tmp_path / "exchanges.json").write_text(
            json.dumps([vars(each) for each in relay.exchanges], indent=1)
        )

    assert [each.reply for each in relay.exchanges if each.status != 200] == []
    assert path.read_text() == AFTER
    assert "The colour is fixed." in first
    assert "The shape is fixed." in second
    main = [each for each in relay.exchanges if each.body.get("tools")]
    assert len(main) == len(turns)
    assert "size = 3" in json.dumps(main[1].body)
    for (reasoning, _), following in zip(turns, main[1:], strict=False):
        assert reasoning in json.dumps(following.body)

    after = relay.server.settled()
    handoffs = after["handoffs"] - before["handoffs"]
    assert after["handoff_failures"] == 0
    assert handoffs >= len(turns) or policy == "adaptive"

    prompts, cached = zip(*(each.usage() for each in main), strict=True)
    hits = list(map(min, prompts, cached[1:]))  # the tokens of each prompt that the next turn found cached
    shares, overall = list(map(operator.truediv, hits, prompts)), sum(hits) / sum(prompts[:-1])
    print(f"Prompts {prompts}, cached {cached}, {handoffs} hand-offs")
    print(f"Of earlier turns, {overall:.1%} were cached:", *(f"{share:.1%}" for share in shares))
    assert min(shares) >= 0.95
    # The third prompt is rewritten for the second task, since the template drops its reasoning. Every other
    # prompt is continued as it is.
    assert min(shares[:2] + shares[3:]) >= 0.99

    _, shape = SHAPES[name]
    assert fields([each.body for each in relay.exchanges]) - fields([shape(0), shape(1)]) == set()
