"""Anthropic's Messages API. A request is translated into a chat, and the answer is translated back."""
