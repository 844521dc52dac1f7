"""The tool calls of DeepSeek-V3.2. A value is bare text if `string` is "true", and otherwise JSON.

<｜DSML｜function_calls>
<｜DSML｜invoke name="NAME">
<｜DSML｜parameter name="KEY" string="true">VALUE</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜function_calls>
"""

from collections.abc import Callable

from disagg.text.formats.minimax import Block, InvokeCalls, InvokeGrammar
from disagg.text.lark.calls import CallGrammar
from disagg.text.lark.tagged_values import Layout, TaggedValues
from disagg.text.lark.values import Notation, Values
from disagg.text.parsers.reader import Reading
from disagg.text.schema.document import Schema
from disagg.text.schema.parameters import ValueType

DSML = "｜DSML｜"
OPEN, CLOSE = f"<{DSML}function_calls>", f"</{DSML}function_calls>"

_AS_TEXT, _AS_JSON = '" string="true">', '" string="false">'
_BLOCK = Block(OPEN, f'<{DSML}invoke name="', CLOSE)
_LAYOUT = Layout(
    f'<{DSML}parameter name="', (_AS_TEXT,), f"</{DSML}parameter>", r'"\n"', f"</{DSML}invoke>", '"\n'
)
_TEXT, _ANY = ValueType(frozenset({"string"}), True), ValueType(frozenset(), False)


class _Parameters(TaggedValues):
    def _one(self, key: str, parts: list[object], kind: ValueType) -> str:
        rules, values = self._rules, self._values
        as_text, as_json, end = map(rules.literal, (_AS_TEXT, _AS_JSON, _LAYOUT.end_value))
        either = rules.rule(
            f"{as_text} {values.rule(parts, self._text)}",
            f"{as_json} {values.rule(parts, values.json)} {end}",
        )
        head = rules.terminal(f"{rules.literal(_LAYOUT.before_key)} {key}")
        return f"{head} {either} {_LAYOUT.gap}"


class _Grammar(InvokeGrammar):
    opening, block, layout = OPEN, _BLOCK, _LAYOUT

    def notation(self, values: Values) -> Notation:
        return _Parameters(values, _LAYOUT).all

    def any_arguments(self, by_schema: Callable[[Schema], str]) -> str:
        # Each parameter's `string` attribute says whether it is text, so the general rule needs no change.
        return CallGrammar.any_arguments(self, by_schema)


class DsmlCalls(InvokeCalls):
    grammar, block, layout = _Grammar, _BLOCK, _LAYOUT
    tags = (DSML,)
    openers = in_reasoning = (OPEN,)

    @staticmethod
    def recognizes(template: str) -> bool:
        return DSML in template and "function_calls" in template

    def _read_type(self, name: str, key: str) -> Reading[tuple[ValueType, bool]]:
        return _TEXT if (yield from self._expect(_AS_TEXT, _AS_JSON)) == _AS_TEXT else _ANY, False
