"""Mistral's reasoning and tool calls. Its tokenizers before version 11 write the first form.

[TOOL_CALLS][{"name": NAME, "arguments": {...}, "id": ID}, ...]
[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]{...}[TOOL_CALLS]...

A model may leave the id out, and from version 13 on it always does. The parser and the grammar take every
form, since a model writes only its own. Templates that show ids refuse any that is not nine characters long.
"""

import hashlib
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
from disagg.text.system_messages import joined

OPEN, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
THINK = ReasoningFormat("[THINK]", "[/THINK]", before_close="", special=True)

_ID_LENGTH = 9
_ID = f"[a-zA-Z0-9]{{{_ID_LENGTH}}}"
_AFTER_NAME = re.compile(r"[\s\[{]")


def _short_id(given: object) -> str:
    """Returns the id that a prompt shows for a client's: the model's own if it is known, or else a hash."""
    own = label_in(str(given)) or str(given)
    if re.fullmatch(_ID, own):
        return own
    return hashlib.sha256(str(given).encode(errors="replace")).hexdigest()[:_ID_LENGTH]


def _is_empty_answer(message: dict[str, Any], shows_reasoning: bool) -> bool:
    shown = message["content"] or message["tool_calls"] or (shows_reasoning and message["reasoning"])
    return message["role"] == "assistant" and not shown


def _alternating(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the chat with questions and answers in turn, for a template that refuses any other order.

    Such a template does not count calls and their results. Consecutive messages of one role are joined. A
    placeholder stands for an answer that is missing after calls, and an empty message for a first question.
    """
    groups: list[list[dict[str, Any]]] = []  # each group becomes one message
    for message in messages:
        role, last = message["role"], groups[-1][-1] if groups else {"role": "system"}
        if role == last["role"] and role in ("user", "assistant") and not last["tool_calls"]:
            groups[-1].append(message)
            continue
        if role == "user" and (last["role"] == "tool" or last.get("tool_calls")):
            groups.append([{"role": "assistant", "content": "...", "tool_calls": None}])
        elif role == "assistant" and last["role"] == "system":
            groups.append([{"role": "user", "content": "", "tool_calls": None}])
        groups.append([message])
    return [
        joined([each for each in group if each["content"]] or group[:1])
        | {"tool_calls": group[-1]["tool_calls"]}
        for group in groups
    ]


def _keep_system_prompt(messages: list[dict[str, Any]]) -> None:
    """Moves the system prompt into the last question, unless that question ends the chat.

    Mistral's first templates show the system prompt only in a question that ends the chat.
    """
    question = next((each for each in reversed(messages) if each["role"] == "user"), None)
    if question and question is not messages[-1] and messages[0]["role"] == "system":
        question["content"] = f"{messages.pop(0)['content']}\n\n{question['content']}"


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
        shows_reasoning = "reasoning_content" in template
        in_content = THINK.open in template and not shows_reasoning
        for message in messages:
            for call in message["tool_calls"] or ():
                call["id"] = _short_id(call.get("id"))
            if message["role"] == "tool":
                message["tool_call_id"] = _short_id(message.get("tool_call_id"))
            if in_content and message["reasoning"]:
                message["content"] = THINK.open + message["reasoning"] + THINK.close + message["content"]
        messages[:-1] = [each for each in messages[:-1] if not _is_empty_answer(each, shows_reasoning)]
        if "must alternate" in template:
            messages[:] = _alternating(messages)
        if "both content and tool calls" in template:  # words of the error that such a message raises
            messages[:] = [each | {"content": ""} if each["tool_calls"] else each for each in messages]
        if "loop.last and system_message" in template:
            _keep_system_prompt(messages)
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
        name = yield from self._name_before(_AFTER_NAME)
        if (mark := (yield from self._expect(CALL_ID, ARGUMENTS, "{"))) == CALL_ID:
            call_id = yield from reader.before(_AFTER_NAME)
            mark = yield from self._expect(ARGUMENTS)
        reader.unread(mark if mark == "{" else (yield from self._expect("{")))
        self._begin(name, call_id if re.fullmatch(_ID, call_id) else None)
        yield from read_json(reader, self._arguments)
        self._end()
