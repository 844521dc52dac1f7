"""A chat's pictures reach its template as parts where it takes them, and are found again in the prompt."""

import pytest

from disagg.api.chat import Chat
from disagg.api.openai.bodies import validate
from disagg.errors import InvalidRequestError
from disagg.settings.options import FrontEndOptions
from disagg.text import Tokenizer
from disagg.text.pictured_template import Markup, PicturedTemplate, flag
from disagg.text.rendering import render_turn

MARKUP = Markup("<pad>", "<start><pad><end>")
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
PARTS = """{% for part in m.content %}{{ "[<pad>]" if part.type == "image" else part.text }}{% endfor %}"""
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"


def source(content):
    return "{% for m in messages %}{{ m.role }}:" + content + ";{% endfor %}{{ '>' * add_generation_prompt }}"


class InProcess:
    def render(self, template, messages, variables, markup):
        chosen = PicturedTemplate(template.source, markup) if markup else template
        return render_turn(chosen, messages, variables, marked=True)


@pytest.fixture(scope="module")
def render(smollm):
    tokenizer = Tokenizer.load(smollm)

    def render(content, *messages, **fields):
        chat = validate(Chat, {"messages": messages, **fields})
        chat.place_pictures([None] * (count := len(chat.attachments())))
        own = tokenizer.with_template(source(content))
        return chat.render(InProcess(), own, FrontEndOptions(), MARKUP if count else None)

    return render


def user(*content):
    return {"role": "user", "content": list(content)}


def test_a_template_that_takes_parts_gets_them(render):
    assert render(EITHER, user("a", "b", IMAGE, IMAGE, "c")).text == "user:a\nb[<pad>][<pad>]c;>"


def test_any_other_template_gets_the_models_markup(render):
    assert render("{{ m.content }}", user("a", IMAGE, "c")).text == "user:a<start><pad><end>c;>"


def test_a_template_that_takes_only_parts_gets_text_as_a_part(render):
    assert render(PARTS, user("a")).text == "user:a;>"
    assert render(PARTS, user("a"), user(IMAGE)).text == "user:a;user:[<pad>];>"


def test_a_clients_own_placeholders_and_flags_are_text(render):
    rendered = render(EITHER, user(f"<pad>{flag(0)}"), user(flag(7), IMAGE, "<pad>", IMAGE))
    assert rendered.text.count("<pad>") == 4
    assert rendered.pictures == {1: 0, 3: 1}


def test_pictures_follow_their_results_into_the_order_of_the_calls(render):
    calls = [{"id": name, "type": "function", "function": {"name": "f", "arguments": "{}"}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": [IMAGE]} for name in "ba"]
    rendered = render(EITHER, user("Hi"), {"role": "assistant", "tool_calls": calls}, *results)
    assert rendered.pictures == {0: 1, 1: 0}
    assert rendered.text.endswith("tool:[<pad>];tool:[<pad>];>")


def test_marks_lie_where_the_client_put_them(render):
    marked = {"cache_control": {"type": "ephemeral"}}
    text, marks, _ = render(EITHER, user("a", IMAGE | marked, {"type": "text", "text": "b"} | marked, "c"))
    assert [text[:mark] for mark in marks][1:] == ["user:a[<pad>]", "user:a[<pad>]b", "user:a[<pad>]b\nc;"]


def test_a_message_with_a_picture_can_be_continued(render):
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert render(EITHER, user(IMAGE, "It is"), **fields).text == "user:[<pad>]It is"


def test_a_tools_picture_is_dropped_with_its_result(render):
    result = {"role": "tool", "tool_call_id": "a", "content": [IMAGE]}
    rendered = render("{{ m.content if m.role != 'tool' }}", user("Hi"), result, user(IMAGE))
    assert rendered.pictures == {0: 1}


def test_a_users_picture_that_the_template_drops_is_refused(render):
    with pytest.raises(InvalidRequestError, match="has 1 images, but its template shows 0"):
        render("{{ m.content if loop.last }}", user(IMAGE), user("a"))
