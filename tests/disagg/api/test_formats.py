"""A tool loop in the formats of several families, through the three APIs, with their makers' clients."""

import contextlib
import itertools
import json
import re
import shutil

import anthropic
import openai
import pytest
import tokenizers

from disagg.checkpoint.hub import resolve
from tests import templates
from tests.disagg.api.served import Served
from tests.disagg.api.test_agents import BOTH, HI, SCHEMA, WEATHER, connect, prompt, say
from tests.disagg.text.writers import SPECIAL_TAGS, gemma4, glm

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
AS_JSON = [json.dumps(each, ensure_ascii=False) for each in ARGUMENTS]
DEEPSEEK = "".join(f"<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{each}<｜tool▁call▁end｜>" for each in AS_JSON)
MISTRAL = "".join(f"[TOOL_CALLS]weather[CALL_ID]Abc12345{n}[ARGS]{each}" for n, each in enumerate(AS_JSON))
ANALYSIS = "<|channel|>analysis<|message|>I should look.<|end|><|start|>assistant"
OTHERS = {
    "gemma4": (
        templates.GEMMA4,
        "<|channel>thought\nI should look.\n<channel|>"
        + "".join(gemma4("weather", **each) for each in ARGUMENTS),
    ),
    "glm": (templates.GLM, f"{THOUGHT}Wait." + "".join(glm("weather", **each) for each in ARGUMENTS)),
    "deepseek": (templates.DEEPSEEK, f"Wait.<｜tool▁calls▁begin｜>{DEEPSEEK}<｜tool▁calls▁end｜>"),
    "mistral": (templates.MISTRAL, f"[THINK]I should look.[/THINK]Wait.{MISTRAL}"),
    "harmony": (
        templates.HARMONY,
        f"{ANALYSIS} to=functions.weather<|channel|>commentary json<|message|>{AS_JSON[0]}",
    ),
}


@pytest.fixture(scope="module")
def special_tags(smollm, tmp_path_factory):
    """SmolLM2's files, with each tag as a special token in place of one of the last merges."""
    folder = tmp_path_factory.mktemp("model")
    for name in ("config.json", "tokenizer_config.json"):
        shutil.copy(smollm / name, folder)
    content = json.loads((smollm / "tokenizer.json").read_text())
    del content["model"]["merges"][-len(SPECIAL_TAGS) :]
    content["model"]["vocab"] = dict(list(content["model"]["vocab"].items())[: -len(SPECIAL_TAGS)])
    backend = tokenizers.Tokenizer.from_str(json.dumps(content))
    backend.add_special_tokens(list(SPECIAL_TAGS))
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module", params=MODELS)
def model(request, special_tags):
    template, answer = (MODELS | OTHERS)[request.param]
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


@pytest.mark.parametrize("model", OTHERS, indirect=True)
def test_each_api_replays_a_turn_of_the_other_formats(model):
    server, answer = model
    for loop, stream in itertools.product([chat_loop, responses_loop, messages_loop], [False, True]):
        calls = loop(server, stream, strict=stream)
        assert list(calls.values()) == ARGUMENTS[: answer.count("weather")]
        assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,40}", each) for each in calls)
        assert f"{answer}<|im_end|>" in prompt(server)


def test_harmony_is_split_with_no_flag_and_no_tools(special_tags):
    server = Served(resolve(str(special_tags)), chat_template=templates.HARMONY)
    say(server, f"{ANALYSIS}<|channel|>final<|message|>Hello.")
    with contextlib.closing(server), connect(openai, server) as client:
        reply = client.chat.completions.create(
            model="tiny", messages=HI, reasoning_effort="max", stop="final"
        )
        assert "Reasoning: high" in prompt(server)
    assert reply.choices[0].message.content == "Hello."
    assert reply.choices[0].message.reasoning == "I should look."


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, "True"),
        ({"thinking": {"type": "disabled"}}, "False"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "False"),
        ({"enable_thinking": False, "chat_template_kwargs": {"thinking": True}}, "True"),
    ],
)
def test_the_switch_for_reasoning_reaches_a_template_that_calls_it_thinking(serve, fields, shown):
    server = serve(chat_template="{{ thinking }}", default_chat_template_kwargs='{"thinking": true}')
    server.ask("/v1/chat/completions", {"messages": HI, "max_tokens": 1, **fields})
    assert prompt(server) == shown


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


def _calls(*ids):
    calls = [{"id": each, "function": {"name": each, "arguments": "{}"}} for each in ids]
    return {"role": "assistant", "tool_calls": calls}


def _result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": call_id.upper()}


def _says(role, content):
    return {"role": role, "content": content}


def _shown(server, messages):
    status, body = server.ask("/v1/chat/completions", {"messages": messages, "max_tokens": 1})
    assert status == 200, body
    return prompt(server)


def test_results_follow_their_calls_in_the_order_of_the_calls(serve):
    server = serve(chat_template="{% for each in messages %}{{ each.content }} {% endfor %}")
    turn = [*HI, _calls("a", "b", "c")]
    assert (
        _shown(server, [*turn, _result("c"), _says("system", "Note"), *map(_result, "ab")])
        == "Hi  A B C Note "
    )
    assert _shown(server, [*turn, *map(_result, "cxa")]) == "Hi  C X A "


# Like Mistral's templates, this counts every message but calls and their results.
ALTERNATING = """{# [TOOL_CALLS] #}{% set counted = namespace(index=0) %}
{% for each in messages if each.role != "system" %}
{{- raise_exception("empty") if each.role == "assistant" and not (each.content or each.tool_calls) -}}
{% if each.role != "tool" and not each.tool_calls %}
{{- raise_exception("roles must alternate") if (each.role == "user") != counted.index is even -}}
{% set counted.index = counted.index + 1 %}
{% endif %}{{ each.content }}|{% endfor %}"""


def test_mistral_takes_the_histories_that_agents_send(serve):
    server, question, answer = serve(chat_template=ALTERNATING), _says("user", "Q"), _says("assistant", "W")
    loop = [*HI, _calls("a"), _result("a")]
    assert _shown(server, [*HI, question]) == "Hi\n\nQ|"
    assert _shown(server, [*HI, _says("assistant", ""), question]) == "Hi\n\nQ|"
    assert _shown(server, [answer, question]) == "|W|Q|"
    assert _shown(server, [*HI, _calls("a"), question]) == "Hi||...|Q|"
    assert _shown(server, [*loop, _says("system", "Note"), question]) == "Hi||A\n\nNote|...|Q|"
    assert _shown(server, [*HI, answer, *loop[1:], answer, question]) == "Hi|W|A|W|Q|"


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        (templates.GEMMA4, "<|channel>thought\nHm.\n<channel|>Hello."),
        (templates.MISTRAL, "[THINK]Hm.[/THINK]Hello."),
    ],
    ids=["gemma4", "mistral"],
)
def test_reasoning_that_stays_in_the_content_keeps_its_tags(special_tags, template, answer):
    with contextlib.closing(Served(resolve(str(special_tags)), chat_template=template)) as server:
        say(server, answer)
        _, reply = server.ask("/v1/chat/completions", {"messages": HI})
    assert reply["choices"][0]["message"]["content"] == answer
