"""Each answer is parsed whole, a character at a time and split at every point, and all must agree."""

import json
import random
from types import SimpleNamespace

import pytest

from disagg import SamplingParams
from disagg.text.answer import AnswerForm, AnswerStream, Tool
from disagg.text.formats import parser_for
from disagg.text.formats.dsml import DsmlCalls
from disagg.text.formats.glm import GlmCalls
from disagg.text.formats.hermes import HermesCalls
from disagg.text.formats.kimi import KimiCalls
from disagg.text.formats.lfm2 import Lfm2Calls
from disagg.text.formats.llama import LlamaCalls
from disagg.text.formats.minimax import MinimaxCalls
from disagg.text.formats.qwen_xml import XmlCalls
from disagg.text.parsers import loose_json
from disagg.text.parsers.parts import Answer, Part
from disagg.text.parsers.reader import Reader
from disagg.text.parsers.reasoning import THINK
from disagg.text.schema.document import Document
from tests import templates
from tests.disagg.text.writers import WRITERS, function, hermes, llama, xml

PARAMETERS = {
    "properties": {
        "text": {"type": "string"},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "names": {"type": ["array", "null"]},
        "place": {"$ref": "#/$defs/Place"},
        "note": {"type": ["string", "null"]},
        "exact": {"type": "boolean"},
        "size": {"enum": ["1", "2"]},
    },
    "$defs": {"Place": {"type": "object"}},
}
TOOLS = {"f": Tool(PARAMETERS, False), "g": Tool({}, False)}
DEFAULTS = SamplingParams()


class FakeTokenizer(SimpleNamespace):
    __hash__ = object.__hash__


def stream(pieces, form, reason="stop", **params):
    """The answer, and the parts that each piece gave."""
    spelled = [piece.encode() for piece in (*pieces, "")]
    tokenizer = FakeTokenizer(piece=spelled.__getitem__, special_ids=set(), ids_of=lambda _: set())
    asked = SamplingParams(**params) if params else DEFAULTS
    reader, answer, parts = AnswerStream(tokenizer, [], asked, form), Answer(), []
    for token in range(len(pieces) + 1):
        reader.push(token, reason if token == len(pieces) else None)
        answer.add(reader.parts)
        parts.append(reader.parts)
        if reader.stop_string:
            break
    return answer, parts


def parse(text, parser, thinking="none", reason="stop", parallel=True, **params):
    form, results = AnswerForm(thinking, True, parser, TOOLS, parallel=parallel), []
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        answer, _ = stream(pieces, form, reason, **params)
        calls = [(call.name, json.loads(call.arguments)) for call in answer.calls]
        results.append((answer.reasoning, answer.content, calls, answer.finish_reason(reason)))
        assert len({call.id for call in answer.begun}) == len(answer.begun)
    assert all(result == results[0] for result in results)
    return results[0]


def call_of_f(parser):
    return Part("call", "f", label="0" if parser is KimiCalls else None)


FORMATS = pytest.mark.parametrize(("parser", "write"), WRITERS.items())


@FORMATS
@pytest.mark.parametrize(
    "text",
    [
        "    indented()\n\treturn {'a': \"b\\\"}\n",
        "Close with </parameter>, </function> and </tool_call>; open with <function=x> or <tool_call>",
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        "猫🙂",
        "",
    ],
)
def test_a_value_is_whole(parser, write, text):
    found = parse(f"Let me see.\n{write(text=text, count=1)}\n{write('g')}", parser)
    assert found == ("", "Let me see.", [("f", {"text": text, "count": 1}), ("g", {})], "tool_calls")


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *[("count", "5", 5), ("count", "null", None), ("count", "None", None), ("count", "many", "many")],
        *[("names", '["a"]', ["a"]), ("names", "null", None), ("place", '{"x": 1}', {"x": 1})],
        *[("text", "007", "007"), ("text", "7", "7"), ("text", "null", "null"), ("text", '"a"', '"a"')],
        *[("note", "null", None), ("note", "12345", "12345"), ("exact", "True", True), ("size", "2", "2")],
        *[("count", "NaN", "NaN"), ("undeclared", "3", "3")],
    ],
)
def test_the_schema_decides_the_type(key, text, value):
    [(_, found)] = parse(xml(**{key: text}), XmlCalls)[2]
    assert json.dumps(found) == json.dumps({key: value})


