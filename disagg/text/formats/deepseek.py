"""The tool calls of DeepSeek-V3.1, and of V3 and R1. A turn's calls lie between `SECTION` and `END_SECTION`.

V3.1:
<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{...}<｜tool▁call▁end｜>

V3 and R1:
<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME
```json
{...}
```<｜tool▁call▁end｜>
"""

import json
import re
from typing import Any, ClassVar

from disagg.text.lark.calls import CallGrammar
from disagg.text.lark.rules import quoted
from disagg.text.parsers.calls import CallParser
from disagg.text.parsers.loose_json import read_json
from disagg.text.parsers.reader import Reading

SECTION, END_SECTION = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEPARATOR, END_CALL = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"

_FENCE, _END_FENCE = "```json", "```"
_AFTER_NAME = re.compile(r"[\s<]")
_JOINS_ARGUMENTS = re.compile(r"""arguments['"]\]\s*\+""")  # a template that has this needs arguments as text


class _Grammar(CallGrammar):
    opening = SECTION
    around: ClassVar[tuple[str, str, str]] = "", SEPARATOR, ""  # before the name, after it, and at the end

    def calls(self, arguments: dict[str, str], parallel: bool) -> str:
        rules, (before, after, end) = self._rules, self.around
        call = rules.rule(*(f"{rules.literal(name + after)} {rule}" for name, rule in arguments.items()))
        # The optional space keeps llguidance from forcing the shared beginning of the next two tags, which
        # it would spell in ordinary tokens.
        one = rules.rule(rf'{quoted(CALL + before)} {call} {quoted(end + END_CALL)} "\n"? " "?')
        return rules.rule(f"{one}{'+' * parallel} {quoted(END_SECTION)}")


class _FencedGrammar(_Grammar):
    around = f"function{SEPARATOR}", f"\n{_FENCE}\n", f"\n{_END_FENCE}"


class DeepseekV31Calls(CallParser):
    grammar = _Grammar
    tags = (SECTION, END_SECTION, CALL, SEPARATOR, END_CALL)
    openers = in_reasoning = (SECTION,)

    @staticmethod
    def recognizes(template: str) -> bool:
        return SECTION in template and _FENCE not in template

    @staticmethod
    def fit_chat(messages: list[dict[str, Any]], variables: dict[str, Any], template: str) -> None:
        """Gives each call a type, and its arguments as text if the template needs that."""
        as_text = _JOINS_ARGUMENTS.search(template)
        for call in (call for message in messages for call in message["tool_calls"] or ()):
            call["type"] = "function"
            if as_text:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)

    def _read_calls(self) -> Reading[None]:
        self._reader.take(len(SECTION))
        yield from self._read_section(CALL, END_SECTION, self._read_call)

    def _read_call(self) -> Reading[None]:
        yield from self._read_function(SEPARATOR)
        yield from self._close_block(END_CALL)

    def _read_function(self, after_name: str) -> Reading[None]:
        reader = self._reader
        yield from reader.spaces()
        name = yield from self._name_before(_AFTER_NAME)
        yield from self._expect(after_name)
        reader.unread((yield from self._expect("{")))
        self._begin(name)
        yield from read_json(reader, self._arguments)
        self._end()


class DeepseekV3Calls(DeepseekV31Calls):
    grammar = _FencedGrammar

    @staticmethod
    def recognizes(template: str) -> bool:
        return SECTION in template and _FENCE in template

    def _read_call(self) -> Reading[None]:
        yield from self._expect(f"function{SEPARATOR}")
        yield from self._read_function(_FENCE)
        yield from self._close_block(_END_FENCE)
        yield from self._close_block(END_CALL)
