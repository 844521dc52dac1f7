"""A custom tool's grammar holds in every format of calls, and forbids no input that it describes."""

import itertools
import json
import random
import re

import pytest

from disagg.errors import InvalidRequestError
from disagg.text.answer import AnswerForm, InputGrammar, Tool
from disagg.text.formats.dsml import DsmlCalls
from disagg.text.formats.gemma4 import Gemma4Calls
from disagg.text.formats.glm import GlmCalls
from disagg.text.formats.hermes import HermesCalls
from disagg.text.formats.llama import LlamaCalls
from disagg.text.formats.minimax import MinimaxCalls
from disagg.text.formats.qwen_xml import XmlCalls
from disagg.text.grammar.inputs.check import matches
from disagg.text.grammar.inputs.terminal import MAX_NESTING, input_terminal
from disagg.text.grammar.writing import answer_grammar
from disagg.text.lark.rules import Rules
from disagg.text.lark.strings import as_itself
from disagg.text.parsers.parts import Callee
from tests.disagg.text import test_grammar
from tests.disagg.text.properties import spelled
from tests.disagg.text.test_grammar import PARSERS, accepts, babble
from tests.disagg.text.test_parsers import stream
from tests.disagg.text.writers import WRITERS
from tests.patches import GRAMMAR, PATCH
from tests.schemas import record

model = test_grammar.model  # the fixture
ONE_MODEL = pytest.mark.parametrize("model", ["added"], indirect=True)
SUMS = """
?start: sum
sum: sum ("+" | "-") product | product  // on the left
product: product "*" product | atom
?atom.2: INT | "-" atom | "(" sum ")" | "max"i "(" list ")"
list: sum ["," list]
%import common (INT, WS)
%ignore WS
"""


def form_of(parser, definition, syntax="lark", **more):
    tool = Tool(
        record(input={"type": "string"}), True, Callee("f", None, True), InputGrammar(syntax, definition)
    )
    return AnswerForm(parser=parser, tools={"f": tool}, **more)


def call(parser, text, escaped=False):
    if parser in (XmlCalls, Gemma4Calls, GlmCalls, MinimaxCalls, DsmlCalls):
        return WRITERS[parser](input=text)
    if parser not in (HermesCalls, LlamaCalls):
        return spelled(parser, {}, {"input": text}, escaped)
    key = "arguments" if parser is HermesCalls else "parameters"
    written = json.dumps({"name": "f", key: {"input": text}}, ensure_ascii=escaped)
    return f"<tool_call>\n{written}\n</tool_call>" if parser is HermesCalls else written


@ONE_MODEL
@PARSERS
@pytest.mark.parametrize(
    ("definition", "valid", "invalid"),
    [
        (GRAMMAR, [PATCH, PATCH.rstrip()], [PATCH.replace("\n-", "\n"), PATCH[:-3], PATCH + "\n", ""]),
        (r"start: /[\s\S]+/", ['a\n"b"\n', "\n"], [""]),
        (SUMS, ["(1 + -2) * MAX(3,\n4) \n"], ["(1", "1 2"]),
    ],
    ids=["patch", "anything", "sums"],
)
def test_a_call_is_allowed_only_with_a_valid_input(model, parser, definition, valid, invalid):
    form = form_of(parser, definition)
    assert accepts(model, form, "No call is needed.")
    if parser is MinimaxCalls:  # no value can hold its closing tag
        valid = [text.replace("</parameter>", "") for text in valid]
    for text, escaped in itertools.product(valid, {False, parser is not XmlCalls}):
        assert accepts(model, form, call(parser, text, escaped))
        answer, _ = stream(list(call(parser, text, escaped)), form)
        assert [each.arguments for each in answer.calls] == [text]
    for text in invalid:
        assert not accepts(model, form, call(parser, text))


@ONE_MODEL
@PARSERS
def test_a_random_model_writes_only_valid_inputs(model, parser):
    pattern = r'([a-c"\\<\né]{1,6}\n){1,3}(?i:x)?'
    form = form_of(parser, pattern, "regex", must_call=True, parallel=False)
    for seed in range(8):
        [made] = babble(model, form, seed).calls
        assert re.fullmatch(pattern, made.arguments)


