"""Whatever a grammar lets a model write must pass the parser, and then an independent validator."""

import itertools
import json
import re

import jsonschema
import numpy as np
import pytest
import tokenizers

from disagg import SamplingParams, StructuredOutputsParams
from disagg.errors import InvalidRequestError
from disagg.text import Tokenizer
from disagg.text.answer import AnswerForm, AnswerStream, Tool
from disagg.text.formats.gemma4 import Gemma4Calls
from disagg.text.formats.hermes import HermesCalls
from disagg.text.formats.kimi import KimiCalls
from disagg.text.formats.lfm2 import Lfm2Calls
from disagg.text.formats.llama import LlamaCalls
from disagg.text.formats.qwen_xml import XmlCalls
from disagg.text.grammar.writing import answer_grammar
from disagg.text.parsers.parts import Answer
from tests.checkpoints import END_OF_TEXT, EOS, VOCAB_SIZE, write_tokenizer
from tests.disagg.text.unboxed import unboxed_constraints
from tests.disagg.text.writers import SPECIAL_TAGS, WRITERS
from tests.disagg.text.writers import xml as write_xml
from tests.schemas import SCHEMAS, record

PARSERS = pytest.mark.parametrize("parser", WRITERS)
TEXTS = record(free={"type": "string"}, maybe={"type": ["string", "null"]})


@pytest.fixture(scope="module", params=["spelled", "added", "special"])
def model(request, tmp_path_factory):
    """The markers are several tokens, or each an added one as in Qwen, or a special one as in Llama."""
    folder = tmp_path_factory.mktemp("model")
    write_tokenizer(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if request.param != "spelled":
        backend.add_tokens(
            [tokenizers.AddedToken(each, special=request.param == "special") for each in SPECIAL_TAGS]
        )
    backend.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llama", "vocab_size": 600, "eos_token_id": END_OF_TEXT})
    )
    return Tokenizer.load(folder), unboxed_constraints(folder, 600)


def constrain(model, form, wanted=None, **params):
    grammar = answer_grammar(wanted and StructuredOutputsParams(**wanted), form)
    constraint = model[1](SamplingParams(structured_outputs={"grammar": grammar}, **params))
    constraint.mask([], 0)
    return constraint


def allowed(constraint, tokens):
    while (mask := constraint.mask(tokens, 0)) is None:
        pass
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def accepts(model, form, text, wanted=None):
    constraint, tokens = constrain(model, form, wanted), []
    for token in [*model[0].encode(text), EOS]:
        if token not in allowed(constraint, tokens):
            return False
        tokens.append(token)
    return True


def babble(model, form, seed, wanted=None):
    """A model that draws any token that it may, and likes the markup."""
    tokenizer, rng, tokens, answer = model[0], np.random.default_rng(seed), [], Answer()
    constraint, reader = constrain(model, form, wanted), AnswerStream(tokenizer, [], SamplingParams(), form)
    phrases, planned = (
        ["</think>", "<tool_call>\n", "<|python_tag|>", "\n</parameter>", "<function=", "<think>", '"', "{"],
        [],
    )
    if form.parser not in (None, XmlCalls, HermesCalls, LlamaCalls):
        phrases += [form.parser.grammar.opening]
        phrases += [form.parser.layout.end_value] * 8 if hasattr(form.parser, "layout") else []
        phrases += ['<|"|>'] * 4 * (form.parser is Gemma4Calls)
    planned += tokenizer.encode("<think>") * (seed % 2)
    while tokens[-1:] not in ([EOS], [END_OF_TEXT]):
        may = allowed(constraint, tokens)
        assert max(may) < VOCAB_SIZE + len(SPECIAL_TAGS), "the padding of the vocabulary is allowed"
        if not planned and rng.random() < 0.3:
            planned = [*tokenizer.encode(rng.choice(phrases))] if rng.random() < 0.9 else [EOS]
        planned = planned if planned and planned[0] in may else []
        tokens.append(planned.pop(0) if planned else int(rng.choice(may)))
        reader.push(tokens[-1], "stop" if tokens[-1] in (EOS, END_OF_TEXT) else None)
        answer.add(reader.parts)
    return answer


