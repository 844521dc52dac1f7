"""The modules that a quantized checkpoint lists as left unquantized, for estimates of its memory.

Loading does not use the list, since the stored tensors show which matrices are quantized. So a list that is
malformed is ignored, as is any entry that is.
"""

import re
from contextlib import suppress

# The names of the list in the declarations of transformers' FP8, compressed-tensors and ModelOpt.
_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


class Unquantized:
    """The set of modules that a declaration of quantization leaves out."""

    def __init__(self, declared: object) -> None:
        """`declared` is config.json's `quantization_config`, or the content of hf_quant_config.json."""
        if isinstance(declared, dict):
            declared = declared.get("quantization", declared)
        lists = [declared.get(name) for name in _LISTS] if isinstance(declared, dict) else []
        self._entries = [
            entry for each in lists if isinstance(each, list) for entry in each if isinstance(entry, str)
        ]

    def among(self, modules: list[str]) -> set[str]:
        """Returns those of `modules` that are listed, or that lie within a listed module."""
        patterns = []
        for entry in self._entries:
            with suppress(re.error):
                patterns.append(re.compile(_expression(entry)))
        return {module for module in modules if any(each.search(module) for each in patterns)}


def _expression(entry: str) -> str:
    """Returns the regular expression for an entry: one after "re:", or else a name in which * is any text."""
    if entry.startswith("re:"):
        return f"^(?:{entry.removeprefix('re:')})"
    # Our names lack the part that says which tower of a multimodal model a module belongs to.
    name = re.escape(entry.replace("language_model.", "")).replace(r"\*", ".*")
    return rf"(?<![^.]){name}(?![^.])"
