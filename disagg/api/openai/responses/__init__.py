"""OpenAI's Responses API, without stored state. A request is translated into a chat, and the answer back."""

from disagg.api.openai.responses.reply import ResponsesReply
from disagg.api.openai.responses.request import as_chat

__all__ = ["ResponsesReply", "as_chat"]