@pytest.mark.parametrize(
    ("parser", "text", "calls"),
    [
        (
            XmlCalls,
            "<tool_call>\n<function=f>\n<parameter=text>\nstill open\n</function>\n</tool_call>",
            [{"text": "still open"}],
        ),
        (
            XmlCalls,
            "<tool_call>\n<function=f>\n<parameter=text>\nstill open\n</tool_call>",
            [{"text": "still open"}],
        ),
        (
            XmlCalls,
            "<function=f>\n<parameter=text>\na\n<parameter=count>\n1\n</parameter>\n</function>",
            [{"text": "a", "count": 1}],
        ),
        (
            XmlCalls,
            f"<tool_call>\n{function(count=1)}{function(count=2)}</tool_call>",
            [{"count": 1}, {"count": 2}],
        ),
        (HermesCalls, '<tool_call>{"arguments": {"a": [{}]}, "name": "f"}', [{"a": [{}]}]),
        (HermesCalls, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', [{"a": 1}]),
        (
            HermesCalls,
            '<tool_call>[{"name": "f"}, {"name": "f", "arguments": {"a": "b\nc"}}]</tool_call>',
            [{}, {"a": "b\nc"}],
        ),
        (LlamaCalls, '{"name": "f", "parameters": {}}; {"name": "f", "arguments": {"a": 1}}', [{}, {"a": 1}]),
    ],
)
def test_what_models_write_loosely(parser, text, calls):
    assert parse(text, parser) == ("", "", [("f", each) for each in calls], "tool_calls")


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        (XmlCalls, " Use <tool_call> for that. < <func\n"),
        (HermesCalls, "<tool_call>not JSON</tool_call> "),
        (LlamaCalls, '{"name": "Bob", "parameters": {}} is a dict'),
        (LlamaCalls, '{"name": "f"'),
    ],
)
def test_what_is_no_call_is_content(parser, text):
    assert parse(text, parser) == ("", text, [], "stop")


@FORMATS
@pytest.mark.parametrize("reason", ["length", "stop"])
def test_a_call_that_is_cut_off_anywhere_is_never_complete(parser, write, reason):
    first, second = write("g"), write(text="rm -rf /tmp/build", count=12)
    tagged = parser in (XmlCalls, GlmCalls, MinimaxCalls, DsmlCalls)
    end = second.rindex(parser.layout.end_call if tagged else ")" if parser is Lfm2Calls else "}")
    for at in range(second.index("text"), end + 1):
        answer, parts = stream([first + second[:at]], AnswerForm(parser=parser, tools=TOOLS), reason)
        assert ([call.name for call in answer.calls], answer.finish_reason(reason)) == (["g"], reason)
        streamed = [part for each in parts for part in each]
        with pytest.raises(json.JSONDecodeError):
            json.loads(
                "".join(
                    part.text
                    for part in streamed[streamed.index(call_of_f(parser)) :]
                    if part.kind == "arguments"
                )
            )


@FORMATS
def test_arguments_stream_as_they_come(parser, write):
    head, tail = write(text="a long text|more").split("|more")
    _, parts = stream([head, "more", tail], AnswerForm(parser=parser, tools=TOOLS))
    assert parts[0][0] == call_of_f(parser)
    assert parts[1] == [Part("arguments", "more")]


@FORMATS
def test_without_parallel_calls_only_the_first_counts(parser, write):
    assert parse(write("g") + write(count=1), parser, parallel=False)[2:] == ([("g", {})], "tool_calls")


@pytest.mark.parametrize(
    ("generation_prompt", "text", "expected"),
    [
        ("<think>\n", "Hm.\n</think>\n\nYes </think>", ("Hm.", "Yes </think>")),
        ("<think>\n", "Hm, <tool_call> is a tag", ("Hm, <tool_call> is a tag", "")),
        ("<think>\n\n</think>\n\n", "Hm.</think>Yes", ("", "Hm.</think>Yes")),
        ("assistant\n", "\n<think>\nHm.\n</think>\n\nYes", ("Hm.", "Yes")),
        ("assistant\n", " Yes <think>", ("", " Yes <think>")),
    ],
)
def test_the_prompt_decides_what_is_reasoning(generation_prompt, text, expected):
    assert parse(text, HermesCalls, THINK.thinking_after(generation_prompt))[:2] == expected


@FORMATS
def test_a_call_before_the_think_block_closes_is_a_call(parser, write):
    assert parse(f"Hm.\n{write(count=1)}", parser, "open") == ("Hm.", "", [("f", {"count": 1})], "tool_calls")


def test_only_a_stop_string_in_the_answer_stops_it():
    assert parse("Say END.</think>a END b", None, "open", stop="END")[:2] == ("Say END.", "a ")


