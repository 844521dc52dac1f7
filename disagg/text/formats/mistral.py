"""Mistral's reasoning and tool calls. Its tokenizers before version 11 write the first form.

[TOOL_CALLS][{"name": NAME, "arguments": {...}, "id": ID}, ...]
[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]{...}[TOOL_CALLS]...

A model may leave the id out, and from version 13 on it always does. The parser and the grammar take every
form, since a model writes only its own. Templates that show ids refuse any that is not nine characters long.
"""

import hashlib
import itertools
import json
import re
from typing import Any

from disagg.text.lark.calls import CallGrammar
from disagg.text.lark.rules import quoted
from disagg.text.parsers.json_calls import JsonCalls
from disagg.text.parsers.loose_json import read_json
from disagg.text.parsers.parts import label_in
from disagg.text.parsers.reader import Reading
from disagg.text.parsers.reasoning import ReasoningFormat

OPEN, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
THINK = ReasoningFormat("[THINK]", "[/THINK]", before_close="")

_ID_LENGTH = 9
_ID = f"[a-zA-Z0-9]{{{_ID_LENGTH}}}"
_AFTER_NAME = re.compile(r"[\s\[{]")


def _short_id(given: object) -> str:
    """Returns the id that a prompt shows for a client's: the model's own if it is known, or else a hash."""
    own = label_in(str(given)) or str(given)
    if re.fullmatch(_ID, own):
        return own
    return hashlib.sha256(str(given).encode(errors="replace")).hexdigest()[:_ID_LENGTH]


def _alternating(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the chat with a placeholder answer between each tool's result and a user's message after it."""
    fitted: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "user" and fitted and fitted[-1]["role"] == "tool":
            fitted.append({"role": "assistant", "content": "..."})
        fitted.append(message)
    return fitted


def _keep_system_prompt(messages: list[dict[str, Any]]) -> None:
    """Moves the system prompt into the last question, where the first templates show it only at a chat's end.

    They would drop it after a call.
    """
    question = next((each for each in reversed(messages) if each["role"] == "user"), None)
    if question and question is not messages[-1]:
        leading = [*itertools.takewhile(lambda each: each["role"] == "system", messages)]
        question["content"] = "\n\n".join(each["content"] for each in (*leading, question))
        del messages[: len(leading)]


class _Grammar(CallGrammar):
    opening = OPEN

    def calls(self, arguments: dict[str, str], parallel: bool) -> str:
        rules, listed, named = self._rules, self._rules.rule(), self._rules.rule()
        # The optional space keeps llguidance from forcing the bracket with which both tags begin.
        tags = rules.terminal(f'" "? ({quoted(CALL_ID)} /{_ID}/)? {quoted(ARGUMENTS)}')
        end = rules.terminal(rf'/(, "id": "{_ID}")?\}}/')
        for name, rule in arguments.items():
            head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
            rules.add(listed, f"{rules.literal(head)} {rule} {end}")
            if not _AFTER_NAME.search(name):
                rules.add(named, f"{rules.terminal(f'{quoted(name)} {tags}')} {rule}")
        return rules.rule(
            rf"/ ?\[/ {listed}" + f' (", " {listed})*' * parallel + ' "]"',
            named + f" ({quoted(OPEN)} {named})*" * parallel,
        )


class MistralCalls(JsonCalls):
    grammar = _Grammar
    tags = (OPEN, CALL_ID, ARGUMENTS, THINK.open, THINK.close)
    openers = in_reasoning = (OPEN,)

    @staticmethod
    def recognizes(template: str) -> bool:
        return OPEN in template

    @staticmethod
    def fit_chat(messages: list[dict[str, Any]], variables: dict[str, Any], template: str) -> None:
        """Shortens the ids of calls, and rewrites what the template would refuse or drop."""
        in_content = THINK.open in template and "reasoning_content" not in template
        for message in messages:
            for call in message["tool_calls"] or ():
                call["id"] = _short_id(call.get("id"))
            if message["role"] == "tool":
                message["tool_call_id"] = _short_id(message.get("tool_call_id"))
            if in_content and message["reasoning"]:
                message["content"] = THINK.open + message["reasoning"] + THINK.close + message["content"]
            if message["tool_calls"] and "both content and tool calls" in template:  # it refuses that
                message["content"] = ""
        if "loop.last and system_message" in template:
            _keep_system_prompt(messages)
        if "must alternate" in template:
            messages[:] = _alternating(messages)
        if variables.get("enable_thinking") is False:
            variables["reasoning_effort"] = "none" if re.search("['\"]none['\"]", template) else "low"
        elif variables.get("enable_thinking"):
            variables.setdefault("reasoning_effort", "high")

    def _read_calls(self) -> Reading[None]:
        reader = self._reader
        reader.take(len(OPEN))
        yield from reader.spaces()
        if (yield from reader.skip("[")):
            yield from self._read_list()
        else:
            yield from self._read_named()
            yield from reader.spaces()

    def _read_list(self) -> Reading[None]:
        while True:
            yield from self._read_call(tagged=True)
            yield from self._reader.spaces()
            if not (yield from self._reader.skip(",")):
                break
        yield from self._close_block("]")

    def _read_named(self) -> Reading[None]:
        reader, call_id = self._reader, ""
        if not (name := (yield from reader.before(_AFTER_NAME))):
            raise ValueError("no name")
        if (mark := (yield from self._expect(CALL_ID, ARGUMENTS, "{"))) == CALL_ID:
            call_id = yield from reader.before(_AFTER_NAME)
            mark = yield from self._expect(ARGUMENTS)
        reader.unread(mark if mark == "{" else (yield from self._expect("{")))
        self._begin(name, call_id if re.fullmatch(_ID, call_id) else None)
        yield from read_json(reader, self._arguments)
        self._end()
