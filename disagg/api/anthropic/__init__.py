"""Anthropic's Messages API: a translation to a chat, and back."""