@FORMATS
def test_any_jumble_of_markup_is_parsed_alike_however_it_is_split(parser, write):
    rng, whole = random.Random(0), write(text="a b c d e", count=1)
    for _ in range(25):
        starts = [rng.choice([0, rng.randrange(len(whole))]) for _ in range(3)]
        parse(
            "".join(whole[start : start + rng.randrange(len(whole) + 30)] for start in starts),
            parser,
            "optional",
        )


def test_the_template_picks_the_parser():
    sources = (
        templates.XML,
        templates.HERMES,
        'ipython {"name": x, "parameters": y}',
        "<tool_call>f<arg_key>",
        "plain",
    )
    assert list(map(parser_for, sources)) == [XmlCalls, HermesCalls, LlamaCalls, GlmCalls, None]


@FORMATS
@pytest.mark.parametrize(
    "showing",
    ["So:\n```xml\n{}\n```\nDone.", "~~~~\n~~~\n{}\n~~~~", "Say `{}`.", "``` `{}` ```", "a\n\n> {}"],
)
def test_a_call_that_is_shown_stays_text(parser, write, showing):
    call = write(count=1)
    text = showing.format(call if "\n{}\n" in showing else call.replace("\n", ""))
    assert parse(text, parser) == ("", text, [], "stop")
    assert parse(f"{text}\nI run `f`.{call}", parser)[2] == [("f", {"count": 1})]
    assert parse(f"{text}\n", parser, "open")[:3] == (text, "", [])


@pytest.mark.parametrize(
    "text",
    [
        "Write `<function=f>` first.",
        "The tag <function=f></function>",
        "<function=f>\nis a tag",
        function("h"),
    ],
)
def test_a_function_tag_in_prose_stays_text(text):
    assert parse(text, XmlCalls) == ("", text, [], "stop")


@pytest.mark.parametrize(
    "text",
    [
        f"Call it so:\n{xml(text='a', count=2)}\nThat is all.",
        xml(text=xml(note="a", count=1)),
        "<parameter=x>",
    ],
)
def test_a_value_that_shows_a_call_is_whole(text):
    calls = [("f", {"text": text, "exact": True}), ("f", {"count": 1})]
    assert parse(xml(text=text, exact=True) + xml(count=1), XmlCalls)[1:3] == ("", calls)


@FORMATS
def test_a_call_in_the_reasoning_is_a_draft_if_an_answer_follows(parser, write):
    draft, calls = f"Hm.\n{write(count=1)}", [("f", {"count": 1})]
    assert parse(f"{draft}\n</think>\n\n", parser, "open")[:3] == ("Hm.", "", calls)
    assert parse(f"{draft}\n</think>\n\n{write(count=1)}", parser, "open")[:3] == (draft, "", calls)
    assert parse(f"{draft}\nNo.</think>Four.", parser, "open")[:3] == (f"{draft}\nNo.", "Four.", [])
    broken = write(text="a|").partition("|")[0]
    assert parse(f"{broken}</think>Four.", parser, "open")[:3] == (broken, "Four.", [])


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("[{'id': 1, 'done': True}]", [{"id": 1, "done": True}]),
        ("""['it\\'s "so"', None, 'True', '\\xe9']""", ['it\'s "so"', None, "True", "é"]),
        ('[1, {"a": "\\d\n",}, ]', [1, {"a": "\\d\n"}]),
    ],
)
def test_nearly_right_json_is_repaired(written, value):
    expected = ("", "", [("f", {"names": value})], "tool_calls")
    assert parse(xml(names=written), XmlCalls) == expected
    assert parse(hermes(names=0).replace("0", written), HermesCalls) == expected
    assert parse(hermes(names=0).replace("0}", written), HermesCalls) == expected
    assert parse(llama(names=0).replace("0", written), LlamaCalls) == expected


@FORMATS
@pytest.mark.parametrize(
    "before",
    [
        "So:\n```python\nprint(1)\n",
        "```python\nprint(1)```\n",
        "```python\nprint(1)\n```",
        "```md\n```sh\nls\n```\n```\n",
        "I read `a.py`",
        "It`s there. ",
        "It's \"there. ",
        "~~~\n<tool_call>\n<function=f>\n<parameter=text>\n...\n",
    ],
)
def test_a_call_that_ends_the_answer_is_made_though_code_was_left_open(parser, write, before):
    values = [{"text": "```\n`"}, {"count": 1}]
    text, calls = before + "\n".join(write(**each) for each in values), [("f", each) for each in values]
    assert parse(text, parser) == ("", before.rstrip(), calls, "tool_calls")
    assert parse(f"{text}\n</think>", parser, "open")[:3] == (before.rstrip(), "", calls)


