"""OpenAI's Responses API, with no state: a translation to a chat, and back."""

from disagg.api.openai.responses.reply import ResponsesReply
from disagg.api.openai.responses.request import as_chat

__all__ = ["ResponsesReply", "as_chat"]
