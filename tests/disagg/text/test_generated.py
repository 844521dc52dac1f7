"""The schemas that pydantic, zod and protobuf generators write compile, and hold.

Each line of generated_schemas.jsonl has a name, a valid value, and a schema as its generator wrote it:
pydantic, zod 4's `toJSONSchema`, zod-to-json-schema for zod 3, or protobuf-jsonschema.
"""

import contextlib
import datetime
import ipaddress
import json
import pickle
import random
import re
from pathlib import Path

import jsonschema
import pydantic
import pytest

from disagg.checkpoint.hub import resolve
from disagg.errors import InvalidRequestError
from disagg.text import guard
from disagg.text.answer import AnswerForm, Tool
from disagg.text.formats.qwen_xml import XmlCalls
from disagg.text.grammar.matching import GrammarCompiler
from disagg.text.grammar.writing import answer_grammar
from disagg.text.parsers.parts import Part
from disagg.text.schema.document import TooComplexError
from disagg.text.schema.formats import FORMATS
from tests.disagg.text.properties import Model, Validator, model_for, spelled, value_in
from tests.disagg.text.writers import xml
from tests.schemas import record

LINES = Path(__file__).with_name("generated_schemas.jsonl").read_text(encoding="utf-8").splitlines()
GENERATED = {name: (value, schema) for name, value, schema in map(json.loads, LINES)}
BEYOND_JSONSCHEMA = "emoji", "relative"  # it reads neither \p nor a relative pointer
TEXT = {"type": "string"}


def objection(schema, value, steps=guard.MAX_STEPS):
    return guard.objection(guard.Claim("it", json.dumps(value), schema), steps)


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_schema_allows_its_value_and_lets_no_invalid_answer_succeed(name):
    value, schema = GENERATED[name]
    validator, rng = jsonschema.validators.validator_for(schema, Validator)(schema), random.Random(0)
    assert not objection(schema, value)
    for parser in (None, XmlCalls):
        model = model_for(parser, schema)
        assert model.accepts(spelled(parser, schema, value))
        if (text := model.babble(rng, most=150)) and not name.endswith(BEYOND_JSONSCHEMA):
            found = value_in(model, text)
            assert validator.is_valid(found) == (not objection(schema, found)), text


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("pydantic set_enum", ["a", "a"]),
        ("pydantic keys_enum", {"c": 1}),
        ("pydantic keys_con", {"abcd": 1}),
        ("pydantic union", {}),
        ("pydantic2.12 Decimal", "-."),
        ("zod4.1 email", "a..b@example.com"),
        ("zod4 password", "abcd1"),
        ("zod4 duration", "P"),
        ("zod4 emoji", "1"),
        ("zod4 never", {"a": 1}),
        ("zod4 record_union", {"b": None}),
        ("zod3 record_uuid", {"a": True}),
        ("zod3 intersection jsonSchema2019-09", {"a": "", "b": 1, "c": 1}),
        ("zod3 reused relative", {"a": {"x": 1}, "b": [1], "c": None}),
    ],
)
def test_the_grammar_forbids_an_invalid_value(name, wrong):
    assert not model_for(None, GENERATED[name][1]).accepts(json.dumps({"v": wrong}, ensure_ascii=False))


@pytest.mark.parametrize(
    ("schema", "right", "wrong", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, [1, True], [1, 1.0], "uniqueItems"),
        ({"not": {"enum": ["a"]}}, "b", "a", "not"),
        ({"oneOf": [TEXT, {"const": "a"}]}, "b", "a", "oneOf"),
        (TEXT | {"pattern": r"\bcat"}, "a cat", "bobcat", "pattern"),
        (TEXT | {"pattern": r"^(?<c>.)\k<c>$"}, "aa", "ab", "pattern"),
        (TEXT | {"pattern": r"^((?!ab).)*(?<!c)$"}, "ba", "cab", "pattern"),
    ],
)
def test_what_no_grammar_can_say_is_left_to_the_guard(schema, right, wrong, keyword):
    assert model_for(None, schema).accepts(json.dumps(right))
    assert not objection(schema, right)
    assert f"keyword {keyword}" in objection(schema, wrong)
    lenient = AnswerForm(tools={"f": Tool(record(a=schema), False)}, must_call=True)
    call = [Part("call", "f"), Part("arguments", json.dumps({"a": wrong})), Part("end")]
    assert not list(guard.Claims(lenient, None).of_calls(call))


def test_a_search_that_may_backtrack_is_left_to_a_sandbox():
    with pytest.raises(TooComplexError):
        objection({"pattern": "^(?=(a+)+$)"}, "a" * 99 + "!", steps=guard.QUICK_STEPS)


