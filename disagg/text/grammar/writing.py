"""Writes one grammar for a whole answer: its reasoning, and then its calls or its structured output."""

import functools
import json
from typing import Any

from disagg.errors import InvalidRequestError
from disagg.protocol.sampling_params import StructuredOutputsParams
from disagg.text.answer import AnswerForm, Tool, schema_of
from disagg.text.grammar.free_text import FreeText
from disagg.text.grammar.inputs.terminal import input_terminal
from disagg.text.lark.calls import CallGrammar
from disagg.text.lark.rules import TEXT, Rules, check_size, quoted
from disagg.text.lark.values import Values
from disagg.text.parsers.custom_input import INPUT
from disagg.text.schema.document import Document, Schema

MAX_DEPTH = 64
MAX_STEPS = 1_000_000  # for all of a request's schemas

_OBJECT = {"type": "object"}
_GAP = r"/[ \n]{1,2}/"


def answer_grammar(wanted: StructuredOutputsParams | None, form: AnswerForm) -> str | None:
    """Returns the grammar of an answer, as llguidance's list of grammars in JSON; None if it is free."""
    if not (wanted or form.constrains_calls):
        return None
    return _Writer(form).write(wanted)


class _Writer:
    def __init__(self, form: AnswerForm) -> None:
        self._form, self._rules = form, Rules()
        self._steps, self._bytes = MAX_STEPS, 0
        self._needed: dict[str, str] = {}

    def write(self, wanted: StructuredOutputsParams | None) -> str:
        form, rules, reasoning = self._form, self._rules, self._form.reasoning
        value = self._structured(wanted) if wanted and not form.must_call else None
        if reasoning.messages:
            calls, free = self._calls()[1] if form.parser else None, not (wanted or form.must_call)
            start = reasoning.messages(rules).answer(form.thinking != "none", value, calls, free)
            return rules.finish(start, self._needed)
        lead = f"{quoted(reasoning.lead)}? " if reasoning.lead else ""
        start = answer = rules.rule(*[value] if value else [])
        if form.parser:
            opening, rest = self._calls()
            first = rules.terminal(lead * (form.thinking == "none") + quoted(opening))
            rules.add(answer, f"{first} {rest}" if wanted or form.must_call else self._free(opening, rest))
            if self._grammar.untagged:
                rules.add(answer, rest)
        if form.thinking != "none" and form.parser:
            thoughts = FreeText(rules, form.parser, [])
            start = rules.rule(f"{thoughts.through_reasoning(reasoning.close)} {_GAP}? {answer}")
            # Calls in the reasoning are the answer if the output ends with them. If not, they are reasoning.
            rules.add(start, early_calls := rules.rule(f"{thoughts.through(opening)} {rest}"))
            rules.add(start, f"{early_calls} {start}")
        elif form.thinking != "none":
            start = f"{rules.shortest(f'{TEXT} {quoted(reasoning.close)}')} {_GAP}? {answer}"
        if form.thinking == "optional":
            start = f"{rules.terminal(lead + quoted(reasoning.open))} {start} | {answer}"
        return rules.finish(start, self._needed)

    def _free(self, opening: str, rest: str) -> str:
        """Returns the rule for free text, and perhaps calls after it."""
        form = self._form
        assert form.parser
        reserved = [self._grammar.untagged] if self._grammar.untagged else []
        reserved += [form.reasoning.open] * (form.thinking == "optional")
        text = FreeText(self._rules, form.parser, reserved)
        return self._rules.rule(text.to_the_end(), f"{text.through(opening)} {rest}")

    def _value(self, schema: Schema, strict: bool, tool: str | None = None) -> str:
        """Returns the rule for a structured answer, or for the arguments of `tool`."""
        _check_depth(schema)
        self._bytes += len(json.dumps(schema))
        check_size(self._bytes)
        document = Document(schema, strict, self._steps)
        values = (self._grammar.values if tool else Values)(self._rules, document, ordered=tool is None)
        notation = self._grammar.notation(values) if tool else values.json
        try:
            rule = values.write([schema, _OBJECT] if tool else [schema], notation)
        except RecursionError:
            raise InvalidRequestError("the schema is too deep: its references nest too far") from None
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{tool}: {error}", "tools") if tool else error from None
        self._steps = document.steps
        self._needed[rule] = f"no arguments fit {tool}" if tool else "no value fits it"
        return rule

    def _structured(self, wanted: StructuredOutputsParams) -> str:
        if (schema := schema_of(wanted)) is not None:
            return self._value(schema, strict=True)
        if wanted.choice is not None:
            return self._rules.rule(*map(self._rules.literal, wanted.choice))
        if wanted.regex is not None:
            return self._rules.other(regex=wanted.regex)
        return self._rules.other(grammar=wanted.grammar)

    @functools.cached_property
    def _grammar(self) -> CallGrammar:
        assert self._form.parser
        return self._form.parser.grammar(self._rules)

    def _calls(self) -> tuple[str, str]:
        """Returns the text that opens a call, and the rule for all that follows it."""
        arguments = {name: self._arguments(name, tool) for name, tool in self._form.tools.items()}
        return self._grammar.opening, self._grammar.calls(arguments, self._form.parallel)

    @functools.cached_property
    def _any_arguments(self) -> str:
        return self._grammar.any_arguments(
            lambda schema: self._value(schema, False, "a tool that is not strict")
        )

    def _arguments(self, name: str, tool: Tool) -> str:
        if tool.loose:
            return self._any_arguments
        if not tool.grammar:
            return self._value(tool.parameters, tool.strict, name)
        return self._grammar.only_input(
            INPUT, functools.partial(input_terminal, self._rules, name, tool.grammar)
        )


def _check_depth(schema: Schema) -> None:
    level: list[Any] = [schema]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in inner for value in values if isinstance(value, dict | list)]
    if level:
        raise InvalidRequestError(f"a schema is nested more than {MAX_DEPTH} levels deep")
