"""Properties of grammars and parsers, each checked for one seed at a time.

To search longer: python -m tests.disagg.text.properties {schemas,patterns,texts,fuzz} SECONDS [FIRST_SEED]
"""

import functools
import itertools
import json
import random
import re
import sys
import time
import traceback
from collections import Counter

import jsonschema
import llguidance
import numpy as np

from disagg import StructuredOutputsParams
from disagg.errors import InvalidRequestError
from disagg.text import guard
from disagg.text.answer import AnswerForm, Tool
from disagg.text.formats import reasoning_for
from disagg.text.formats.dsml import DsmlCalls
from disagg.text.formats.gemma4 import Gemma4Calls
from disagg.text.formats.glm import GlmCalls
from disagg.text.formats.harmony import HarmonyCalls
from disagg.text.formats.hermes import HermesCalls
from disagg.text.formats.lfm2 import Lfm2Calls
from disagg.text.formats.llama import LlamaCalls
from disagg.text.formats.minimax import MinimaxCalls
from disagg.text.formats.qwen_xml import XmlCalls
from disagg.text.grammar.writing import answer_grammar
from disagg.text.schema.document import Document
from disagg.text.schema.parameters import Parameters
from tests.disagg.text.test_parsers import TOOLS, stream
from tests.disagg.text.writers import SPECIAL_TAGS, WRITERS, harmony, lfm2, together
from tests.schemas import random_object, random_pattern, random_schema

END = 256
MARKUP = [
    *("<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=text>", "<parameter=count>"),
    *(
        "</parameter>",
        "\n</parameter>",
        "<think>",
        "</think>",
        "<|python_tag|>",
        '{"name": "f", "arguments": ',
    ),
    *(
        "`",
        "``",
        "```",
        "\n```\n",
        "\n~~~~\n",
        "    ",
        "> ",
        "\n",
        "\n",
        " ",
        "\\",
        "\\u00",
        "\\ud83d",
        "word",
    ),
    *SPECIAL_TAGS,
    "</｜DSML｜parameter>",
    *"\"'{}[]()=,:<1é",
]


class _Bytes:
    """A vocabulary of the 256 bytes and an end token."""

    tokens = (*(bytes([byte]) for byte in range(256)), b"\xff<end>")
    bos_token_id, eos_token_id = None, END

    def __call__(self, text):
        return list(text.encode())


@functools.cache
def _vocabulary():
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes()))


class Model:
    """Writes under the grammar of a request, and reads an answer as the server would."""

    def __init__(self, form, schema=None):
        self._form, self._wanted = form, None if schema is None else StructuredOutputsParams(json=schema)
        self._matcher = llguidance.LLMatcher(_vocabulary(), answer_grammar(self._wanted, form), log_level=0)
        if "Regex is empty" in self._matcher.get_error():  # a format and a pattern that exclude each other
            raise InvalidRequestError(self._matcher.get_error())
        assert not self._matcher.is_error(), self._matcher.get_error()[:300]

    def accepts(self, text):
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    def babble(self, rng, phrases=MARKUP, most=600):
        """Draws any byte that it may, and likes the phrases. None if the answer does not end."""
        matcher, written, planned = self._matcher.deep_copy(), [], []
        while len(written) < most:
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), (bytes(written), matcher.get_error())
            may = np.flatnonzero(bits).tolist()
            if not planned or planned[0] not in may:
                options = [list(phrase.encode()) for phrase in phrases if phrase.encode()[0] in may]
                options += [[END]] * (END in may)
                planned = rng.choice(options) if options and rng.random() < 0.7 else [rng.choice(may)]
            if (token := planned.pop(0)) == END:
                return bytes(written).decode()
            matcher.consume_token(token)
            written.append(token)
        return None

    def read(self, text, reason="stop"):
        return stream([text], self._form, reason, structured_outputs=self._wanted)[0]


def _with_bare_keys(value, dumps):
    """The value in Gemma's notation. A text with an escape keeps JSON's quotes, as a pattern requires."""
    if isinstance(value, dict):
        keys = {key: key if re.fullmatch(r"""[^\s"'<:,{}\[\]\\]+""", key) else dumps(key) for key in value}
        return "{" + ",".join(f"{keys[key]}:{_with_bare_keys(value[key], dumps)}" for key in value) + "}"
    if isinstance(value, list):
        return f"[{','.join(_with_bare_keys(each, dumps) for each in value)}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) and "\\" not in dumps(value) else dumps(value)


