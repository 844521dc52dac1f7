"""The tool calls of GLM-4.5 to 5.3. GLM-4.5 and 4.6 put a newline after the name, each key and each value.

<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
"""

import re

from disagg.text.formats.hermes import CLOSE, OPEN
from disagg.text.lark.rules import quoted
from disagg.text.lark.tagged_values import Layout, TaggedValuesGrammar
from disagg.text.parsers.reader import Reading
from disagg.text.parsers.reasoning import THINK, ReasoningFormat
from disagg.text.parsers.tagged_values import TaggedValuesCalls

KEY, END_KEY, VALUE, END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
THINK_ON_NEW_LINE = ReasoningFormat(THINK.open, THINK.close, lead="\n")

_NEWLINE = r'"\n"?'
_LAYOUT = Layout(KEY, (END_KEY + VALUE, f"{END_KEY}\n{VALUE}"), END_VALUE, _NEWLINE, CLOSE, "<\n")
_AFTER_NAME = re.compile(r"[\s<]")


class _Grammar(TaggedValuesGrammar):
    opening, layout = OPEN, _LAYOUT

    def calls(self, arguments: dict[str, str], parallel: bool) -> str:
        rules = self._rules
        one = rules.rule(*(f"{rules.literal(name)} {_NEWLINE} {rule}" for name, rule in arguments.items()))
        return rules.rule(one + f" ({_NEWLINE} {quoted(OPEN)} {one})*" * parallel)


class GlmCalls(TaggedValuesCalls):
    grammar, layout = _Grammar, _LAYOUT
    tags = (KEY, END_KEY, VALUE, END_VALUE, OPEN, CLOSE)
    end_tokens = ("<|observation|>", "<|user|>")
    openers = in_reasoning = (OPEN,)

    @staticmethod
    def recognizes(template: str) -> bool:
        return KEY in template

    def _read_calls(self) -> Reading[None]:
        reader = self._reader
        reader.take(len(OPEN))
        yield from reader.spaces()
        name = yield from self._name_before(_AFTER_NAME)
        yield from self._read_parameters(name)
        yield from reader.spaces()