@pytest.mark.parametrize(
    ("model", "parser"),
    [
        *(("special", parser) for parser in WRITERS),
        *itertools.product(["spelled", "added"], [XmlCalls, HermesCalls, LlamaCalls, KimiCalls, Lfm2Calls]),
    ],
    indirect=["model"],
    scope="module",
)
@pytest.mark.parametrize("must_call", [True, False])
def test_every_call_that_a_grammar_allows_is_valid(model, parser, must_call):
    calls = 0
    for seed, schema in enumerate([*SCHEMAS, TEXTS, TEXTS, TEXTS]):
        thinking = ("none", "open", "optional")[seed % 3]
        form = AnswerForm(thinking, True, parser, {"f": Tool(schema, True)}, must_call)
        answer = babble(model, form, seed)
        assert answer.calls == answer.begun
        assert answer.calls or not must_call
        for call in answer.calls:
            jsonschema.validate(json.loads(call.arguments), schema)
        calls += len(answer.calls)
    assert calls > 5


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"\d{2}/[a-c]+"}, "[0-9]{2}/[a-c]+"),
        ({"choice": ["yes", 'a "b"', "猫🙂"]}, 'yes|a "b"|猫🙂'),
        ({"grammar": 'root ::= "a" [0-9] root | "b"'}, "(a[0-9])*b"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"json": json.dumps(SCHEMAS[3])}, r'\{"flag": ?(true|false), ?"nothing": ?null\}'),
    ],
)
@pytest.mark.parametrize("thinking", ["none", "open", "optional"])
def test_each_kind_starts_after_the_reasoning(model, wanted, pattern, thinking):
    answers = [babble(model, AnswerForm(thinking, True), seed, wanted) for seed in range(6)]
    assert all(re.fullmatch(pattern, answer.content) for answer in answers)
    assert any(answer.reasoning for answer in answers) == (thinking != "none")


def test_the_published_ways_to_call_are_allowed(model):
    tools, call = {"f": Tool(record(a={"type": "string"}, b={"type": "integer"}), True)}, '{"a": "x", "b": 1}'
    xml = write_xml(a="x < y", b=1)
    for parser, text in (
        (XmlCalls, xml),
        (HermesCalls, f'<tool_call>\n{{"name": "f", "arguments": {call}}}\n</tool_call>'),
    ):
        required, free = (AnswerForm("open", True, parser, tools, must_call) for must_call in (True, False))
        assert accepts(model, required, f"Hm.\n</think>\n\n{text}\n{text}")
        assert not accepts(model, required, "Hm.\n</think>\n\nNo.")
        assert accepts(model, free, "Hm.\n</think>\n\nNo.")
        assert accepts(model, free, f"Hm.\n</think>\n\nI will.\n\n{text}")
        assert not accepts(model, free, f"</think>{text.replace('1', 'true')}")
        assert accepts(model, free, "</think>{}", {"json_object": True})
        assert not accepts(
            model, AnswerForm("none", True, parser, tools, True, parallel=False), f"{text}\n{text}"
        )
    for tag in ("", "<|python_tag|>"):
        assert accepts(
            model, AnswerForm(parser=LlamaCalls, tools=tools), f'{tag}{{"name": "f", "parameters": {call}}}'
        )


def test_only_strict_refuses_what_cannot_be_enforced(model):
    schema = record(a={"type": "array", "contains": {"const": 1}})
    forms = [
        AnswerForm(parser=HermesCalls, tools={"f": Tool(schema, strict)}, must_call=True)
        for strict in (False, True)
    ]
    assert allowed(constrain(model, forms[0]), [])
    with pytest.raises(InvalidRequestError, match="contains"):
        constrain(model, forms[1])


def test_min_tokens_holds_only_while_the_grammar_can_go_on(model):
    constraint = constrain(
        model, AnswerForm(), {"regex": "1{1,2}"}, min_tokens=9, stop_token_ids=[END_OF_TEXT, EOS]
    )
    [one] = model[0].encode("1")
    assert [allowed(constraint, [one] * count) for count in (1, 2)] == [[one], [END_OF_TEXT, EOS]]


@pytest.mark.parametrize(
    "wanted",
    [{"json": each} for each in SCHEMAS[:6]] + [{"grammar": 'start: text "!"\ntext[stop="."]: /[a-c]*/'}],
)
def test_the_masks_of_drafts_are_those_of_the_same_tokens_and_leave_no_trace(model, wanted):
    """The reasoning ends at each position of a draft. The last grammar is one that cannot go back."""
    form, rng = AnswerForm("open"), np.random.default_rng(0)
    plain, tokens, masks = constrain(model, form, wanted), [], []
    planned = model[0].encode("so</think>")
    while len(tokens) < 40 and EOS not in tokens and END_OF_TEXT not in tokens:
        choices = allowed(plain, tokens)
        masks.append(plain.mask(tokens, 0))
        tokens.append(planned.pop(0) if planned else int(rng.choice(choices)))
    drafting, seen = constrain(model, form, wanted), 0
    for at in range(len(tokens) - 1):
        drafts = tokens[at:-1][:4]
        drafting.expect(tokens[:at], 0, guessed := [*drafts, int(rng.integers(3, 500))])
        assert drafting.mask(tokens[:at], 0) == masks[at]
        after = drafting.masks_after(guessed)[: len(drafts)]
        assert after == masks[at + 1 : at + 1 + len(after)]
        seen += len(after)
    assert seen