@pytest.mark.parametrize(
    "pattern",
    [r"^(a|b$)", r"(?i)a[^b]*?B", r"a{2}|(?s:.)b{1,}|", r"(?P<x>[]\n-]|\x61)+\.?", r"(^a|b){0}\S{0,2}\Z"],
)
def test_a_regex_means_what_it_does_in_python(pattern):
    for length in range(4):
        for text in map("".join, itertools.product("aAb\n]", repeat=length)):
            assert matches(InputGrammar("regex", pattern), text) == bool(re.fullmatch(pattern, text)), text


def is_a_sum(text):
    """Reduces a text of `SUMS`, without spaces or `max`, from the inside."""
    text = re.sub("1+", "1", text)
    while (reduced := re.sub(r"\(-*1([-+*]-*1)*\)", "1", text, count=1)) != text:
        text = reduced
    return bool(re.fullmatch(r"-*1([-+*]-*1)*", text))


def test_recursive_rules():
    rng, grammar = random.Random(0), InputGrammar("lark", SUMS)
    texts = ["".join(rng.choices("11()-*+", k=rng.randrange(8))) for _ in range(2000)]
    assert sum(map(is_a_sum, texts)) > 100
    assert [text for text in texts if matches(grammar, text) != is_a_sum(text)] == []
    assert matches(grammar, "(" * MAX_NESTING + "1" + ")" * MAX_NESTING)
    assert matches(grammar, "-" * 100 + "max(" + ",".join(["1*1+1"] * 100) + ")" + "+1*1" * 100)


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ("start: b", "does not define b"),
        ('a: "x"', "does not define start"),
        ('start: "x"\nstart: "y"', "defines start twice"),
        ('start: "x"\n%declare A', "line 2 cannot be read"),
        ("start: /(?=a)a/", "looks ahead"),
        ("start: /a$b/", r"\$ in its middle"),
        ("start: /(a/", "bracket open"),
        ("start: /[z-a]/", "not valid"),
        ('start: "(" start ")"', "no text matches"),
        ("start: " + "(" * 5000, "too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused_with_its_cause(definition, cause):
    with pytest.raises(InvalidRequestError, match=f"^f: the grammar cannot be enforced: .*{cause}"):
        answer_grammar(None, form_of(XmlCalls, definition))


@ONE_MODEL
@PARSERS
def test_a_loosened_grammar_allows_only_whole_calls(model, parser):
    form = AnswerForm(parser=parser, tools={"f": Tool({"enum": []}, False)}, must_call=True, parallel=False)
    assert accepts(model, form.loosened(["f"]), call(parser, "any text"))
    assert not accepts(model, form.loosened(["f"]), "No call.")
    assert not accepts(model, form.loosened(["f"]), call(parser, "any text")[:-1])


def test_a_grammar_with_many_levels_of_precedence_compiles():
    levels = [f'e{at}: e{at + 1} ("{operator}" e{at + 1})*' for at, operator in enumerate("|^&=<>+-*/")]
    grammar = InputGrammar("lark", "\n".join(["start: e0", *levels, 'e10: "1" | "(" e0 ")"']))
    assert matches(grammar, "(" * MAX_NESTING + "1+1" + ")" * MAX_NESTING)
    assert not matches(grammar, "(1+)")


def test_a_class_is_spelled_once_however_often_it_occurs():
    spelled, grammar = [], InputGrammar("lark", "start: /[a-z][a-z]/ | /[a-z]/ start /[a-z]/")
    input_terminal(Rules(), "f", grammar, lambda ranges: spelled.append(ranges) or as_itself(ranges))
    assert spelled == [[(ord("a"), ord("z"))]]


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"\<b[\>]", "<b>", "b"),
        ("a{1, 2}b{,1}", "aa", "a{1, 2}b"),
        ("[[a-c][:digit:]]+", "a1", "d"),
        ("[a-z&&[^b]]", "a", "b"),
    ],
)
def test_rarer_syntax_of_regexes(pattern, valid, invalid):
    assert matches(InputGrammar("regex", pattern), valid)
    assert not matches(InputGrammar("regex", pattern), invalid)
