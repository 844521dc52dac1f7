"""The tool calls of Llama 3. At the start of an answer, the tag may be missing.

<|python_tag|>{"name": NAME, "parameters": {...}}
"""

import json

from disagg.text.lark.calls import CallGrammar
from disagg.text.parsers.json_calls import JsonCalls
from disagg.text.parsers.reader import Reading

PYTHON_TAG = "<|python_tag|>"


class _Grammar(CallGrammar):
    opening, untagged = PYTHON_TAG, "{"

    def calls(self, arguments: dict[str, str], parallel: bool) -> str:
        tails = []
        for name, rule in arguments.items():
            head = f'"name": {json.dumps(name, ensure_ascii=False)}, "parameters": '
            tails.append(f'{self._rules.literal(head)} {rule} "}}"')
        return self._rules.rule(f'"{{" {self._rules.rule(*tails)}')


class LlamaCalls(JsonCalls):
    grammar = _Grammar
    tags = openers = in_reasoning = (PYTHON_TAG,)
    parallel = False  # Llama's templates refuse a history with two calls in a turn

    @staticmethod
    def recognizes(template: str) -> bool:
        return "ipython" in template and '"parameters"' in template

    def _read_start(self) -> Reading[bool]:
        return self._reader.text.startswith("{") and (yield from self.read_calls(tagged=False))

    def _read_calls(self) -> Reading[None]:
        yield from self._read_series(tagged=bool((yield from self._reader.skip(PYTHON_TAG))))
