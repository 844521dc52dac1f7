"""Byte-level vocabularies: how they spell bytes, and a tokenizer for one in tiktoken's format."""

from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from disagg.checkpoint.tokenizer_files import read_tiktoken

# A printable byte is spelled as itself, and the others, in order, from U+0100 up.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_SPELLING = {byte: character for character, byte in BYTE_OF.items()}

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


def from_tiktoken(path: Path) -> Tokenizer:
    """Returns a tokenizer that gives the ids that tiktoken does with Kimi's `tiktoken.model`.

    tiktoken has no list of merges: it joins any two neighbours that make a token, the lowest id first. So
    every way to cut a token into two others is a merge. transformers' converter would import torch.
    """
    ranks, added = read_tiktoken(path)
    ids = {
        token.decode("latin-1").translate(_SPELLING): ranks[token]
        for token in sorted(ranks, key=ranks.__getitem__)
    }
    merges = [
        (token[:cut], token[cut:])
        for token in ids
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    split_bytes(backend, _KIMI_WORD)
    backend.add_tokens(
        [AddedToken(name, normalized=False, special=name.startswith("<|reserved_token_")) for name in added]
    )
    return backend
