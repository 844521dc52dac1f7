"""The shortcuts of the templates' environment give what Jinja's own sandboxed environment gives."""

import jinja2
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from disagg.text.template import ChatTemplate

VARIABLES = {"schema": {"type": "array", "items": 1, "pop": 2, "_own": 3}}
SETUP = "{% set state = namespace(found=1, spell='{0.__class__}'.format) %}{% for each in 'ab' %}"


def outcome(template):
    try:
        return template.render(VARIABLES)
    except jinja2.TemplateError as error:
        return repr(error)


@pytest.mark.parametrize(
    "expression",
    [
        *("state.found", "state.missing.more", "state._Namespace__attrs.found", "state.spell(1)"),
        *("loop.index0", "loop.previtem", "loop._iterable[0]", "loop.__class__.__name__"),
        *("schema.type", "schema.items() | list", "schema.pop('type')", "schema._own", "schema.missing"),
    ],
)
def test_a_lookup_is_as_in_jinja(expression):
    source = SETUP + "{{ " + expression + " }}{% endfor %}"
    expected = outcome(ImmutableSandboxedEnvironment().from_string(source))
    assert outcome(ChatTemplate(source, {}).compiled) == expected


def test_a_scan_of_the_chat_needs_no_checks(monkeypatch):
    monkeypatch.delattr(ImmutableSandboxedEnvironment.__base__, "getattr")
    monkeypatch.delattr(jinja2.Environment, "getattr")
    source = SETUP + "{{ state.found }}{{ loop.index0 }}{{ schema.type }}{% endfor %}"
    assert outcome(ChatTemplate(source.replace(".format", ""), {}).compiled) == "10array11array"
