"""A structured answer is valid or refused, a valid one is never forbidden, and the last guard is bounded."""

import json
import random
import re
from collections import Counter

import jsonschema
import pytest

from disagg.errors import InvalidRequestError
from disagg.text.answer import AnswerForm, Tool
from disagg.text.formats.hermes import HermesCalls
from disagg.text.formats.qwen_xml import XmlCalls
from disagg.text.grammar.writing import answer_grammar
from disagg.text.guard import Claim, objection
from disagg.text.schema.document import TooComplexError
from tests.disagg.text import properties
from tests.disagg.text.properties import WRITERS, Model, model_for, spelled, value_in
from tests.disagg.text.writers import hermes, xml
from tests.schemas import record

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
CALLS = pytest.mark.parametrize("parser", WRITERS)


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (TEXT, [r'"Jos\u00e9"', r'"a\/b"', r'"\uD83D\ude42"', '"\x7f"'], [r'"\ud83d"', r'"\x"']),
        (TEXT | {"maxLength": 4}, [r'"Jos\u00e9"', r'"abc\ud83d\ude42"'], [r'"Jos\u00e9s"']),
        (TEXT | {"pattern": "^Jos[à-ÿ]$"}, [r'"Jos\u00E9"', '"José"'], [r'"Jos\u001b"', '"Josh"']),
        (TEXT | {"pattern": r"^\p{Lu}$"}, ['"É"'], ['"é"']),
        (TEXT | {"pattern": "^[^]]+[]a]$"}, ['"b]"', '"ba"'], ['"]a"', '"b]a]"']),
        (TEXT | {"pattern": "^a{0}b"}, ['"b"'], ['"ab"']),
        (record(a=TEXT | {"required": True}), ['{"a":""}'], ['{"a":1}']),
        ({"enum": ["José", "Josh"]}, [r'"Jos\u00e9"', '"José"'], ['"Jos"']),
        (
            {"properties": {"a": INTEGER, "é": INTEGER}},
            [r'{"\u00e8": ""}'],
            [r'{"\u0061": ""}', r'{"\u00E9": ""}'],
        ),
        ({"enum": [1234567890123456789]}, ["1234567890123456789"], ["1234567890123456768"]),
        (
            INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1},
            [str(2**63 - 1), str(-(2**63))],
            [str(2**63)],
        ),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0.50", "0.001"], ["0", "-0", "0.0", "0.51"]),
        ({"minimum": 2**53 + 1}, [str(2**53 + 1)], [f"{2**53 + 1}.0"]),
        ({"exclusiveMaximum": 1}, ["0.999", "-5"], ["1", "0." + "9" * 20]),
        ({"maximum": 1.7976931348623157e308}, ["5.5"], []),
        ({"multipleOf": 0.25}, ["0.5", "-3.75", "2"], ["0.3"]),
        ({"multipleOf": 0.01, "minimum": 0}, ["19.9", "0.07"], ["0.001", "-1"]),
        ({"type": "number"}, ["1e300", "-2.5E-10"], ["1e999"]),
        (
            {"properties": {"a": {}}, "minProperties": 2, "required": ["a"]},
            ['{"a":1,"b":1}'],
            ['{"a":1,"a":1}'],
        ),
        ({"oneOf": [{"const": 1}, {"const": 2}, TEXT]}, ["1", '"a"'], ["3"]),
        ({"type": "array", "items": {"$ref": "#"}}, ["[[], [[]]]"], ["[1]"]),
        ({"items": {"$ref": "#n"}, "$defs": {"a": INTEGER | {"$anchor": "n"}}}, ["[1]"], ["[true]"]),
    ],
)
def test_a_grammar_allows_what_is_valid_and_nothing_else(schema, allowed, forbidden):
    model = model_for(None, schema)
    assert [text for text in allowed + forbidden if model.accepts(text)] == allowed


