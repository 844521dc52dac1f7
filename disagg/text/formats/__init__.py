"""The formats in which models write tool calls and reasoning.

A format is one module here, with a `CallParser` and its `CallGrammar`, and one row of `PARSERS`. A model that
does not reason between `<think>` tags has a row of `REASONING` too. The names also go into `ToolCallParser`
and `ReasoningParser` in `settings.options`, which cannot import this package.
"""

import functools

from disagg.text.formats import gemma4, glm, harmony, mistral
from disagg.text.formats.deepseek import DeepseekV3Calls, DeepseekV31Calls
from disagg.text.formats.dsml import DsmlCalls
from disagg.text.formats.hermes import HermesCalls
from disagg.text.formats.kimi import KimiCalls
from disagg.text.formats.lfm2 import Lfm2Calls
from disagg.text.formats.llama import LlamaCalls
from disagg.text.formats.minimax import MinimaxCalls
from disagg.text.formats.qwen_xml import XmlCalls
from disagg.text.parsers.calls import CallParser
from disagg.text.parsers.reasoning import THINK, ReasoningFormat
from disagg.text.tokenizer import Tokenizer

# The formats of calls, by vLLM's names. A template has the first one that recognizes it.
PARSERS: dict[str, type[CallParser]] = {
    "openai": harmony.HarmonyCalls,
    "qwen3_coder": XmlCalls,
    "qwen3_xml": XmlCalls,
    "glm45": glm.GlmCalls,
    "glm47": glm.GlmCalls,
    "hermes": HermesCalls,
    "llama3_json": LlamaCalls,
    "kimi_k2": KimiCalls,
    "lfm2": Lfm2Calls,
    "gemma4": gemma4.Gemma4Calls,
    "deepseek_v32": DsmlCalls,
    "deepseek_v31": DeepseekV31Calls,
    "deepseek_v3": DeepseekV3Calls,
    "minimax_m2": MinimaxCalls,
    "mistral": mistral.MistralCalls,
}
# The formats of reasoning, by vLLM's names.
REASONING: dict[str, ReasoningFormat] = {
    **dict.fromkeys(("qwen3", "nemotron_v3", "deepseek_r1", "deepseek_v3", "kimi_k2", "minimax_m2"), THINK),
    **dict.fromkeys(("glm45", "glm47"), glm.THINK_ON_NEW_LINE),
    "openai_gptoss": harmony.CHANNELS,
    "gemma4": gemma4.THOUGHT,
    "mistral": mistral.THINK,
}


def parser_for(template: str, name: str = "auto") -> type[CallParser] | None:
    """Returns the parser of this name, or for "auto" the one that recognizes a template's source."""
    return PARSERS.get(name) or next((each for each in PARSERS.values() if each.recognizes(template)), None)


def reasoning_for(template: str, name: str, parser: type[CallParser] | None) -> ReasoningFormat:
    """Returns the format of reasoning of this name, or else the one whose tags a template's source has.

    Harmony's calls and its reasoning are one format, so its `parser` decides whatever the name is.
    """
    if parser is harmony.HarmonyCalls:
        return harmony.CHANNELS
    usual = glm.THINK_ON_NEW_LINE if parser is glm.GlmCalls else THINK
    found = (each for each in (harmony.CHANNELS, gemma4.THOUGHT, mistral.THINK) if each.appears_in(template))
    return REASONING.get(name) or next(found, usual)


def _formats_in(tokenizer: Tokenizer) -> list[type[CallParser]]:
    """Returns the formats whose first tag is a token. In other vocabularies `<|end|>` means other things."""
    return [parser for parser in PARSERS.values() if tokenizer.ids_of(parser.tags[:1])]


@functools.lru_cache(16)
def marker_ids(tokenizer: Tokenizer) -> set[int]:
    """Returns the tokens that the parsers and the grammars treat as text, even if they are special."""
    tags = [tag for parser in _formats_in(tokenizer) for tag in parser.tags]
    return tokenizer.ids_of([THINK.open, THINK.close, *tags])


def end_ids(tokenizer: Tokenizer) -> list[int]:
    """Returns the tokens that end an answer: the tokenizer's own, and those of the model's format."""
    ends = tokenizer.ids_of([token for parser in _formats_in(tokenizer) for token in parser.end_tokens])
    return [*([] if tokenizer.eos_id is None else [tokenizer.eos_id]), *sorted(ends)]
