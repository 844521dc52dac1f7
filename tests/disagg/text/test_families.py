"""What is particular to the formats of Gemma 4, GLM, DeepSeek, MiniMax and Mistral."""

import json
import re

import pytest

from disagg.text.answer import AnswerForm, Tool
from disagg.text.formats import PARSERS, REASONING, parser_for, reasoning_for
from disagg.text.formats.gemma4 import Gemma4Calls
from disagg.text.formats.mistral import MistralCalls
from tests import templates
from tests.disagg.text.properties import Model
from tests.disagg.text.test_parsers import parse, stream
from tests.disagg.text.writers import dsml, gemma4, glm, minimax, xml
from tests.schemas import record

SCHEMA = record(text={"type": "string", "maxLength": 5}, count={"type": "integer"})
VALUES = {"text": "a", "count": 1}
JSON = '{"text": "a", "count": 1}'


@pytest.mark.parametrize(
    ("source", "calls", "reasoning"),
    [
        (templates.HARMONY, "openai", "openai_gptoss"),
        (templates.GEMMA4, "gemma4", "gemma4"),
        (templates.GLM, "glm47", "glm47"),
        (templates.DEEPSEEK, "deepseek_v31", "deepseek_v3"),
        (templates.DEEPSEEK + "```json", "deepseek_v3", "deepseek_v3"),
        ("{% set tag = '｜DSML｜' %}<{{ tag }}function_calls>", "deepseek_v32", "deepseek_v3"),
        (minimax(text="a"), "minimax_m2", "minimax_m2"),
        (templates.MISTRAL, "mistral", "mistral"),
    ],
    ids=range(8),
)
def test_a_template_chooses_its_formats(source, calls, reasoning):
    assert parser_for(source) is PARSERS[calls]
    assert reasoning_for(source, "auto", PARSERS[calls]) == REASONING[reasoning]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mistral", f'[TOOL_CALLS] [{{"name": "f", "arguments": {JSON}, "id": "abcDEF123"}}]'),
        ("mistral", f'[TOOL_CALLS][{{"name": "f", "arguments": {JSON}}}]'),
        ("mistral", f"[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]{JSON}"),
        ("glm45", "\n" + re.sub("(?=<arg_|</tool)", "\n", glm(text='"a"', count=1))),
        ("gemma4", gemma4(**VALUES)),
        ("gemma4", '<|tool_call>call:f{text: "a", count: 1}<tool_call|>'),
    ],
)
def test_each_version_is_allowed_and_read(name, text):
    parser = PARSERS[name]
    form = AnswerForm("none", True, parser, {"f": Tool(SCHEMA, True)}, True, reasoning=REASONING[name])
    model = Model(form)
    assert model.accepts(text)
    assert not model.accepts(re.sub(r'(?<=[>"])a(?=[<"])', "abcdef", text))
    assert [call.arguments for call in model.read(text).calls] == [JSON]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('a:<|"|>"x",\\n}<|"|>,b:[[],{c:null}],d:-1.5', {"a": '"x",\\n}', "b": [[], {"c": None}], "d": -1.5}),
        (' my key : true , <|"|>a:b<|"|>:None, ', {"my key": True, "a:b": None}),
    ],
)
def test_gemma_reads_its_notation(written, arguments):
    assert parse(f"<|tool_call>call:a.b-c{{{written}}}<tool_call|>", Gemma4Calls)[2] == [("a.b-c", arguments)]


@pytest.mark.parametrize("written", ["a:b", "a", "a:[1}", "a:1 2", "a:,"])
def test_gemma_returns_what_is_no_value_as_content(written):
    text = f"<|tool_call>call:f{{{written}}}<tool_call|>"
    assert parse(text, Gemma4Calls)[1:3] == (text, [])


@pytest.mark.parametrize(("name", "write"), [("glm47", glm), ("minimax_m2", minimax)])
def test_the_schema_gives_a_bare_value_its_type(name, write):
    [(_, found)] = parse(write(text="7", count="7", note="null", names='["a"]'), PARSERS[name])[2]
    assert found == {"text": "7", "count": 7, "note": None, "names": ["a"]}