def test_an_escape_does_not_get_past_a_look_ahead():
    assert not model_for(None, TEXT | {"pattern": r"^(?!\.)"}).accepts(r'"\u002e"')


def test_a_protobuf_oneof_takes_one_of_its_fields():
    int64 = {"anyOf": [{"type": "integer"}, TEXT | {"format": "int64", "pattern": "^-?[0-9]+$"}]}
    schema = {"properties": {"a": int64, "b": TEXT}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    model = model_for(None, schema)
    assert model.accepts('{"a": "-9223372036854775808"}')
    assert model.accepts('{"b": ""}')
    assert not model.accepts('{"a": 1, "b": ""}')


def test_a_text_with_an_unknown_format_is_written_bare_in_xml():
    call = "<tool_call>\n<function=f>\n<parameter=v>\n/a/b\n</parameter>\n</function>\n</tool_call>"
    assert model_for(XmlCalls, GENERATED["pydantic path"][1]).accepts(call)


def _parses(parse, text):
    with contextlib.suppress(ValueError):
        return parse(text) is not None
    return False


def test_dates_and_addresses_are_those_that_python_reads():
    years, rng = ("0000", "0004", "1900", "2000", "2023", "2024"), random.Random(0)
    dates = [f"{year}-{month:02}-{day:02}" for year in years for month in range(14) for day in range(33)]
    groups = ["1", "aB", "ffff", "0", "0", "", "1.2.3.4"]
    addresses = [":".join(rng.choices(groups, k=rng.randrange(2, 10))) for _ in range(20_000)]
    for name, parse, texts in (
        ("date", datetime.date.fromisoformat, dates),
        ("ipv6", ipaddress.IPv6Address, addresses),
    ):
        regex = re.compile(FORMATS[name])
        assert [text for text in texts if bool(regex.fullmatch(text)) != _parses(parse, text)] == []


def test_a_tool_that_is_not_strict_is_never_refused(smollm):
    def write(schema, strict):
        form = AnswerForm(parser=XmlCalls, tools={"f": Tool(schema, strict)}, must_call=True)
        return trials(pickle.dumps((None, form)))

    trials = GrammarCompiler(resolve(str(smollm)))
    for schema in (record(a=False), json.loads('{"items": ' * 70 + "{}" + "}" * 70)):
        assert write(schema, strict=False)
        with pytest.raises(InvalidRequestError):
            write(schema, strict=True)


def test_a_tool_that_does_not_compile_loosens_no_other(smollm):
    tools = {"f": Tool(record(count={"type": "integer"}), False), "g": Tool(record(a=False), False)}
    form = AnswerForm(parser=XmlCalls, tools=tools, must_call=True)
    assert GrammarCompiler(resolve(str(smollm)))(pickle.dumps((None, form))) == answer_grammar(
        None, form.loosened(["g"])
    )
    model = Model(form.loosened(["g"]))
    assert model.accepts(xml("g", anything="x"))
    assert model.accepts(xml("f", count=1))
    assert not model.accepts(xml("f", count="x"))


@pytest.mark.parametrize(
    ("name", "pattern", "text", "allowed"),
    [
        ("time", r"^\d\d:\d\d(?::\d\d)?$", "12:30", True),
        ("date-time", r"^[\d-]{10}T\d\d:\d\d:\d\d(?:Z|)$", "2024-02-29T12:30:00", True),
        ("date-time", "^(?:2024).*$", "2024-02-29T12:30:00", False),
        ("time", "", "12:30:60Z", False),
    ],
)
def test_a_time_needs_no_zone_if_its_pattern_spells_it_out(name, pattern, text, allowed):
    model = model_for(None, TEXT | {"format": name, "pattern": pattern})
    assert model.accepts(json.dumps(text)) == allowed


def test_formats_tell_the_branches_of_a_oneof_apart():
    day, moment = (record(at=TEXT | {"format": name}) for name in ("date", "date-time"))
    assert not objection({"oneOf": [day, moment]}, {"at": "2024-02-29"})
    assert not objection({"oneOf": [day, moment]}, {"at": "2024-02-29T12:30:00Z"})
    assert "oneOf" in objection({"oneOf": [day, record(at=TEXT)]}, {"at": "2024-02-29"})


@pytest.mark.parametrize("kind", [pydantic.UUID1, pydantic.UUID4, pydantic.IPvAnyAddress])
def test_pydantic_reads_what_its_own_formats_allow(kind):
    adapter, rng = pydantic.TypeAdapter(kind), random.Random(0)
    model = model_for(None, adapter.json_schema())
    for _ in range(20):
        assert adapter.validate_json(model.babble(rng))
