"""Where a chat's prompt is marked for snapshots, and how its system messages and effort reach a template."""

import itertools

import pytest

from disagg.api.chat import Chat
from disagg.checkpoint.hub import resolve
from disagg.settings.options import FrontEndOptions
from disagg.text import Tokenizer
from disagg.text.marks import _FLAG, token_marks
from disagg.text.rendering import render_turn
from disagg.text.system_messages import fit_system_messages
from tests import templates

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
SKIPS_LATE = PLAIN.replace("in messages", "in messages if m.role != 'system' or m == messages[0]")
TOOLS = [{"function": {"name": "read", "description": "Say hi to a file."}}]
CALL = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}


class InProcess:
    def render(self, template, messages, variables, markup):
        return render_turn(template, messages, {**template.defaults, **variables}, marked=True)


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer.load(resolve(str(smollm)).folder)


@pytest.fixture
def render(tokenizer):
    def render(messages, template=templates.XML, **fields):
        chat = Chat.model_validate({"messages": messages, **fields})
        return chat.render(InProcess(), tokenizer.with_template(template), FrontEndOptions())

    return render


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def loop(steps, reminder=False):
    step = [said("assistant", "", reasoning="Hm.", tool_calls=[CALL]), said("tool", "a file")]
    return [*step, said("system", "Be brief.")] * steps if reminder else step * steps


def endings(rendered, length=12):
    return [rendered.text[:at][-length:] for at in rendered.marks]


def test_the_tools_the_system_prompt_and_the_history_each_end_at_a_mark(render):
    rendered = render([said("system", "  Be kind.\n"), said("user", "hi")], tools=TOOLS)
    assert endings(rendered) == ["art|>system\n", "start|>user\n", "i<|im_end|>\n"]


def test_a_mark_lies_where_the_next_question_will_drop_the_reasoning_of_a_tool_loop(render):
    history = [said("user", "hi"), *loop(3)]
    during = render(history)
    after = render([*history, said("assistant", "Done."), said("user", "More.")]).text
    mark = during.marks[-2]
    assert "<think>\nHm." in during.text[mark - 2 : mark + 12]
    assert after.startswith(during.text[:mark])
    assert not after.startswith(during.text[: mark + 2])


@pytest.mark.parametrize("key", ["cache_control", "prompt_cache_breakpoint"])
def test_a_client_marks_the_end_of_a_part(render, key):
    parts = [{"type": "text", "text": "A long book. ", key: {"type": "ephemeral"}}, {"text": "Who dies?"}]
    assert "long book. " in endings(render([said("user", parts)]), 11)


def test_the_long_parts_before_the_first_question_end_at_a_mark(render):
    question = said("user", ["skills " * 200, "rules " * 200 + "end", "Today is Monday.", "Why?" * 300])
    rendered = render([question, said("assistant", "So."), question])
    assert endings(rendered, 9).count("rules end") == 1
    assert "s skills " not in endings(rendered, 9)


def test_only_a_clients_last_few_marks_count(render):
    parts = [{"text": f"part {number}", "cache_control": True} for number in range(1000)]
    assert endings(render([said("user", [*parts, "end"])]), 3)[1:-1] == ["996", "997", "998", "999"]


def test_flags_in_a_clients_own_text_add_no_marks(render):
    assert len(render([said("user", "hi" + _FLAG * 1000)]).marks) <= 3


def test_joining_many_system_messages_copies_the_text_once(tokenizer):
    class Counted(str):
        def __add__(self, other):
            copies.append(len(self))
            return Counted(str(self) + other)

    copies = []
    messages = [said("user", Counted("a" * 1000)), *[said("system", "b", disagg_marks=[1])] * 100]
    [joined] = fit_system_messages(messages, tokenizer.with_template(SKIPS_LATE).template(False))
    assert sum(copies) <= len(joined["content"])
    assert joined["disagg_marks"] == list(range(1003, 1301, 3))


def test_a_client_cannot_set_the_offsets_of_marks(render):
    assert render([said("user", "hi", disagg_marks="x", disagg_preamble="y")]) == render([said("user", "hi")])


@pytest.mark.parametrize("sizes", [(400, 90, 5), (90, 400, 90), (90, 90, 400), (300, 3, 3)])
def test_marks_in_tokens_lie_just_before_the_marks_in_the_text(tokenizer, sizes):
    stretches = [f"naïve{number} 🦩 " * (size // 4 + 1) + "wor" for number, size in enumerate(sizes)]
    text = "".join(stretches) + "d"
    marks = [len("".join(stretches[:count])) for count in (1, 2, 3)]
    tokens = tokenizer.encode(text, False)
    found = token_marks(marks, text, len(tokens), tokenizer)
    assert len(found) == 3 - (sizes[1] == 3)
    for at in found:
        head = tokenizer.decode(tokens[:at], False).rstrip("\ufffd")
        assert 0 <= min(mark - len(head) for mark in marks if mark >= len(head)) < 16


def test_a_truncated_prompt_has_no_marks(tokenizer):
    assert token_marks([500, 1000], "word " * 300, 20, tokenizer) == []


@pytest.mark.parametrize("template", [templates.XML, SKIPS_LATE, PLAIN], ids=["refuses", "skips", "takes"])
def test_late_system_messages_stay_in_place_so_each_turn_extends_the_last(render, template):
    start = [said("system", "First."), said("developer", "Second."), said("user", "hi")]
    turns = [render(start + loop(steps, reminder=True), template) for steps in range(4)]
    assert turns[0].text.index("First.") < turns[0].text.index("Second.")
    assert turns[-1].text.count("Be brief.") == 3
    for before, after in itertools.pairwise(turns):
        assert after.text.startswith(before.text[: before.marks[-1]])


def test_a_system_message_after_an_answer_begins_the_next_question(render):
    messages = [
        said("user", "a"),
        said("assistant", "b"),
        said("system", "c"),
        said("system", "d"),
        said("user", "e"),
    ]
    assert render(messages, SKIPS_LATE).text == "<user>a<assistant>b<user>c\n\nd\n\ne"
    assert render(messages, PLAIN).text == "<user>a<assistant>b<system>c<system>d<user>e"


@pytest.mark.parametrize(
    ("asked", "given"),
    [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
)
def test_an_effort_that_the_template_lacks_becomes_the_nearest_that_it_has(render, asked, given):
    picky = "{{ raise_exception('no') if reasoning_effort not in ('low', 'medium', 'xhigh') }}"
    picky += "{{ reasoning_effort }}"
    assert render([said("user", "hi")], picky + PLAIN, reasoning_effort=asked).text == f"{given}<user>hi"