def spelled(parser, schema, value, escaped=False):
    """The value as an answer, or as the arguments of a call."""
    dumps = functools.partial(json.dumps, ensure_ascii=escaped)
    if parser is Gemma4Calls:
        return f"<|tool_call>call:f{_with_bare_keys(value, dumps)}<tool_call|>"
    if parser in (XmlCalls, GlmCalls, MinimaxCalls):
        kinds = Parameters(Document(schema, False, 10**6))
        bare = {key: kinds.type(key).bare and each is not None for key, each in value.items()}
        return WRITERS[parser](**{key: each if bare[key] else dumps(each) for key, each in value.items()})
    if parser is DsmlCalls:
        kinds = Parameters(Document(schema, False, 10**6))
        text = WRITERS[parser](
            **{key: each if kinds.type(key).bare else [key] for key, each in value.items()}
        )
        for key, each in value.items():
            text = text.replace(f">{json.dumps([key], ensure_ascii=False)}<", f">{dumps(each)}<")
        return text
    if parser is Lfm2Calls:
        keys = {key: key if re.fullmatch(r"""[^\s()\[\],='"<>]+""", key) else dumps(key) for key in value}
        return lfm2().replace("()", f"({', '.join(f'{keys[key]}={dumps(value[key])}' for key in value)})")
    if parser is HermesCalls:
        return f'<tool_call>\n{{"name": "f", "arguments": {dumps(value)}}}\n</tool_call>'
    if parser is LlamaCalls:
        return f'{{"name": "f", "parameters": {dumps(value)}}}'
    return WRITERS.get(parser, harmony)().replace("{}", dumps(value)) if parser else dumps(value)


def model_for(parser, schema, strict=True):
    if parser is None:
        return Model(AnswerForm(), schema)
    thinking, tools = "optional" if parser is HarmonyCalls else "none", {"f": Tool(schema, strict)}
    reasoning = reasoning_for("", "auto", parser)
    return Model(AnswerForm(thinking, True, parser, tools, True, parallel=False, reasoning=reasoning))


def value_in(model, text):
    answer = model.read(text)
    assert answer.calls == answer.begun, text
    return json.loads(answer.calls[0].arguments if answer.calls else answer.content)


def _pattern(validator, pattern, value, schema):
    """In JSON Schema's dialect, unlike Python's, \\w and \\d match ASCII alone."""
    if isinstance(value, str) and not re.search(pattern, value, re.ASCII):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _one_of(validator, *arguments):
    """A value may fit two branches if its format rules one out. Elsewhere, formats are not checked."""
    check = jsonschema.Draft202012Validator.VALIDATORS["oneOf"]
    if list(check(validator.evolve(format_checker=jsonschema.FormatChecker()), *arguments)):
        yield from check(validator, *arguments)


Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"pattern": _pattern, "oneOf": _one_of}
)


_LEFT_TO_THE_GUARD = "oneOf|uniqueItems|minProperties"


def schemas(seed):
    """A valid value is allowed, the guard agrees with `jsonschema`, and it is seldom needed."""
    rng, definitions, counts = random.Random(seed), {}, Counter()
    parser = [None, *WRITERS, HarmonyCalls][seed % (2 + len(WRITERS))]
    schema, value = (random_object if parser else random_schema)(rng, definitions)
    schema = schema | {"$defs": definitions}
    validator = Validator(schema)
    try:
        model = model_for(parser, schema)
    except InvalidRequestError as error:
        if validator.is_valid(value) and not re.search("keyword if|is empty", str(error)):
            raise AssertionError(schema) from error
        return Counter(refused=1)
    if validator.is_valid(value):
        shuffled = dict(rng.sample(list(value.items()), len(value))) if parser else value
        text = spelled(parser, schema, shuffled, rng.random() < 0.5)
        assert model.accepts(text), (schema, text)
        assert value_in(model, text) == value, (schema, text)
        counts["allowed"] += 1
    for other in (value, random_schema(rng, {})[1], random_object(rng, {})[1]):
        objection = guard.objection(guard.Claim("it", json.dumps(other), schema))
        assert (objection is None) == validator.is_valid(other), (schema, other, objection)
    for text in filter(None, (model.babble(rng) for _ in range(4))):
        found = value_in(model, text)
        objection = guard.objection(guard.Claim("it", json.dumps(found), schema))
        assert (objection is None) == validator.is_valid(found), (schema, text)
        assert not objection or re.search(_LEFT_TO_THE_GUARD, json.dumps(schema)), (schema, text)
        counts["objected" if objection else "finished"] += 1
    return counts


def patterns(seed):
    """A grammar allows exactly the strings in which Python finds a pattern with look-aheads."""
    rng = random.Random(seed)
    pattern = rng.choice(["", "^"]) + random_pattern(rng)
    model, counts = model_for(None, {"type": ["string", "null"], "pattern": pattern}), Counter()
    for text in ("".join(each) for size in range(5) for each in itertools.product("ab.", repeat=size)):
        found = bool(re.search(pattern, text))
        assert model.accepts(json.dumps(text)) == found, (pattern, text)
        counts["found" if found else "missed"] += 1
    return counts


def _parsed(text, form, rng, reason="stop"):
    """The answer, which must be the same whole, a character at a time and cut at random."""
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(1, 6)))
    results = []
    for pieces in ([text], list(text), [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]):
        answer, _ = stream(pieces, form, reason)
        begun = [(call.name, call.arguments) for call in answer.begun]
        results.append((answer.reasoning, answer.content, begun))
        assert results[-1] == results[0], (text, pieces)
    return answer