@pytest.mark.parametrize(("name", "write"), [("glm47", glm), ("minimax_m2", minimax), ("qwen3_xml", xml)])
@pytest.mark.parametrize(("written", "value"), [('"1.0.0"', '"1.0.0"'), (" [1] ", " [1] "), ("null", None)])
def test_a_text_with_a_length_keeps_its_quotes_if_no_grammar_asked_for_them(name, write, written, value):
    tools = {"f": Tool(record(text={"type": ["string", "null"], "minLength": 1}), False)}
    answer, _ = stream(list(write(text=written)), AnswerForm("none", True, PARSERS[name], tools))
    assert json.loads(answer.calls[0].arguments) == {"text": value}


@pytest.mark.parametrize(("name", "write"), [("glm47", glm), ("minimax_m2", minimax), ("deepseek_v32", dsml)])
def test_a_value_may_show_parameters_that_its_tool_lacks(name, write):
    layout = PARSERS[name].layout
    file = "".join(f"  {layout.before_key}{key}{layout.after_key[0]}1{layout.end_value}\n" for key in "ab")
    for text in (file, layout.before_key):
        assert parse(write(text=text, count=2), PARSERS[name])[2] == [("f", {"text": text, "count": 2})]
    assert parse(write(text="x", other="y"), PARSERS[name])[2] == [("f", {"text": "x", "other": "y"})]


def test_a_value_of_deepseek_v32_says_its_own_type():
    values = {"text": 7, "count": "7", "note": "null"}
    assert parse(dsml(**values), PARSERS["deepseek_v32"])[2] == [("f", values)]


@pytest.mark.parametrize(
    ("name", "text"), [("gemma4", "<|channel>thought\nHm.\n<channel|>1"), ("mistral", "[THINK]Hm.[/THINK]1")]
)
def test_reasoning_has_its_family_s_tags(name, text):
    form = AnswerForm("optional", True, reasoning=REASONING[name])
    answer, _ = stream(list(text), form)
    assert answer.reasoning == "Hm."
    assert answer.content == "1"
    assert Model(form, {"type": "integer"}).accepts(text)


def message(role, content="", **fields):
    return {"role": role, "content": content, "reasoning": None, "tool_calls": None, **fields}


def tool_loop(call_id="toolu_01", content=""):
    call = {"id": call_id, "function": {"name": "f", "arguments": {}}}
    return [message("assistant", content, tool_calls=[call]), message("tool", "25", tool_call_id=call_id)]


@pytest.mark.parametrize("given", ["toolu_01", "", None, "abcDEF123", "call_é" * 30])
def test_mistral_is_shown_ids_of_nine_characters(given):
    call, result = chat = tool_loop(given)
    MistralCalls.fit_chat(chat, {}, templates.MISTRAL)
    assert re.fullmatch("[a-zA-Z0-9]{9}", result["tool_call_id"])
    assert call["tool_calls"][0]["id"] == result["tool_call_id"]
    assert (result["tool_call_id"] == given) == (given == "abcDEF123")


def test_mistral_s_first_templates_keep_the_system_prompt_and_take_a_question_after_a_result():
    chat = [message("system", "A"), message("user", "Q"), *tool_loop()]
    MistralCalls.fit_chat(chat, {}, "loop.last and system_message")
    assert chat[0]["content"] == "A\n\nQ"
    chat.append(message("user", "Stop."))
    MistralCalls.fit_chat(chat, {}, "roles must alternate")
    assert [each["role"] for each in chat] == ["user", "assistant", "tool", "assistant", "user"]


@pytest.mark.parametrize(
    ("template", "contents"), [("continues_into_next", ["Wait.", "", "25"]), ("", ["", "25"])]
)
def test_gemma_is_shown_no_content_after_a_call(template, contents):
    chat = tool_loop(content="Wait.")
    Gemma4Calls.fit_chat(chat, {}, template)
    assert [each["content"] for each in chat] == contents
    assert (chat[0]["content"] or chat[0]["reasoning"]) == "Wait."
