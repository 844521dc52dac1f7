"""The tool calls of MiniMax-M2. Values are bare, so the schema gives their types.

<minimax:tool_call>
<invoke name="NAME">
<parameter name="KEY">VALUE</parameter>
</invoke>
</minimax:tool_call>
"""

from typing import ClassVar, NamedTuple

from disagg.text.lark.rules import quoted
from disagg.text.lark.tagged_values import Layout, TaggedValuesGrammar
from disagg.text.parsers.reader import Reading
from disagg.text.parsers.tagged_values import TaggedValuesCalls

OPEN, CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"

_LAYOUT = Layout('<parameter name="', ('">',), "</parameter>", r'"\n"', "</invoke>", '"\n')


class Block(NamedTuple):
    """The tags of a block of calls."""

    open: str
    invoke: str  # the text before a tool's name
    close: str


class InvokeGrammar(TaggedValuesGrammar):
    """The base of the grammars in which one block holds an `invoke` element for each call."""

    block: ClassVar[Block]

    def calls(self, arguments: dict[str, str], parallel: bool) -> str:
        rules, block = self._rules, self.block
        heads = {name: rules.terminal(quoted(name + '">') + r" /\n\n?/") for name in arguments}
        call = rules.rule(*(f"{heads[name]} {rule}" for name, rule in arguments.items()))
        one = rules.rule(rf'{quoted(block.invoke)} {call} "\n"')
        return rules.rule(rf'"\n" {one}{"+" * parallel} {quoted(block.close)}')


class InvokeCalls(TaggedValuesCalls):
    """The base of the parsers for an `InvokeGrammar`."""

    block: ClassVar[Block]

    def _read_calls(self) -> Reading[None]:
        self._reader.take(len(self.block.open))
        yield from self._read_section(self.block.invoke, self.block.close, self._read_call)

    def _read_call(self) -> Reading[None]:
        name = yield from self._read_word('"', "\n")
        yield from self._expect('">')
        yield from self._read_parameters(name)


_BLOCK = Block(OPEN, '<invoke name="', CLOSE)


class _Grammar(InvokeGrammar):
    opening, block, layout = OPEN, _BLOCK, _LAYOUT


class MinimaxCalls(InvokeCalls):
    grammar, block, layout = _Grammar, _BLOCK, _LAYOUT
    tags = (OPEN, CLOSE)
    openers = in_reasoning = (OPEN,)

    @staticmethod
    def recognizes(template: str) -> bool:
        return OPEN in template
