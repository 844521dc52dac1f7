"""The formats in which models write tool calls.

A format is one module here, with a `CallParser` and its `CallGrammar`, and one row of `PARSERS`. Its name
also goes into `settings.options.ToolCallParser`, which cannot import this package.
"""

from disagg.text.formats.hermes import HermesCalls
from disagg.text.formats.kimi import KimiCalls
from disagg.text.formats.lfm2 import Lfm2Calls
from disagg.text.formats.llama import LlamaCalls
from disagg.text.formats.qwen_xml import XmlCalls
from disagg.text.parsers import reasoning
from disagg.text.parsers.calls import CallParser

# The formats, by vLLM's names. A template has the first one that recognizes it.
PARSERS: dict[str, type[CallParser]] = {
    "qwen3_coder": XmlCalls,
    "qwen3_xml": XmlCalls,
    "hermes": HermesCalls,
    "llama3_json": LlamaCalls,
    "kimi_k2": KimiCalls,
    "lfm2": Lfm2Calls,
}
# The parsers and the grammars treat these tags as text, even where a tokenizer has them as special tokens.
MARKERS = (
    reasoning.OPEN,
    reasoning.CLOSE,
    *dict.fromkeys(tag for parser in PARSERS.values() for tag in parser.tags),
)


def parser_for(template: str, name: str = "auto") -> type[CallParser] | None:
    """Returns the parser of this name, or for "auto" the one that recognizes a template's source."""
    return PARSERS.get(name) or next((each for each in PARSERS.values() if each.recognizes(template)), None)
