"""The rules that transformers' tokenizer classes use in place of those in tokenizer.json.

`AutoTokenizer` takes only the vocabulary, the merges and the added tokens from that file, if it picks one of
the classes here. A file that was saved again by other software may hold other rules than the model's.
"""

from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from disagg.checkpoint.model_types import family_of
from disagg.text.byte_level import split_bytes

Json = dict[str, Any]


class _Class(NamedTuple):
    tokens: dict[str, str]  # defaults for the named tokens that tokenizer_config.json leaves out
    byte_level: bool = True  # if False, the class uses SentencePiece's space marker
    composes: bool = False  # the class normalizes text to NFC
    pattern: str | None = None  # the regex that splits a text into words; None for GPT-2's


def _qwen_pattern(letters: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2_TOKENS = dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>")
_QWEN_TOKENS = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>")
_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")}
_CLASSES = {
    "GPT2Tokenizer": _Class(_GPT2_TOKENS),
    "GPTNeoXTokenizer": _Class(_GPT2_TOKENS | {"pad_token": "<|padding|>"}, composes=True),
    "Qwen2Tokenizer": _Class(_QWEN_TOKENS, composes=True, pattern=_qwen_pattern(r"\p{L}")),
    # Qwen3.5 keeps combining marks, such as the vowels of Hindi and Thai, within their word.
    "Qwen3_5Tokenizer": _Class(_QWEN_TOKENS, composes=True, pattern=_qwen_pattern(r"\p{L}\p{M}")),
    "LlamaTokenizer": _Class(_LLAMA_TOKENS, byte_level=False),
    "CodeLlamaTokenizer": _Class(_LLAMA_TOKENS, byte_level=False),
    "GemmaTokenizer": _Class(_GEMMA_TOKENS, byte_level=False),
}


def follow_class(backend: Tokenizer, config: Json, model_config: Json) -> dict[str, str]:
    """Gives `backend` the rules of the class that `AutoTokenizer` picks. Returns that class's named tokens.

    The file's own rules stay if the class is for another kind of vocabulary, and so could not spell a text.
    """
    name = _class_name(config, model_config)
    chosen = _CLASSES.get(name)
    if not chosen or chosen.byte_level != ("ByteLevel" in repr((backend.pre_tokenizer, backend.decoder))):
        return {}
    backend.normalizer = normalizers.NFC() if chosen.composes else None
    if isinstance(model := backend.model, models.BPE):
        model.dropout, model.ignore_merges, model.byte_fallback = None, False, not chosen.byte_level
    prefix_space = config.get("add_prefix_space")
    if chosen.byte_level:
        split_bytes(backend, chosen.pattern, bool(prefix_space))
    elif name == "GemmaTokenizer":  # this class never puts a space before a text
        _mark_spaces(backend, "never", strips=False)
    else:
        legacy = name == "LlamaTokenizer" and config.get("legacy")
        scheme = "never" if prefix_space is False else "always" if legacy else "first"
        _mark_spaces(backend, scheme, strips=scheme != "never" or name == "CodeLlamaTokenizer")
    if name == "GPTNeoXTokenizer":  # this class adds no start or end token, whatever the file says
        backend.post_processor = processors.ByteLevel()
    return chosen.tokens


def _class_name(config: Json, model_config: Json) -> str:
    model_type = model_config.get("model_type", "")
    named = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    code = config.get("auto_map") or {}
    has_own_code = isinstance(code, list) or "AutoTokenizer" in code
    family = family_of(model_type)
    if family and (not named or (model_type in family.forces_tokenizer.split() and not has_own_code)):
        return family.tokenizer
    return str(named or "").removesuffix("Fast")


def _mark_spaces(backend: Tokenizer, scheme: str, strips: bool) -> None:
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)] if strips else steps)
