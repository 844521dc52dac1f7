"""The tool calls of Hermes, Qwen2.5 and Qwen3.

<tool_call>
{"name": NAME, "arguments": {...}}
</tool_call>
"""

import json

from disagg.text.lark.calls import CallGrammar
from disagg.text.lark.rules import quoted
from disagg.text.parsers.json_calls import JsonCalls
from disagg.text.parsers.reader import Reading

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class TaggedGrammar(CallGrammar):
    """The base of the grammars in which each call has a `<tool_call>` block of its own."""

    opening = OPEN + "\n"
    calling = rf"{quoted(OPEN)} /[ \t\r]*([\[{{<][^\n]*)?/"

    def _blocks(self, call: str, parallel: bool) -> str:
        """Returns the rule for all that follows the first `opening`, given the symbols inside a block."""
        one = self._rules.rule(f"{call} {quoted(chr(10) + CLOSE)}")
        return self._rules.rule(one + rf' ("\n" {quoted(self.opening)} {one})*' * parallel)


class _Grammar(TaggedGrammar):
    def calls(self, arguments: dict[str, str], parallel: bool) -> str:
        tails = []
        for name, rule in arguments.items():
            head = f'"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
            tails.append(f'{self._rules.literal(head)} {rule} "}}"')
        return self._blocks(f'"{{" {self._rules.rule(*tails)}', parallel)


class HermesCalls(JsonCalls):
    grammar = _Grammar
    tags = (OPEN, CLOSE)
    openers = (OPEN,)
    in_reasoning = (OPEN + "{", OPEN + "\n{")
    closers = (CLOSE,)

    @staticmethod
    def recognizes(template: str) -> bool:
        return OPEN in template

    def _read_calls(self) -> Reading[None]:
        """Reads one `<tool_call>` block. It may hold a list of calls, as SmolLM2 writes them."""
        reader = self._reader
        reader.take(len(OPEN))
        yield from reader.spaces()
        yield from reader.skip("[")
        yield from self._read_series(tagged=True)
        yield from reader.skip("]")
        yield from self._close_block(CLOSE)
