"""The dict forms of a prompt, in the module from which a script for vLLM imports them."""

from typing import TypedDict

__all__ = ["TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
