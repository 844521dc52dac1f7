"""A checkpoint's tokenizer, loaded as `AutoTokenizer` would. Importing that class would import torch."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models

from disagg.checkpoint.tokenizer_files import TEKKEN, TIKTOKEN, vocabulary_file
from disagg.errors import DisaggError, InvalidRequestError
from disagg.text.byte_level import BYTE_OF, TEKKEN_TOKENS, from_tekken, from_tiktoken
from disagg.text.template import ChatTemplate, Message
from disagg.text.tokenizer_classes import follow_class
from disagg.text_files import read_text

# `exceeds` encodes a text in parts of _PART_CHARS. A cut adds far fewer than _CUT_TOKENS tokens.
_PART_CHARS, _CUT_TOKENS = 1 << 15, 64
# A longer text is first counted in parts: encoding takes about 400 bytes a token, and each character may be a
# token.
_WHOLE_CHARS = 1 << 19
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    """A model's tokenizer and chat templates.

    It is safe to share between threads. Encoding and decoding release the GIL.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        templates: dict[str, ChatTemplate] | None = None,
        named_tokens: dict[str, str] | None = None,
        config: dict[str, Any] | None = None,
    ) -> None:
        self._backend = backend
        self._templates, self._named, self._config = templates or {}, named_tokens or {}, config or {}
        self.eos_id: int | None = backend.token_to_id(self._named.get("eos_token", ""))
        self._byte_level = isinstance(backend.decoder, decoders.ByteLevel)
        self._pieces: dict[int, bytes] = {}
        self._empty = backend.get_vocab_size(with_added_tokens=False) == 0
        self.special_ids = {id_ for id_, token in backend.get_added_tokens_decoder().items() if token.special}

    @classmethod
    def load(cls, folder: Path | str, chat_template: str | None = None) -> "Tokenizer":
        """Loads a folder's tokenizer. Without a vocabulary, it refuses to encode and decodes to ""."""
        folder = Path(folder)
        if not (path := vocabulary_file(folder)):
            return cls(tokenizers.Tokenizer(models.BPE()))
        try:
            read = {TIKTOKEN: from_tiktoken, TEKKEN: from_tekken}.get(path.name)
            backend = read(path) if read else tokenizers.Tokenizer.from_file(str(path))
            config = _read(folder / "tokenizer_config.json")
            if "added_tokens_decoder" not in config:
                config |= _read(folder / "special_tokens_map.json")
            if path.name == TEKKEN:
                usual_tokens = TEKKEN_TOKENS
            else:
                usual_tokens = follow_class(backend, config, _read(folder / "config.json"))
            special_tokens = _add_tokens(backend, usual_tokens | config)
            sources = {"default": chat_template} if chat_template else _template_sources(folder, config)
        except DisaggError:
            raise
        except Exception as error:  # `tokenizers` raises no narrower type
            raise DisaggError(f"cannot read the tokenizer in {folder}: {error}") from error
        backend.no_truncation()
        backend.no_padding()
        return cls(
            backend,
            {name: ChatTemplate(source, special_tokens) for name, source in sources.items()},
            special_tokens,
            config,
        )

    def with_template(self, source: str) -> "Tokenizer":
        return Tokenizer(
            self._backend, {"default": ChatTemplate(source, self._named)}, self._named, self._config
        )

    def describe(self) -> dict[str, Any]:
        """Returns tokenizer_config.json, with the special tokens as text and the template that is in use."""
        named = {name: token for name, token in self._named.items() if name.endswith("_token")}
        described = {"tokenizer_class": "PreTrainedTokenizerFast"} | self._config | named
        template = self._templates.get("default")
        return described | {"chat_template": template and template.source}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self._empty:
            raise InvalidRequestError("the model has no tokenizer.json, so give token ids", "prompt")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"the prompt is not valid Unicode: {error.reason}", "prompt") from None
        # Only the batch calls release the GIL, and this one skips the offsets.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def exceeds(self, text: str, max_tokens: int) -> bool:
        """Returns True if `text` certainly has more than `max_tokens` tokens, and False if it may not.

        It encodes only about `max_tokens` tokens, however long the text is.
        """
        if len(text) <= max(min(4 * max_tokens, _WHOLE_CHARS), _PART_CHARS):
            return False
        count = 0
        for start in range(0, len(text), _PART_CHARS):
            count += len(self.encode(text[start : start + _PART_CHARS], False)) - _CUT_TOKENS
            if count > max_tokens:
                return True
        return False

    def offsets(self, text: str, tokens: Sequence[int]) -> Iterator[int]:
        """Yields the offset in `text` at which each token starts. Tokens of one character share an offset."""
        data, at, characters = text.encode(), 0, 0
        decoder = codecs.getincrementaldecoder("utf-8")()
        for token in tokens:
            yield characters
            piece = self.piece(token)
            if not data.startswith(piece, at):  # encoding added this token, or a space before the first word
                piece = b"" if token in self.special_ids else piece.removeprefix(b" " * (not at))
            characters += len(decoder.decode(data[at : at + len(piece)]))
            at += len(piece)

    @property
    def templates(self) -> list[ChatTemplate]:
        return list(self._templates.values())

    def template(self, tools: bool = False) -> ChatTemplate:
        if template := (tools and self._templates.get("tool_use")) or self._templates.get("default"):
            return template
        raise InvalidRequestError(
            "the model has no chat template: give one with --chat-template. DeepSeek-V3.2 and some of "
            "Mistral's models are published without one, and docs/agents.md says where to get theirs",
            "messages",
        )

    def render_chat(
        self, messages: Sequence[Message], add_generation_prompt: bool = True, **template_kwargs: Any
    ) -> str:
        variables = {"add_generation_prompt": add_generation_prompt, **template_kwargs}
        return self.template(bool(variables.get("tools"))).render(messages, variables)

    def encode_chat(
        self, messages: Sequence[Message], add_generation_prompt: bool = True, **template_kwargs: Any
    ) -> list[int]:
        text = self.render_chat(messages, add_generation_prompt, **template_kwargs)
        return self.encode(text, add_special_tokens=False)  # the template has written the special tokens

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode_batch([list(ids)], skip_special_tokens=skip_special_tokens)[0])

    def ids_of(self, spellings: Sequence[str]) -> set[int]:
        """Returns the ids of those spellings that are tokens of the vocabulary."""
        return {token for token in map(self._backend.token_to_id, spellings) if token is not None}

    def spelling(self, token: int) -> str:
        """Returns the token's entry in the vocabulary."""
        return self._backend.id_to_token(token) or ""

    def piece(self, token: int) -> bytes:
        """Returns the bytes that the token adds in the middle of a text. They may be part of a character."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._find_piece(token)
        return piece

    def _find_piece(self, token: int) -> bytes:
        spelling = self.spelling(token)
        if self._byte_level and all(char in BYTE_OF for char in spelling):
            return bytes(BYTE_OF[char] for char in spelling)
        if byte := _BYTE_FALLBACK.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        # SentencePiece drops the leading space of a text's first token, so read the second of two.
        once, twice = (self.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        return twice[len(once) :].encode()


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(read_text(path))) if path.exists() else {}


def _add_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> dict[str, str]:
    """Adds the tokens that only the config lists, and returns the named ones, such as `bos_token`."""
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    backend.add_tokens([tokenizers.AddedToken(**token) for _, token in listed])
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    given = {name: token for name, token in config.items() if name.endswith("_token")}
    given |= (
        extra if isinstance(extra, dict) else {f"extra {index}": token for index, token in enumerate(extra)}
    )
    named = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in given.items()
        if isinstance(token, str | dict)
    }
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([token for token in named.values() if token not in added])
    return named


def _template_sources(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """Returns the sources of a folder's chat templates by name: "default", and perhaps "tool_use"."""
    if (path := folder / "chat_template.jinja").exists():
        files = {"default": path} | {
            each.stem: each for each in folder.glob("additional_chat_templates/*.jinja")
        }
        return {name: read_text(each) for name, each in files.items()}
    # A multimodal model, such as Mistral Small 3.1, may have a template only in its processor's file.
    source = config.get("chat_template") or _read(folder / "chat_template.json").get("chat_template")
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}
    return {"default": source} if source else {}