@FORMATS
def test_words_may_follow_a_call_in_a_fence_that_is_never_closed(parser, write):
    assert parse(f"```\nls\n{write(count=1)}\nI ran `f`.", parser)[2] == [("f", {"count": 1})]
    assert not parse(f"```\nls\n{write(count=1)}\nI ran `f`.\n```", parser)[2]


@pytest.mark.parametrize(
    ("parser", "before", "call"),
    [
        (HermesCalls, "1. Look.\n    ", hermes(count=1)),
        (XmlCalls, "1. Look.\n\t", xml(count=1)),
        (XmlCalls, "I look. ", function(count=1)),
    ],
)
def test_a_misplaced_call_is_made_if_it_goes_on_at_the_margin(parser, before, call):
    assert parse(before + call, parser)[1:3] == (before.rstrip(), [("f", {"count": 1})])
    assert not parse(before + call.replace("\n", "\n    "), parser)[2]


@pytest.mark.parametrize("showing", ["Say `{}`.", "Say `` `{}` ``.", "So:\n    {}"])
def test_a_shown_call_does_not_run_on_into_a_real_one(showing):
    before, value = showing.format(xml(text="a").replace("\n", "")), xml(count=1)
    assert parse(f"{before}\n{xml(note=value)}", XmlCalls)[1:3] == (before, [("f", {"note": value})])


@FORMATS
def test_open_code_stays_text_if_it_is_cut_off_or_holds_no_valid_call(parser, write):
    for call, reason in [(write(count=1), "length"), (write("h"), "stop"), (write(size="3"), "stop")]:
        assert parse(f"```\n{call}", parser, reason=reason) == ("", f"```\n{call}", [], reason)


def test_the_samples_of_a_request_share_one_budget_for_its_schemas(monkeypatch):
    spent, spend = [], Document.spend
    monkeypatch.setattr(Document, "spend", lambda self, steps: spent.append(steps) or spend(self, steps))
    costly = {"patternProperties": {f"^a{n}": {} for n in range(5000)}}
    form = AnswerForm(parser=XmlCalls, tools={"f": Tool(costly, False)})
    for sample in range(128):
        answer, _ = stream([xml(**{f"b{sample}": "c"})], form)
        assert json.loads(answer.calls[0].arguments) == {f"b{sample}": "c"}
    assert sum(spent) < 250_000


@pytest.mark.parametrize(
    ("start", "repeated", "end"),
    [
        ("<function=f><parameter=text>", "</function>", "</parameter>"),
        ("```\n", "<tool_call><function=f><parameter=text>" + "a" * 400, ""),
    ],
)
def test_looking_ahead_costs_linear_work(monkeypatch, start, repeated, end):
    unread, original = [], Reader.unread
    monkeypatch.setattr(Reader, "unread", lambda self, text: unread.append(len(text)) or original(self, text))
    stream([start, *[repeated] * 300, end], AnswerForm(parser=XmlCalls, tools=TOOLS))
    assert sum(unread) < 5 * 300 * len(repeated)


def test_a_model_that_never_closes_its_parameters_costs_linear_work(monkeypatch):
    takes, take = [], Reader.take
    monkeypatch.setattr(Reader, "take", lambda *arguments: takes.append(1) or take(*arguments))
    text = "<function=f>" + "\n<parameter=text>\na" * 300 + "\n</function>"
    answer, _ = stream([text], AnswerForm(parser=XmlCalls, tools=TOOLS))
    assert answer.calls
    assert len(takes) < 30 * 300


def test_a_model_that_loops_on_open_parameters_is_read_as_it_writes():
    pieces = ["<function=f>", *["\n<parameter=text>\na"] * 1000, "\n</function>"]
    answer, parts = stream(pieces, AnswerForm(parser=XmlCalls, tools=TOOLS))
    assert answer.calls[0].arguments.count('"text": "a"') == 1000
    assert max(map(len, parts)) < 200


def test_a_value_that_is_real_json_is_not_read_a_second_time(monkeypatch):
    monkeypatch.delattr(loose_json, "read_value")
    answer, _ = stream([xml(names="[1, 2]")], AnswerForm(parser=XmlCalls, tools=TOOLS))
    assert answer.calls[0].arguments == '{"names": [1, 2]}'