def xml_call(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def read(model, form, text):
    reader, answer = AnswerStream(model[0], [], SamplingParams(), form), Answer()
    for token in [*model[0].encode(text), EOS]:
        reader.push(token, "stop" if token == EOS else None)
        answer.add(reader.parts)
    return answer


TAGS = ["</parameter><parameter=b>x"]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "array"}, json.dumps(TAGS), TAGS),
        ({"allOf": [{"enum": ["a", "b"]}, {"enum": ["b", "c"]}]}, "a", ...),
        ({"allOf": [{"enum": ["a", "b"]}, {"enum": ["b", "c"]}]}, "b", "b"),
        ({"type": ["string", "null"], "enum": ["a"]}, "null", ...),
        ({"anyOf": [{"enum": ["a"]}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"const": "auto"}, {"type": "string"}]}, "other", "other"),
        ({"type": "boolean"}, "True", True),
    ],
)
def test_an_xml_value_is_allowed_if_it_is_valid(model, schema, text, value):
    """A value of ... is not."""
    form = AnswerForm(parser=XmlCalls, tools={"f": Tool(record(a=schema), True)}, must_call=True)
    assert accepts(model, form, xml_call(a=text)) == (value is not ...)
    assert value is ... or json.loads(read(model, form, xml_call(a=text)).calls[0].arguments) == {"a": value}


@pytest.mark.parametrize(
    ("schema", "values", "valid"),
    [
        ({"additionalProperties": {"type": "integer"}, "required": ["a"]}, {"a": "abc"}, False),
        ({"additionalProperties": {"type": "integer"}}, {"x": 1, "y": 2}, True),
        ({"properties": {"a": False, "b": {}}}, {"b": 1}, True),
        (
            {"properties": {"a": {}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            {"b": 1},
            True,
        ),
        (record(a={"type": "array", "items": {"pattern": r"^(?!\.)\bx"}}), {"a": ["x"]}, True),
    ],
)
def test_a_tool_that_is_not_strict_takes_what_its_schema_does(model, schema, values, valid):
    form = AnswerForm(parser=XmlCalls, tools={"f": Tool(schema, False)}, must_call=True)
    text = xml_call(
        **{key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
    )
    assert accepts(model, form, text) == valid
    assert json.loads(read(model, form, text).calls[0].arguments) == values


def test_a_pattern_that_cannot_be_enforced_is_refused_with_its_cause(model):
    with pytest.raises(InvalidRequestError, match="look-around"):
        constrain(model, AnswerForm(), {"json": {"type": "string", "pattern": r"(?<!\p{Lu})b"}})


def test_an_xml_grammar_grows_with_its_schema_and_not_with_its_square():
    definitions = {f"d{n}": record(x={"maximum": n}) for n in range(500)}
    schema = record(**{name: {"$ref": f"#/$defs/{name}"} for name in definitions}) | {"$defs": definitions}
    grammar = answer_grammar(None, AnswerForm(parser=XmlCalls, tools={"f": Tool(schema, True)}))
    assert len(grammar) < 5 * len(json.dumps(schema))


@pytest.mark.parametrize("split", [True, False])
def test_thinking_about_the_tags_makes_no_call(model, split):
    form = AnswerForm(
        "open", split, XmlCalls, {"f": Tool(record(a={"type": "integer"}), True)}, parallel=False
    )
    thought = "No <tool_call> is <function=rm>\n</function> here."
    text = f"{thought}\n</think>\n\n{xml_call(a=1)}"
    answer = read(model, form, text)
    assert accepts(model, form, text)
    assert [call.name for call in answer.begun] == [call.name for call in answer.calls] == ["f"]
    assert (answer.reasoning, answer.content) == ((thought, "") if split else ("", f"{thought}\n</think>"))


@pytest.mark.parametrize("model", ["added"], indirect=True)
def test_an_object_may_have_a_thousand_optional_properties(model):
    schema = record(**{f"p{n}": {"type": "integer"} for n in range(1000)}) | {"required": []}
    assert accepts(model, AnswerForm(), '{"p1":1,"p999":2}', {"json": schema})
