"""A budget ends the reasoning where the parser reads an end, and the tokens alone decide where."""

import random

import numpy as np
import pytest

from disagg import SamplingParams, StructuredOutputsParams
from disagg.protocol.messages import Order, Tokens
from disagg.protocol.step import Choice, SeqOutput
from disagg.simulation.engines import fake_engine
from disagg.text.answer import AnswerForm
from disagg.text.formats import REASONING
from disagg.text.formats.hermes import HermesCalls
from disagg.text.formats.qwen_xml import XmlCalls
from disagg.text.grammar.writing import answer_grammar
from disagg.text.reasoning_limit import reasoning_limit
from tests.disagg.text.test_grammar import model  # noqa: F401 (a fixture)
from tests.disagg.text.test_parsers import TOOLS, stream
from tests.disagg.text.unboxed import Late
from tests.disagg.text.writers import hermes, xml

OPENED, OPTIONAL = AnswerForm("open", True), AnswerForm("optional", True)
LONG = "so we go on and on " * 4


class Thinker:
    """A model that writes its script until a token is forced on it, and answers once the tag is closed."""

    def __init__(self, tokenizer, constraints):
        self.tokenizer, self.constraints = tokenizer, constraints

    def encode(self, text):
        return self.tokenizer.encode(text, False)

    def limit(self, budget, form, prompt="<think>", max_tokens=1000, **fields):
        params = SamplingParams(thinking_token_budget=budget, **fields)
        return reasoning_limit(params, max_tokens, self.encode(prompt), form, self.tokenizer)

    def params(self, budget, form, wanted=None, **fields):
        grammar = answer_grammar(wanted and StructuredOutputsParams(**wanted), form)
        limit = self.limit(budget, form, structured_outputs=wanted)
        return SamplingParams(
            reasoning_limit=limit, structured_outputs=grammar and {"grammar": grammar}, **fields
        )

    def write(self, params, script):
        """Return the text. At each token, a new constraint must agree with the one that has followed."""
        constraint, tokens, planned = self.constraints(params), [], self.encode(script)
        close = REASONING[params.reasoning_limit.reasoning].close
        while planned is None or planned:
            mask = constraint.mask(tokens, 0)
            assert self.constraints(params).mask(tokens, 0) == mask
            may = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()
            if planned and (not mask or planned[0] in may):
                tokens.append(planned.pop(0))
                continue
            [forced], planned = may, None
            tokens.append(forced)
            if self.tokenizer.decode(tokens, False).endswith(close):
                break
        return self.tokenizer.decode(tokens, False)


@pytest.fixture
def thinker(model):  # noqa: F811
    return Thinker(*model)


@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize("form", [OPENED, OPTIONAL], ids=["by the prompt", "by the model"])
def test_the_reasoning_gets_exactly_its_budget(thinker, form, budget):
    opening = "<think>" * (form is OPTIONAL)
    kept = thinker.tokenizer.decode(thinker.encode(LONG)[:budget])
    assert thinker.write(thinker.params(budget, form), opening + LONG) == f"{opening}{kept}\n</think>"


@pytest.mark.parametrize("wanted", [None, {"choice": ["yes"]}])
@pytest.mark.parametrize(
    ("name", "close"), [("gemma4", "\n<channel|>"), ("mistral", "[/THINK]"), ("openai_gptoss", "<|end|>")]
)
def test_each_format_is_closed_with_its_own_tag(thinker, name, close, wanted):
    form, opening = AnswerForm("optional", True, reasoning=REASONING[name]), REASONING[name].open
    kept = thinker.tokenizer.decode(thinker.encode(" " + LONG)[:7])
    assert thinker.write(thinker.params(7, form, wanted), f"{opening} {LONG}") == opening + kept + close


def test_harmony_may_answer_after_its_budget_but_not_reason_again(thinker):
    channels = REASONING["openai_gptoss"]
    params = thinker.params(0, AnswerForm("optional", True, reasoning=channels))
    closed = f"{channels.open}<|end|><|start|>assistant"
    answer = f"{closed}<|channel|>final<|message|>{LONG}"
    assert thinker.write(params, answer) == answer
    assert thinker.write(params, closed + channels.open + LONG) == f"{closed}{channels.open}<|end|>"


@pytest.mark.parametrize(
    ("form", "script"),
    [(OPTIONAL, f"No {LONG} <think> {LONG}"), (OPENED, f"a</think>{LONG}<think>{LONG}")],
    ids=["never opened", "closed in time"],
)
def test_an_answer_is_left_alone(thinker, form, script):
    assert thinker.write(thinker.params(12, form), script) == script


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("parser", "write"), [(XmlCalls, xml), (HermesCalls, hermes)])
def test_the_close_is_read_wherever_the_budget_ends(thinker, parser, write, strict):
    form = AnswerForm("open", True, parser, {"f": TOOLS["f"]._replace(strict=strict)})
    script = f"猫 a\n```\nx <\n```\n{write(text='</think>' if strict else 'a', count=12)}\nOr {LONG}"
    for budget in range(0, len(thinker.encode(script)) - len(thinker.encode(LONG)), 4):
        text = thinker.write(thinker.params(budget, form), script)
        answer, _ = stream([text + "\n\nDone"], form, "stop")
        assert answer.content == "Done", text
        assert not answer.begun, text
        assert script.startswith(answer.reasoning), text
        assert "on and on" not in answer.reasoning


def test_a_call_that_ends_the_reasoning_is_not_cut(thinker):
    form, script = AnswerForm("open", True, XmlCalls, TOOLS), xml(text=LONG, count=1)
    assert thinker.write(thinker.params(30, form), script) == script


