"""The tool calls of Kimi K2 and Kimi Linear. The model writes these tags with no space between them.

<|tool_calls_section_begin|>
<|tool_call_begin|>functions.NAME:NUMBER<|tool_call_argument_begin|>{...}<|tool_call_end|>
<|tool_calls_section_end|>

`functions.NAME:NUMBER` is the call's id, and the only place that names the tool. The templates copy each id
from the history, and the model imitates what it sees there, so every id must have this form in a prompt.
Clients get other ids, since they need unique ones, which for Anthropic's API have no "." or ":".
"""

import json
import re
from collections import defaultdict, deque
from typing import Any

from disagg.text.lark.calls import CallGrammar
from disagg.text.lark.rules import quoted
from disagg.text.parsers.calls import CallParser
from disagg.text.parsers.loose_json import read_json
from disagg.text.parsers.parts import label_in
from disagg.text.parsers.reader import Reading

SECTION, END_SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
CALL, ARGUMENTS, END_CALL = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"

_PREFIX, _NUMBER = "functions.", "[0-9]{1,9}"
_ID = re.compile(rf"(\S+):({_NUMBER})")


def _restore_ids(messages: list[dict[str, Any]]) -> None:
    """Gives each call, and its result, the id that the model wrote.

    A call from another model gets the next number. A result that names no call answers the earliest call
    of its turn that has no result yet.
    """
    next_number = 0
    by_id: dict[str, deque[str]] = {}  # the last turn's new ids, by the client's ids
    unanswered: deque[str] = deque()
    answered: set[str] = set()
    for message in messages:
        if message["tool_calls"]:
            by_id, unanswered, answered = defaultdict(deque), deque(), set()
        for call in message["tool_calls"] or ():
            given = str(call.get("id"))
            label = own[2] if (own := _ID.fullmatch(given)) else label_in(given) or ""
            number = int(label) if label.isdigit() else next_number
            next_number = max(next_number, number + 1)
            call["id"] = f"{_PREFIX}{call['function']['name']}:{number}"
            by_id[given].append(call["id"])
            unanswered.append(call["id"])
        if message["role"] == "tool":
            while unanswered and unanswered[0] in answered:
                unanswered.popleft()
            if candidates := by_id.get(str(message.get("tool_call_id"))) or unanswered:
                message["tool_call_id"] = candidates.popleft()
                answered.add(message["tool_call_id"])


class _Grammar(CallGrammar):
    opening = SECTION

    def calls(self, arguments: dict[str, str], parallel: bool) -> str:
        rules, tails = self._rules, []
        for name, rule in arguments.items():
            head = rules.terminal(f"{quoted(f'{_PREFIX}{name}:')} /{_NUMBER}/ {quoted(ARGUMENTS)}")
            tails.append(f"{head} {rule}")
        # The tags that may follow a call begin alike. If the grammar forced that beginning, llguidance would
        # spell it in ordinary tokens, and forbid the tags' own. The optional space leaves nothing forced.
        one = rules.rule(f'{quoted(CALL)} {rules.rule(*tails)} {quoted(END_CALL)} " "?')
        return rules.rule(f"{one}{'+' * parallel} {quoted(END_SECTION)}")


class KimiCalls(CallParser):
    grammar = _Grammar
    tags = (SECTION, END_SECTION, CALL, ARGUMENTS, END_CALL)
    openers = in_reasoning = (SECTION,)

    @staticmethod
    def recognizes(template: str) -> bool:
        return SECTION in template

    @staticmethod
    def fit_chat(messages: list[dict[str, Any]], variables: dict[str, Any], template: str) -> None:
        """Restores the ids of calls, and sorts the keys of the tools as the publisher's tokenizer does."""
        _restore_ids(messages)
        if tools := variables.get("tools"):
            variables["tools"] = json.loads(json.dumps(tools, sort_keys=True))

    def _read_calls(self) -> Reading[None]:
        """Reads one section. Closing tags may be missing, and any text before its first call is dropped."""
        reader = self._reader
        reader.take(len(SECTION))
        yield from reader.spaces()
        start = reader.position
        tag = yield from reader.until(lambda _: None, CALL, END_SECTION)
        if tag != CALL and not (tag and reader.position == start):  # only an empty section may have no call
            raise ValueError("no call")
        while (yield from reader.skip(CALL)):
            yield from self._read_call()
            yield from self._close_block(END_CALL)
        yield from self._close_block(END_SECTION)

    def _read_call(self) -> Reading[None]:
        reader, pieces = self._reader, list[str]()
        yield from reader.until(pieces.append, "<")
        yield from self._expect(ARGUMENTS)
        written = "".join(pieces).strip()
        numbered = _ID.fullmatch(written)
        name = (numbered[1] if numbered else written).removeprefix(_PREFIX)
        if not (name and (numbered or name in self._tools)):
            raise ValueError("the id names no tool")
        mark = yield from self._expect("{", END_CALL)
        reader.unread(mark)
        self._begin(name, numbered[2] if numbered else None)
        if mark == "{":
            yield from read_json(reader, self._arguments)
        self._end("}" if mark == "{" else "{}")
