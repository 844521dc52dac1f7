"""Structured output, on llguidance. A grammar is text, and its state depends only on an answer's tokens."""
