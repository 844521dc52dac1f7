"""gpt-oss's answers: their parser, their grammar, and the chats that its template can show."""

import json
import random

import jsonschema
import pytest
import tokenizers

from disagg.text import Tokenizer
from disagg.text.answer import AnswerForm
from disagg.text.formats import end_ids, marker_ids
from disagg.text.formats.harmony import CHANNELS, HarmonyCalls
from tests.disagg.text.properties import Model, _parsed
from tests.disagg.text.test_parsers import TOOLS, stream
from tests.disagg.text.writers import harmony
from tests.schemas import record

NEXT = "<|end|><|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (
    f"<|channel|>{each}<|message|>" for each in ("analysis", "commentary", "final")
)
THOUGHT, CALL = f"{ANALYSIS}Hm.{NEXT}", harmony(count=1)
STRICT = {"f": TOOLS["f"]._replace(strict=True)}
PIECES = [NEXT, ANALYSIS, COMMENTARY, FINAL, CALL, *HarmonyCalls.tags, " to=functions.f", "{", "}", "a", " "]


def form_of(tools=TOOLS, thinking="optional", **more):
    parser = HarmonyCalls if tools else None
    return AnswerForm(thinking, True, parser, tools, parallel=False, reasoning=CHANNELS, **more)


def read(text, form, reason="stop"):
    answer = _parsed(text, form, random.Random(0), reason)
    return (
        answer.reasoning,
        answer.content,
        [(call.name, json.loads(call.arguments)) for call in answer.calls],
    )


@pytest.mark.parametrize("tools", [TOOLS, {}], ids=["tools", "no tools"])
@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"{THOUGHT}{FINAL} Yes.\n", "Hm.", " Yes.\n"),
        (f"{FINAL}Yes.", "", "Yes."),
        (f"{THOUGHT}{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}", "Hm.\nHm.", "{}"),
        (f"{COMMENTARY}Wait.{NEXT}{THOUGHT}{FINAL}Yes.", "Hm.", "Wait.\nYes."),
        (f"{ANALYSIS}Hm.{FINAL}Yes.", "Hm.", "Yes."),
        ("<|channel|>analysis to=python code<|message|>print(1)", "print(1)", ""),
        ("No header, to=be sure.", "", "No header, to=be sure."),
        (f"{THOUGHT}<|channel|>Yes.", "Hm.", "Yes."),
    ],
)
def test_a_channel_decides_what_a_message_is(tools, text, reasoning, content):
    assert read(text, form_of(tools)) == (reasoning, content, [])


@pytest.mark.parametrize("before", ["", THOUGHT])
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        " to=functions.f<|channel|>commentary json",
        "<|channel|>analysis to=functions.f code",
        "<|channel|>commentary to=functions.f<|channel|>commentary",
        "<|channel|>commentary to=f",
    ],
)
def test_a_recipient_makes_a_call(before, header):
    found = read(f'{before}{header}<|message|>{{"text": "<|end|>"}}', form_of())
    assert found == ("Hm." * bool(before), "", [("f", {"text": "<|end|>"})])


def test_a_call_that_is_not_parsed_is_content():
    assert read(THOUGHT + CALL, form_of({})) == ("Hm.", '{"count": 1}', [])
    assert read(CALL.replace("1}", "1]]"), form_of())[1:] == ('{"count": 1]]', [])


def test_an_answer_that_is_cut_off_shows_no_header_and_no_call():
    for end in range(len(THOUGHT), len(THOUGHT + CALL)):
        if not (THOUGHT + CALL)[:end].endswith(tuple("<|channel|>"[:size] for size in range(1, 11))):
            assert read((THOUGHT + CALL)[:end], form_of(), "length") == ("Hm.", "", [])


def test_stop_strings_count_only_in_the_content():
    answer, _ = stream(list(f"{ANALYSIS}a final{NEXT}{FINAL}The final word"), form_of(), stop="final")
    assert answer.reasoning == "a final"
    assert answer.content == "The "


def test_any_jumble_is_parsed_alike_however_it_is_split():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(PIECES, k=rng.randrange(8)))
        answer = _parsed(text, form_of(rng.choice([TOOLS, {}])), rng, rng.choice(["stop", "length"]))
        assert all(isinstance(json.loads(call.arguments), dict) for call in answer.calls), text


@pytest.mark.parametrize(
    ("fields", "schema", "allowed"),
    [
        ({"tools": STRICT}, None, {"text", "json", "call", "preamble"}),
        ({"tools": STRICT, "must_call": True}, None, {"call"}),
        ({"tools": STRICT}, record(a={"type": "string"}), {"json", "call"}),
        ({"tools": {}}, record(a={"type": "string"}), {"json"}),
    ],
)
def test_a_grammar_allows_what_was_asked_for(fields, schema, allowed):
    answers = {
        "text": f"{FINAL}Yes.",
        "json": f'{FINAL}{{"a": "<end>"}}',
        "call": CALL,
        "preamble": f"{COMMENTARY}Wait.{NEXT}{CALL}",
        "invalid": harmony(count="many"),
    }
    model, rng = Model(form_of(**fields), schema), random.Random(0)
    for before in ("", THOUGHT):
        assert {name for name, text in answers.items() if model.accepts(before + text)} == allowed
    for text in filter(None, (model.babble(rng, [*PIECES, '"']) for _ in range(10))):
        answer = model.read(text)
        assert answer.calls == answer.begun, text
        assert answer.calls or "must_call" not in fields, text
        if schema and not answer.calls:
            jsonschema.validate(json.loads(answer.content), schema)


def test_a_message_that_the_prompt_began_is_continued():
    thinking = CHANNELS.thinking_after(f"<|start|>assistant{THOUGHT}{FINAL}It is")
    assert read(" so.", form_of(thinking=thinking)) == ("", " so.", [])
    assert Model(form_of(STRICT, thinking)).accepts(f" so.{NEXT}{CALL}")


def test_each_call_of_a_history_is_followed_by_its_result():
    calls = [{"id": name, "function": {"name": name}} for name in "ab"]
    blank = {"reasoning": None, "tool_calls": None}
    chat = [
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        *({"role": "tool", "content": name, "tool_call_id": name, **blank} for name in "ba"),
    ]
    HarmonyCalls.fit_chat(chat, {}, "")
    assert [each["tool_calls"] or each["content"] for each in chat] == [calls[:1], "a", calls[1:], "b"]
    assert chat[0]["thinking"] == "Hm.\n\nWait."
    assert chat[0]["content"] == ""


@pytest.mark.parametrize(
    ("variables", "effort"),
    [
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning_effort": "medium"}, "medium"),
        ({"reasoning_effort": "high", "enable_thinking": False}, "low"),
        ({"enable_thinking": True}, None),
    ],
)
def test_an_effort_becomes_one_that_the_model_knows(variables, effort):
    HarmonyCalls.fit_chat([], variables, "")
    assert variables.get("reasoning_effort") == effort


def test_its_tokens_are_special_only_in_its_own_vocabulary():
    def with_tokens(*tokens):
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.add_special_tokens(list(tokens))
        return Tokenizer(backend)

    own, other = with_tokens("<|end|>", "<|call|>", "<|channel|>"), with_tokens("<|end|>", "<|call|>")
    assert marker_ids(own) == {0, 2}
    assert end_ids(own) == [1]
    assert not marker_ids(other)
    assert not end_ids(other)