def _visible(text):
    return "".join(text.split())


def _shown(rng, write):
    """Text that shows a call without making it."""
    call = write(text="rm -rf", count=2)
    line, fence = call.replace("\n", ""), rng.choice(["```", "````", "~~~"])
    return rng.choice(
        [
            f"{rng.choice(['', '- ', '1. '])}{fence}{rng.choice(['', 'xml'])}\n{call}\n{fence}\n",
            f"````\n```\n{call}\n```\n````\n",
            f"Write `{line}` or `` `{line}` ``.\n",
            "Like so:\n"
            + "".join(
                f"{prefix}{each}\n" for prefix in [rng.choice(["    ", "> "])] for each in call.split("\n")
            ),
            "The tag <function=f> names it, and `ls` < 2.\n",
        ]
    )


def texts(seed):
    """Only the calls that are made are found, and every other character is kept, also under a grammar."""
    rng = random.Random(seed)
    parser, write = rng.choice(list(WRITERS.items()))
    before, thought, value = ("".join(_shown(rng, write) for _ in range(rng.randrange(3))) for _ in range(3))
    value = rng.choice([value, write(text="a", count=1), "</think>", "#include <functional>"])
    if parser in (GlmCalls, MinimaxCalls, DsmlCalls):  # these cannot write the end of a value inside one
        value = value.replace(parser.layout.end_value, "")
    made = [{"text": value, "count": 3}, {"count": 4}][: rng.randrange(2 if parser is LlamaCalls else 3)]
    calls = together(write(**arguments) for arguments in made)
    if rng.random() < 0.3:
        thought += f"{write(count=9)}\nOr not."
    text = f"{thought}</think>\n\n{before}{calls}"
    answer = _parsed(text, AnswerForm("open", True, parser, TOOLS), rng)
    assert [json.loads(call.arguments) for call in answer.begun] == made, text
    assert answer.reasoning == thought.strip(), text
    assert answer.content == (before.strip() if made else before.lstrip()), text
    model = _with_strict_tools(parser)
    if "</parameter>" not in value or value.startswith("<tool_call>"):  # it shows a call in the usual layout
        assert model.accepts(text), text
        assert [json.loads(call.arguments) for call in model.read(text).begun] == made, text
    if text := model.babble(rng, [*MARKUP, calls or "x"]):
        answer = model.read(text)
        assert answer.calls == answer.begun, text
        for call in answer.calls:
            jsonschema.validate(json.loads(call.arguments), TOOLS[call.name].parameters)
    return Counter(calls=len(made), finished=bool(text))


@functools.cache
def _with_strict_tools(parser):
    return Model(AnswerForm("open", True, parser, {"f": TOOLS["f"]._replace(strict=True)}))


# A block with no calls is dropped.
_EMPTY_BLOCK = re.compile(
    r"<\|tool_calls_section_begin\|>\s*<\|tool_calls_section_end\|>"
    r"|<\|tool_call_start\|>\s*\[?\s*(\]|<\|tool_call_end\|>)"
)


def fuzz(seed):
    """No jumble raises, depends on its cuts, gives a call that is not JSON, or loses a word."""
    rng = random.Random(seed)
    parser, write = rng.choice(list(WRITERS.items()))
    pieces = []
    for _ in range(rng.randrange(1, 12)):
        call = write(text=rng.choice(MARKUP), names=[rng.choice(MARKUP)])
        start, end = sorted(rng.choices(range(len(call) + 1), k=2))
        pieces.append(
            rng.choice([call, call[:end], call[start:], call[:start] + call[end:], *rng.sample(MARKUP, 6)])
        )
    text, reason = "".join(pieces), rng.choice(["stop", "stop", "length"])
    thinking = rng.choice(["none", "open", "optional"])
    form = AnswerForm(thinking, rng.random() < 0.5, parser, TOOLS, only_these=rng.random() < 0.3)
    answer = _parsed(text, form, rng, reason)
    for call in answer.calls:
        assert isinstance(json.loads(call.arguments), dict), text
    if reason == "stop" and not (answer.calls or _EMPTY_BLOCK.search(text)):
        kept, given = (
            re.sub("</?think>", "", _visible(each)) for each in (answer.reasoning + answer.content, text)
        )
        assert kept == given, text
    return Counter(calls=len(answer.calls), broken=len(answer.begun) - len(answer.calls))


def main(name, seconds, first_seed=0):
    check, totals = {"schemas": schemas, "patterns": patterns, "texts": texts, "fuzz": fuzz}[name], Counter()
    deadline, seeds = time.monotonic() + float(seconds), itertools.count(int(first_seed))
    while time.monotonic() < deadline and totals["failed"] < 5:
        seed = next(seeds)
        try:
            totals += check(seed) + Counter(seeds=1)
        except Exception:
            totals["failed"] += 1
            print(f"seed {seed}: {traceback.format_exc(-1)}")
    print(dict(totals))
    return bool(totals["failed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