@pytest.mark.parametrize("parser", [None, *WRITERS])
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (TEXT | {"if": {"const": "a"}, "then": False}, "keyword if"),
        (record(again={"$ref": "#"}), "unsatisfiable"),
        (record(a=TEXT, b=False) | {"required": [], "minProperties": 2}, "unsatisfiable"),
        (
            {"type": "number", "multipleOf": 0.5, "exclusiveMinimum": 0, "maximum": 0.125},
            "unsatisfiable",
        ),
        ({"$ref": "other.json"}, "other.json"),
        ({"minimum": "1"}, "malformed minimum"),
    ],
)
def test_what_cannot_be_enforced_is_refused(parser, schema, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        model_for(parser, record(a=schema))


@CALLS
@pytest.mark.parametrize(
    "schema",
    [
        {"enum": ["a", "b"], "const": "b"},
        {"$ref": "#/$defs/letter", "anyOf": [{"const": "b"}, {"const": "c"}]},
        {"$ref": "#/$defs/letter", "anyOf": [TEXT], "allOf": [{"enum": ["b", "c"]}]},
    ],
)
def test_keywords_side_by_side_all_hold(parser, schema):
    schema = record(a=schema) | {"$defs": {"letter": {"enum": ["a", "b"]}}}
    model = model_for(parser, schema)
    assert [each for each in "abc" if model.accepts(spelled(parser, schema, {"a": each}))] == ["b"]


@CALLS
def test_a_choice_among_whole_sets_of_parameters_holds(parser):
    schema = {"oneOf": [record(kind={"const": "a"}, n=INTEGER), record(kind={"const": "b"}, text=TEXT)]}
    model, rng = model_for(parser, schema), random.Random(0)
    values = [value_in(model, text) for _ in range(20) if (text := model.babble(rng))]
    assert {value["kind"] for value in values} == {"a", "b"}
    assert all(map(jsonschema.Draft202012Validator(schema).is_valid, values))


@pytest.mark.parametrize(
    "text", ["#include <functional>", "<parameters></parameter_list> <tool_calls>", xml(text="a", count=1)]
)
def test_only_whole_tags_are_special_in_an_xml_text(text):
    model = model_for(XmlCalls, record(text=TEXT))
    assert model.accepts(xml(text=text))
    assert value_in(model, xml(text=text)) == {"text": text}


@CALLS
def test_parameters_come_in_any_order_and_once(parser):
    schema = record(path=TEXT, skip=INTEGER, take=INTEGER) | {"required": ["path"]}
    model = model_for(parser, schema, strict=False)
    text = spelled(parser, schema, {"take": 1, "skip": 2, "path": "a"})
    assert model.accepts(text)
    assert not model.accepts(text.replace("skip", "take"))
    assert not model.accepts(spelled(parser, schema, {"take": 1, "skip": 2}))


@CALLS
def test_objects_that_hold_each_other_take_any_order(parser):
    other = record(x=INTEGER, up={"$ref": "#"}, more={"$ref": "#/$defs/other"}) | {"required": []}
    schema = record(down={"$ref": "#/$defs/other"}, n=INTEGER) | {"required": [], "$defs": {"other": other}}
    value = {"n": 1, "down": {"more": {"up": {}, "x": 2}, "up": {"n": 3, "down": {}}}}
    assert model_for(parser, schema).accepts(spelled(parser, schema, value))


def test_a_structured_answer_that_shows_a_call_is_no_call():
    model = Model(AnswerForm(parser=XmlCalls, tools={"f": Tool({}, False)}), record(a=TEXT))
    text = json.dumps({"a": xml().replace("\n", "")})
    assert model.accepts(text)
    assert model.read(text).content == text
    assert model.read(xml()).calls


@CALLS
def test_a_forced_call_that_is_cut_off_leaves_no_content(parser):
    model, text = model_for(parser, record()), WRITERS[parser]()
    assert {model.read(text[:end], "length").content for end in range(len(text))} == {""}


def test_a_call_drafted_under_a_grammar_can_be_made_again():
    model = Model(AnswerForm("open", True, HermesCalls, {"f": Tool(record(a=INTEGER), True)}, True))
    text = f"{hermes(a=1)}\nNo, two.\n</think>\n\n{hermes(a=2)}"
    assert model.accepts(text)
    assert value_in(model, text) == {"a": 2}


@CALLS
def test_parts_that_many_references_share_are_written_once(parser):
    definitions = {
        "word": {"enum": [f"w{n}" for n in range(2500)]},
        "any": {"anyOf": [{"$ref": "#/$defs/word"} for _ in range(120)]},
    }
    schema = record(**{f"p{n}": {"$ref": "#/$defs/any"} for n in range(300)}) | {"$defs": definitions}
    grammar = answer_grammar(None, AnswerForm(parser=parser, tools={"f": Tool(schema, True)}))
    assert len(re.findall("w2499", grammar)) == 1
    assert len(grammar) < 3 * len(json.dumps(schema))
    assert model_for(parser, schema).accepts(spelled(parser, schema, dict.fromkeys(schema["required"], "w7")))


def test_choices_that_multiply_are_refused():
    choices = [{"anyOf": [{"minLength": n}, {"maxLength": n + 99}]} for n in range(40)]
    with pytest.raises(InvalidRequestError, match="too complex"):
        model_for(None, {"allOf": choices})


def test_the_guard_neither_backtracks_nor_follows_a_reference_twice():
    doubling = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"} for _ in range(2)]} for n in range(50)}
    schema = {"$ref": "#/$defs/d0", "$defs": doubling | {"d50": {"pattern": "^(a+)+$"}}}
    assert objection(Claim("it", json.dumps("a" * 99 + "!"), schema), 5_000)
    assert not objection(Claim("it", json.dumps("a" * 99), schema), 5_000)


def test_the_guard_stops_when_its_steps_are_spent():
    schema = {"items": {"anyOf": [{"const": n} for n in range(1000)]}}
    with pytest.raises(TooComplexError):
        objection(Claim("it", json.dumps(list(range(1000))), schema), 10_000)


@pytest.mark.parametrize(
    ("check", "seeds", "seen"),
    [
        (properties.schemas, 120, ["allowed", "finished", "refused"]),
        (properties.patterns, 30, ["found", "missed"]),
        (properties.texts, 60, ["calls", "finished"]),
        (properties.fuzz, 250, ["calls", "broken"]),
    ],
)
def test_property(check, seeds, seen):
    counts = sum(map(check, range(seeds)), Counter())
    assert all(counts[name] for name in seen), counts
