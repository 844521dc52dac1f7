"""What is particular to Kimi's and LFM2's formats. The other modules here test all formats alike."""

import ast
import json
import random
import typing

import pytest

from disagg.errors import InvalidRequestError
from disagg.settings.options import ReasoningParser, ToolCallParser
from disagg.text.answer import AnswerForm, Tool
from disagg.text.formats import PARSERS, REASONING, parser_for
from disagg.text.formats.kimi import ARGUMENTS, CALL, END_CALL, END_SECTION, SECTION, KimiCalls
from disagg.text.formats.lfm2 import CLOSE, OPEN, Lfm2Calls
from disagg.text.parsers.reader import Reader
from tests import templates
from tests.disagg.text.properties import Model, model_for, value_in
from tests.disagg.text.test_parsers import TOOLS, parse, stream
from tests.schemas import record


def test_the_flag_names_every_format():
    assert set(typing.get_args(ToolCallParser)) == {"auto", *PARSERS}
    assert set(typing.get_args(ReasoningParser)) == {"none", "auto", *REASONING}


@pytest.mark.parametrize(
    ("source", "parser"),
    [(templates.KIMI, KimiCalls), (templates.LFM2, Lfm2Calls), (templates.LFM2_5, Lfm2Calls)],
    ids=["kimi", "lfm2", "lfm2.5"],
)
def test_a_template_chooses_its_format(source, parser):
    assert parser_for(source) is parser


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("", {}),
        (" a = 1 , b=None, c=true, ", {"a": 1, "b": None, "c": True}),
        ("-A=3, from='x', \"a b\"=1", {"-A": 3, "from": "x", "a b": 1}),
        ("a=07, b=1_000, c=.5, d=+2, e=-1e3", {"a": 7, "b": 1000, "c": 0.5, "d": 2, "e": -1000.0}),
        ("a=(1,), b=(), c={'x', 'y'}, d={}", {"a": [1], "b": [], "c": ["x", "y"], "d": {}}),
        ("a={'k': [False, (1, 2),], \"l\": null,}", {"a": {"k": [False, [1, 2]], "l": None}}),
        (r"a='\x41\u00e9\U0001f642\ud83d\ude42\'\"\n'", {"a": "Aé🙂🙂'\"\n"}),
        (r"a='C:\users \d \/'", {"a": r"C:\users \d \/"}),
        ("a='''it's\n\"so\"''', b=''", {"a": 'it\'s\n"so"', "b": ""}),
        ("a='sed -n '1,2p' x', b='it's'", {"a": "sed -n '1,2p' x", "b": "it's"}),
        ("a='print('x')\nprint('y', 'z')'", {"a": "print('x')\nprint('y', 'z')"}),
        ("a='[g('x')] + y'", {"a": "[g('x')] + y"}),
    ],
)
def test_lfm2_reads_python_as_models_write_it(written, arguments):
    _, content, calls, _ = parse(f"{OPEN}[f({written}), a.b-c()]{CLOSE} Done.", Lfm2Calls)
    assert calls == [("f", arguments), ("a.b-c", {})]
    assert content == "Done."


@pytest.mark.parametrize(
    "written",
    [
        *("f(1)", "f(a=b)", "f(a=1+1)", "f(a=__import__('os').getpid())", "f(a=[x for x in y])", "f(**a)"),
        *(
            "f(a=(1))",
            "f(a=[1 2])",
            "f(a=[,])",
            "f(a=[1,,2])",
            "f(a={1: 2})",
            "f(a={'a': 1, 'b'})",
            "f(a=[1))",
        ),
        *("f(a=nan)", "f(a=1e999)", r"f(a='\ud83d')", "f(a=b'x')", "f", "f(a=[1: 2])"),
    ],
)
def test_lfm2_returns_what_is_not_a_literal_as_content(written):
    text = f"{OPEN}[{written}]{CLOSE}"
    _, content, calls, _ = parse(text, Lfm2Calls)
    assert calls == []
    assert content == text


@pytest.mark.parametrize("text", ["f(a='x')" + CLOSE, " [ f(a='x') , ] ", "[f(a='x')"])
def test_lfm2_needs_neither_brackets_nor_the_closing_tag(text):
    assert parse(OPEN + text, Lfm2Calls)[2] == [("f", {"a": "x"})]


def random_value(rng, depth=0):
    text = "".join(rng.choices("a'\"\\\n,)]=( é\x00🙂\u200b", k=rng.randrange(6)))
    scalar = rng.choice([text, text, None, True, rng.randrange(-99, 99), rng.random() * 1e20])
    inner = [random_value(rng, depth + 1) for _ in range(rng.randrange(3) * (depth < 3))]
    return rng.choice(
        [scalar, scalar, inner, tuple(inner), {f"{text}{n}": each for n, each in enumerate(inner)}]
    )


