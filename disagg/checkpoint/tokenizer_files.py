"""Finds the file that holds a folder's vocabulary, and reads it if it is in tiktoken's format.

Kimi's checkpoints have `tiktoken.model` in place of `tokenizer.json`. That file lacks the rule that splits a
text into words, which is in the publisher's code. So it counts only if tokenizer_config.json names that code.
"""

import base64
import json
from pathlib import Path
from typing import Any

from disagg.errors import DisaggError
from disagg.text_files import read_text

TOKENIZER_JSON, TIKTOKEN = "tokenizer.json", "tiktoken.model"

_KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"
_RESERVED = 256  # Kimi's code gives a name to this many ids after the last rank


def vocabulary_file(folder: Path) -> Path | None:
    """Returns the folder's `tokenizer.json`, or else Kimi's `tiktoken.model`, or else None."""
    if (path := folder / TOKENIZER_JSON).exists():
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
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise _unreadable(path.parent, f"the ranks of {TIKTOKEN} have a gap or a repetition")
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise _unreadable(path.parent, f"{TIKTOKEN} lacks a token for some byte")
    reserved = range(len(ranks), len(ranks) + _RESERVED)
    # The publisher's first releases reserved two more ids, and name them.
    if stray := [id_ for id_ in named if not reserved.start <= id_ < reserved.stop + 2]:
        raise _unreadable(path.parent, f"the added token {stray[0]} is outside the ids that are reserved")
    ids = range(reserved.start, max([reserved[-1], *named]) + 1)
    return ranks, [named.get(id_, f"<|reserved_token_{id_}|>") for id_ in ids]


def _config(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    try:
        return dict(json.loads(read_text(path))) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise _unreadable(folder, str(error)) from None


def _unreadable(folder: Path, cause: str) -> DisaggError:
    return DisaggError(f"cannot read the tokenizer in {folder}: {cause}")
