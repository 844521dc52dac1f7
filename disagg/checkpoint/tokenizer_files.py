"""Finds the file that holds a folder's vocabulary, and reads it if it is in one of tiktoken's formats.

Kimi's checkpoints have `tiktoken.model` in place of `tokenizer.json`. That file lacks the rule that splits a
text into words, which is in the publisher's code. So it counts only if tokenizer_config.json names that code.
Some of Mistral's have only `tekken.json`, which holds the same kind of ranks, and that rule too.
"""

import base64
import json
from pathlib import Path
from typing import Any

from disagg.errors import DisaggError
from disagg.text_files import read_text

TOKENIZER_JSON, TIKTOKEN, TEKKEN = "tokenizer.json", "tiktoken.model", "tekken.json"

_KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"
_RESERVED = 256  # Kimi's code gives a name to this many ids after the last rank
# The special tokens of a `tekken.json` that lists none, as its first versions do not.
_FIRST_TEKKEN_TOKENS = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT]
    [/SYSTEM_PROMPT] [TOOL_CONTENT]"""


def vocabulary_file(folder: Path) -> Path | None:
    """Returns the folder's `tokenizer.json`, or else its `tekken.json` or Kimi's `tiktoken.model`, if any."""
    for path in (folder / TOKENIZER_JSON, folder / TEKKEN):
        if path.exists():
            return path
    path = folder / TIKTOKEN
    return path if path.exists() and _KIMI_CLASS in str(_config(folder).get("auto_map")) else None


def read_tiktoken(path: Path) -> tuple[dict[bytes, int], list[str]]:
    """Returns each token's id by its bytes, and the names of the added tokens, whose ids follow those.

    A token's id is also its rank: of the pairs that could be merged, the one with the lowest id is.
    """
    try:
        lines = (line.split() for line in path.read_bytes().splitlines() if line)
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        listed = _config(path.parent).get("added_tokens_decoder", {})
        named = {int(id_): token["content"] for id_, token in listed.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _unreadable(path.parent, f"{TIKTOKEN} or its added tokens are malformed: {error}") from None
    _check_ranks(path, ranks)
    reserved = range(len(ranks), len(ranks) + _RESERVED)
    # The publisher's first releases reserved two more ids, and name them.
    if stray := [id_ for id_ in named if not reserved.start <= id_ < reserved.stop + 2]:
        raise _unreadable(path.parent, f"the added token {stray[0]} is outside the ids that are reserved")
    ids = range(reserved.start, max([reserved[-1], *named]) + 1)
    return ranks, [named.get(id_, f"<|reserved_token_{id_}|>") for id_ in ids]


def read_tekken(path: Path) -> tuple[dict[bytes, int], list[str], str]:
    """Returns each token's rank by its bytes, the special tokens, and the regex that splits text into words.

    The special tokens have the first ids, and the others follow them in the order of their ranks.
    """
    try:
        content = json.loads(read_text(path))
        config = content["config"]
        size, count = config["default_vocab_size"], config["default_num_special_tokens"]
        tokens = content["vocab"][: size - count]
        ranks = {base64.b64decode(each["token_bytes"], validate=True): int(each["rank"]) for each in tokens}
        named = {each["rank"]: each["token_str"] for each in content.get("special_tokens") or ()}
        named = named or dict(enumerate(_FIRST_TEKKEN_TOKENS.split()))
        special, pattern = [named.get(id_, f"<SPECIAL_{id_}>") for id_ in range(count)], config["pattern"]
    except (ValueError, KeyError, TypeError) as error:
        raise _unreadable(path.parent, f"{TEKKEN} is malformed: {error!r}") from None
    _check_ranks(path, ranks)
    return ranks, special, pattern


def _check_ranks(path: Path, ranks: dict[bytes, int]) -> None:
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise _unreadable(path.parent, f"the ranks of {path.name} have a gap or a repetition")
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise _unreadable(path.parent, f"{path.name} lacks a token for some byte")


def _config(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    try:
        return dict(json.loads(read_text(path))) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise _unreadable(folder, str(error)) from None


def _unreadable(folder: Path, cause: str) -> DisaggError:
    return DisaggError(f"cannot read the tokenizer in {folder}: {cause}")