def test_lfm2_agrees_with_python():
    rng, form = random.Random(0), AnswerForm(parser=Lfm2Calls, tools=TOOLS)
    for _ in range(500):
        first, second = repr(random_value(rng)), repr(random_value(rng))
        answer, _ = stream(list(f"{OPEN}[f(a={first}, b={second})]{CLOSE}"), form)
        expected = json.dumps({"a": ast.literal_eval(first), "b": ast.literal_eval(second)})
        assert json.loads(answer.calls[0].arguments) == json.loads(expected)


def test_lfm2s_grammar_allows_what_its_templates_write():
    schema = record(
        text={"type": "string"}, unit={"enum": ["it's", "b"]}, on={"type": "boolean"}, note={"type": "null"}
    )
    model = model_for(Lfm2Calls, schema)
    text = rf"{OPEN}[f(text='a\'\n\\', unit='it\'s', on=True, note=None)]{CLOSE}"
    assert model.accepts(text)
    assert value_in(model, text) == {"text": "a'\n\\", "unit": "it's", "on": True, "note": None}
    assert not model.accepts(text.replace("it", "at"))
    assert not model.accepts(text.replace("True", "None"))


def test_lfm2_refuses_to_force_a_name_that_it_could_not_read():
    with pytest.raises(InvalidRequestError, match=r"cannot write the tool name 'a\(b'"):
        Model(AnswerForm(parser=Lfm2Calls, tools={"a(b": Tool({}, False)}, must_call=True))


@pytest.mark.parametrize("repeated", ["' ", "', a", "'), ", "', \"", "[", "{'a': ", "\\u"])
@pytest.mark.parametrize("start", ["'", "["])
def test_lfm2_reads_a_model_in_a_loop_in_linear_time(monkeypatch, start, repeated):
    taken, take = [], Reader.take
    monkeypatch.setattr(Reader, "take", lambda self, count: taken.append(count) or take(self, count))
    pieces = [f"{OPEN}[f(a={start}", *[repeated] * 3000]
    answer, _ = stream(pieces, AnswerForm(parser=Lfm2Calls, tools=TOOLS))
    assert sum(taken) < 3 * len("".join(pieces))
    assert len(answer.begun) == 1


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (f"{SECTION} noise {CALL} functions.a.b:c:12 {ARGUMENTS} {{}} {END_CALL} {END_SECTION}", "a.b:c"),
        (f"{SECTION}{CALL}f:0{ARGUMENTS}{END_CALL}", "f"),
        (f"{SECTION}{CALL}functions.f{ARGUMENTS}{{}}", "f"),
    ],
)
def test_kimi_reads_nearly_right_calls(text, name):
    _, content, calls, _ = parse(text, KimiCalls)
    assert calls == [(name, {})]
    assert content == ""


@pytest.mark.parametrize(
    "inside", [f"call_1{ARGUMENTS}{{}}", f"functions.f:0{ARGUMENTS}[1]", "functions.f:0"]
)
def test_kimi_returns_what_is_no_call_as_content(inside):
    text = f"{SECTION}{CALL}{inside}{END_CALL}{END_SECTION}"
    _, content, calls, _ = parse(text, KimiCalls)
    assert calls == []
    assert content == text


@pytest.mark.parametrize(
    ("parser", "block"), [(KimiCalls, SECTION + END_SECTION), (Lfm2Calls, f"{OPEN}[]{CLOSE}")]
)
def test_an_empty_block_is_dropped(parser, block):
    assert parse(f"None.{block}", parser) == ("", "None.", [], "stop")


@pytest.mark.parametrize(
    ("calls", "results", "numbers", "answered"),
    [
        (["toolu_a", "toolu_b"], ["toolu_b", "toolu_a"], [0, 1], [1, 0]),
        (["functions.old:7", "x"], ["functions.old:7", "x"], [7, 8], [7, 8]),
        (["", ""], ["", ""], [0, 1], [0, 1]),
        (["a", ["b"]], ["a", None], [0, 1], [0, 1]),
    ],
)
def test_kimi_is_shown_ids_of_its_own_form(calls, results, numbers, answered):
    made = [{"id": each, "function": {"name": "f"}} for each in calls]
    tools = [{"role": "tool", "tool_calls": None, "tool_call_id": each} for each in results]
    KimiCalls.fit_chat([{"role": "assistant", "tool_calls": made}, *tools], {}, templates.KIMI)
    assert [call["id"] for call in made] == [f"functions.f:{number}" for number in numbers]
    assert [each["tool_call_id"] for each in tools] == [f"functions.f:{number}" for number in answered]