def test_no_second_tag_follows_a_call_that_was_broken_off(thinker):
    script = f"<tool_call>\n<function=f>\n<parameter=text>\na</think>{xml(text='b')} {LONG}"
    assert thinker.write(thinker.params(45, AnswerForm("open", True, XmlCalls, TOOLS)), script) == script


def test_the_close_overrides_bans_and_leads_into_a_grammar(thinker):
    close = [[token] for token in thinker.encode("\n</think>") if token not in thinker.encode(LONG)[:3]]
    params = thinker.params(3, OPENED, {"choice": ["yes"]}, bad_words=close)
    assert thinker.write(params, LONG).endswith("\n</think>")


def test_a_sample_far_from_its_budget_has_no_mask_and_no_job(thinker, monkeypatch):
    monkeypatch.delattr(type(thinker.constraints.sandbox), "submit")
    constraint = thinker.constraints(thinker.params(10, OPENED))
    assert constraint.mask([5] * 7, 0) == b""
    assert constraint.masks_after([5] * 4) == [b""] * 2
    assert constraint.is_free(9)
    assert not constraint.is_free(10)


def test_an_engine_runs_ahead_except_around_the_close(thinker):
    engine = fake_engine("decode", None, 600, 1e-3, thinker.constraints)
    params = thinker.params(10, OPENED, max_tokens=40)
    engine.handle(Order(1, (0, 0, 0), [70], {0: []}, params, "never", None), 0)
    launched, ahead, tokens = [], [], []
    while len(tokens) < 40:
        while len(launched) < 2 and (step := engine.advance(0, launch=True)):
            ahead.append(bool(launched))
            launched.append(step)
        [output] = draw(launched.pop(0), engine, [70] * 41)
        tokens.append(output.drawn[0].token)
        engine.finish([output], 1e-3, 0)
    close = thinker.encode("\n</think>")
    assert tokens == [70] * 10 + close + [70] * (30 - len(close))
    assert all(ahead[1:10])
    assert all(ahead[11 + len(close) :])


def run_together(engine, orders, script, between_steps):
    """Return each order's tokens. The model writes `script`, or else the last token that it may."""
    for order in orders:
        engine.handle(order, 0)
    launched, answers = [], {order.ticket: [] for order in orders}
    for _ in range(20_000):
        between_steps()
        while len(launched) < 2 and (step := engine.advance(0, launch=True)):
            launched.append(step)
        if launched:
            engine.finish(draw(launched.pop(0), engine, script), 1e-3, 0)
        for message in engine.outbox:
            for ticket, _, choice in message.drawn if isinstance(message, Tokens) else ():
                answers[ticket].append(choice.token)
        engine.outbox.clear()
        if all(len(answers[order.ticket]) == order.params.max_tokens for order in orders):
            return answers
    raise AssertionError("the engine is stuck")


def draw(step, engine, script):
    """Return the outputs of the engine's oldest step."""

    def output(end, masks):
        allowed, planned = [int.from_bytes(mask or b"", "little") for mask in masks], script[end - 1]
        tokens = [planned if not may or may >> planned & 1 else may.bit_length() - 1 for may in allowed]
        return SeqOutput(end, list(map(Choice, tokens)))

    streams = [
        output(seq.computed + 1, step.streams.masks.get(seq.id, [b""])) for seq in engine.oldest_step.streams
    ]
    return streams + [output(item.end, [request.mask for request in item.requests]) for item in step.inputs]


@pytest.mark.parametrize("model", ["spelled"], indirect=True)
@pytest.mark.parametrize("seed", range(3))
def test_neither_preemption_nor_a_late_sandbox_moves_the_close(thinker, monkeypatch, seed):
    rng, script, orders = random.Random(seed), thinker.encode("猫 " * 3 + LONG * 3), []
    for ticket, budget in enumerate(rng.sample(range(30), 6)):
        wanted = {"regex": "a{99}"} if ticket % 2 else None
        params = thinker.params(budget, OPENED, wanted, max_tokens=48)
        orders.append(Order(ticket, (0, 0, ticket), [70 + ticket], {0: []}, params, "never", None))
    roomy = fake_engine("decode", None, 600, 1e-3, thinker.constraints)
    expected = run_together(roomy, orders, script, lambda: None)
    assert all("\n</think>" in thinker.tokenizer.decode(each, False) for each in expected.values())

    sandbox = Late(thinker.constraints.sandbox.service)
    monkeypatch.setattr(thinker.constraints, "sandbox", sandbox)
    monkeypatch.setattr(sandbox.news, "wait_for", lambda *_: None)
    tight = fake_engine("decode", None, 600, 1e-3, thinker.constraints, page_size=4, num_pages=24)
    assert (
        run_together(tight, orders, script, lambda: rng.random() < 0.5 and sandbox.end_one(rng)) == expected
    )
    assert tight.usage().preemptions


def test_reasoning_in_the_prompt_counts(thinker):
    spent = len(thinker.encode(LONG))
    for form in (None, OPENED):
        limit = thinker.limit(spent + 2, form, f"<think>a</think><think>{LONG}")
        assert limit.tokens == 2
        assert limit.open


@pytest.mark.parametrize("prompt", ["Hi", "<think>a</think>", "What is <think>?<|im_start|>assistant\n"])
def test_a_completion_is_not_taken_to_be_reasoning(thinker, prompt):
    assert not thinker.limit(0, None, prompt).open


def test_a_budget_that_cannot_matter_is_dropped(thinker):
    assert thinker.limit(-1, OPENED) is None
    assert thinker.limit(None, OPENED) is None
    assert thinker.limit(1000, OPENED) is None
    assert thinker.limit(0, AnswerForm()) is None
    assert thinker.limit(0, None, structured_outputs={"json_object": True}) is None
