"""Checks a finished input against its grammar. llguidance does that, so this runs only in a sandbox."""

import functools

import llguidance

from disagg.text.answer import InputGrammar
from disagg.text.grammar.inputs.terminal import input_terminal
from disagg.text.lark.rules import Rules
from disagg.text.lark.strings import as_itself


@functools.lru_cache(8)
def _matcher(grammar: InputGrammar) -> llguidance.LLMatcher:
    """Returns a matcher whose tokens are bytes."""
    rules = Rules()
    terminal = input_terminal(rules, "a custom tool", grammar, as_itself)
    return llguidance.LLMatcher(llguidance.LLTokenizer("byte"), rules.finish(terminal, {}), log_level=0)


def matches(grammar: InputGrammar, text: str) -> bool:
    matcher = _matcher(grammar).deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()
