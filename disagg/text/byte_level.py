"""Byte-level vocabularies: how they spell bytes, and tokenizers for those in tiktoken's formats."""

from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from disagg.checkpoint.tokenizer_files import read_tekken, read_tiktoken

# A printable byte is spelled as itself, and the others, in order, from U+0100 up.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_SPELLING = {byte: character for character, byte in BYTE_OF.items()}

TEKKEN_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}

# Kimi's words: a run of Chinese characters, or letters up to the next capital, or up to three digits.
_UPPER, _LOWER = (
    rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_WORD = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split_bytes(backend: Tokenizer, pattern: str | None, prefix_space: bool = False) -> None:
    """Makes `backend` split a text into words by `pattern`, or else by GPT-2's, and spell their bytes."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=not pattern)
    words = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    backend.pre_tokenizer = pre_tokenizers.Sequence([*words, to_bytes])
    backend.decoder = decoders.ByteLevel()


def _from_ranks(ranks: dict[bytes, int], pattern: str, first: list[str]) -> Tokenizer:
    """Returns a tokenizer that gives tiktoken's ids, after those of the tokens in `first`.

    tiktoken has no list of merges: it joins any two neighbours that make a token, the lowest rank first. So
    every way to cut a token into two others is a merge. transformers' converter would import torch.
    """
    ids = {
        token.decode("latin-1").translate(_SPELLING): len(first) + ranks[token]
        for token in sorted(ranks, key=ranks.__getitem__)
    }
    merges = [
        (token[:cut], token[cut:])
        for token in ids
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    ids |= {name: id_ for id_, name in enumerate(first)}
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    split_bytes(backend, pattern)
    return backend


def from_tekken(path: Path) -> Tokenizer:
    """Returns the tokenizer of Mistral's `tekken.json`."""
    ranks, special, pattern = read_tekken(path)
    backend = _from_ranks(ranks, pattern, special)
    backend.add_special_tokens(special)
    start = TEKKEN_TOKENS["bos_token"]
    backend.post_processor = processors.TemplateProcessing(
        f"{start} $A", special_tokens=[(start, special.index(start))]
    )
    return backend


def from_tiktoken(path: Path) -> Tokenizer:
    """Returns the tokenizer of Kimi's `tiktoken.model`."""
    ranks, added = read_tiktoken(path)
    backend = _from_ranks(ranks, _KIMI_WORD, [])
    backend.add_tokens(
        [AddedToken(name, normalized=False, special=name.startswith("<|reserved_token_")) for name in added]
    )
    return backend
