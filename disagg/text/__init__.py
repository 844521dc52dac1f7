"""Converts text to tokens and back, without importing torch or transformers."""

from disagg.text.stream import TextStream
from disagg.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
