"""A tool loop in Kimi's and LFM2's formats, through the three APIs, with their makers' clients."""

import json
import re
import shutil

import anthropic
import openai
import pytest
import tokenizers

from disagg.checkpoint.hub import resolve
from disagg.text.formats import MARKERS
from tests import templates
from tests.disagg.api.served import Served
from tests.disagg.api.test_agents import BOTH, HI, SCHEMA, WEATHER, connect, prompt, say

ARGUMENTS = [{"city": "São Paulo", "days": 3}, {"city": "Oslo", "days": 1}]
# The numbers are not those that counting the history's calls would give.
KIMI = "".join(
    f"<|tool_call_begin|>functions.weather:{number}<|tool_call_argument_begin|>"
    f"{json.dumps(arguments, ensure_ascii=False)}<|tool_call_end|>"
    for number, arguments in zip((4, 5), ARGUMENTS, strict=True)
)
LFM2 = "<|tool_call_start|>[weather(city='São Paulo', days=3), weather(city='Oslo', days=1)]<|tool_call_end|>"
THOUGHT = "<think>I should look.</think>"
MODELS = {
    "kimi": (templates.KIMI, f"{THOUGHT}Wait.<|tool_calls_section_begin|>{KIMI}<|tool_calls_section_end|>"),
    "lfm2": (templates.LFM2, f"Wait.{LFM2}"),
    "lfm2.5": (templates.LFM2_5, f"{THOUGHT}Wait.{LFM2}"),
}


@pytest.fixture(scope="module")
def special_tags(smollm, tmp_path_factory):
    """SmolLM2's files, with each tag as a special token in place of one of the last merges."""
    folder = tmp_path_factory.mktemp("model")
    for name in ("config.json", "tokenizer_config.json"):
        shutil.copy(smollm / name, folder)
    content = json.loads((smollm / "tokenizer.json").read_text())
    del content["model"]["merges"][-len(MARKERS) :]
    content["model"]["vocab"] = dict(list(content["model"]["vocab"].items())[: -len(MARKERS)])
    backend = tokenizers.Tokenizer.from_str(json.dumps(content))
    backend.add_special_tokens(list(MARKERS))
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module", params=MODELS)
def model(request, special_tags):
    template, answer = MODELS[request.param]
    server = Served(resolve(str(special_tags)), chat_template=template, reasoning_parser="auto")
    say(server, answer)
    yield server, answer
    server.close()


def chat_loop(server, stream, strict):
    def ask(messages):
        tools = [{"type": "function", "function": WEATHER | {"strict": strict}}]
        fields = {"model": "tiny", "messages": messages, "tools": tools}
        if not stream:
            return client.chat.completions.create(**fields).choices[0].message
        with client.chat.completions.stream(**fields) as events:
            return events.until_done().current_completion_snapshot.choices[0].message

    with connect(openai, server) as client:
        message = ask(HI)
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "25 C"} for call in message.tool_calls
        ]
        ask([*HI, message.model_dump(exclude_none=True), *results])
    return {call.id: json.loads(call.function.arguments) for call in message.tool_calls}


def responses_loop(server, stream, strict):
    def ask(items):
        fields = {
            "model": "tiny",
            "input": items,
            "tools": [{"type": "function", "strict": strict, **WEATHER}],
        }
        if not stream:
            return client.responses.create(**fields).output
        with client.responses.stream(**fields) as events:
            return events.get_final_response().output

    with connect(openai, server) as client:
        output = ask(HI)
        calls = [item for item in output if item.type == "function_call"]
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "25 C"} for call in calls
        ]
        ask([*HI, *(item.model_dump(exclude_none=True, warnings=False) for item in output), *results])
    return {call.call_id: json.loads(call.arguments) for call in calls}


def messages_loop(server, stream, strict):
    def ask(messages):
        tools = [{"name": "weather", "input_schema": SCHEMA, "strict": strict}]
        fields = {"model": "tiny", "max_tokens": 200, "messages": messages, "tools": tools}
        if not stream:
            return client.messages.create(**fields).content
        with client.messages.stream(**fields) as events:
            return events.get_final_message().content

    with connect(anthropic, server) as client:
        blocks = ask(HI)
        calls = [block for block in blocks if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "25 C"} for call in calls]
        ask([*HI, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}])
    return {call.id: call.input for call in calls}


@BOTH
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("loop", [chat_loop, responses_loop, messages_loop])
def test_the_next_prompt_has_the_turn_as_the_model_wrote_it(model, loop, strict, stream):
    server, answer = model
    calls = loop(server, stream, strict)
    assert list(calls.values()) == ARGUMENTS
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,40}", each) for each in calls)
    assert bool(server.submitted[-1].grammar) == strict
    assert f"{answer}<|im_end|>" in prompt(server)
    assert re.findall(r"Return of (\S+)\n25 C", prompt(server)) == re.findall(
        r"functions\.weather:\d", answer
    )


@pytest.mark.parametrize("model", ["kimi"], indirect=True)
def test_kimi_is_shown_its_tools_with_sorted_keys(model):
    chat_loop(model[0], stream=False, strict=False)
    assert json.dumps([{"type": "function", "function": WEATHER}], sort_keys=True) in prompt(model[0])


@pytest.mark.parametrize(
    ("shown", "reasoning", "content"),
    [
        ("message.content.split('</think>')[-1]", "I should look.", "Hello."),
        ("message.content", None, f"{THOUGHT}Hello."),
    ],
)
def test_a_closing_tag_in_its_template_shows_that_a_model_may_reason(serve, shown, reasoning, content):
    server = serve(chat_template=templates.LFM2.replace("message.content", shown), reasoning_parser="auto")
    say(server, f"{THOUGHT}Hello.")
    with connect(openai, server) as client:
        message = client.chat.completions.create(model="tiny", messages=HI).choices[0].message
    assert message.content == content
    assert getattr(message, "reasoning", None) == reasoning
