"""Sends streaming requests to one OpenAI server, and records when each token arrives."""

import asyncio
import json
import random
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from disagg.bench.serve.results import Stream
from disagg.client import error_message

_FIRST_PLAIN_TOKEN = 100  # most vocabularies keep their special tokens below this, or at their far end
_SILENCE_SECONDS = 600


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Each request gets a new connection: a server may close an idle one just as a request is sent.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_SECONDS),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    )


@dataclass
class Answer:
    stream: Stream
    text: str = ""
    token_ids: list[int] = field(default_factory=list)


class Client:
    """Sends the requests of one run, and keeps their `Stream`s. Its clock starts at 0 when it is made."""

    def __init__(self, session: aiohttp.ClientSession, url: str, model: str, vocab_size: int) -> None:
        self.streams: list[Stream] = []
        self._session = session
        self._url = url
        self._vocabulary = range(min(_FIRST_PLAIN_TOKEN, vocab_size // 2), vocab_size)
        self._fields = {
            "model": model,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            # A server that is behind may put several tokens in one event; its usage count says how many.
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "cache_salt": uuid.uuid4().hex,  # so that a trace's own prompts miss on each repeat too
        }
        self._zero = time.perf_counter()

    def now(self) -> float:
        return round(time.perf_counter() - self._zero, 5)

    async def wait_until(self, seconds: float) -> None:
        await asyncio.sleep(seconds - self.now())

    def random_prompt(self, length: int) -> list[int]:
        """Returns random token ids. They are unseeded, so that no prefix cache has seen them."""
        return random.choices(self._vocabulary, k=length)

    async def ask(self, lane: int, max_tokens: int, *, intruder: bool = False, **fields: Any) -> Answer:
        """Sends one request. A failure is recorded in the stream, not raised.

        `fields` holds `prompt` or `messages`. With `system` too, the request goes to Anthropic's API.
        """
        path, note = "/v1/chat/completions" if "messages" in fields else "/v1/completions", _note
        body = {**self._fields, **fields, "max_tokens": max_tokens}
        if "system" in fields:
            path, note = "/v1/messages", _note_message_event
            del body["stream_options"]
        answer = Answer(stream := Stream(lane, self.now(), intruder=intruder))
        self.streams.append(stream)
        try:
            async with self._session.post(self._url + path, json=body) as response:
                if response.status != 200:
                    stream.error = f"{response.status}: {error_message(await response.read())}"
                elif not await self._read(response, answer, note):
                    stream.error = stream.error or "the stream ended early"
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            stream.error = str(error) or type(error).__name__
        return answer

    async def _read(
        self,
        response: aiohttp.ClientResponse,
        answer: Answer,
        note: Callable[[dict[str, Any], float, Answer], bool],
    ) -> bool:
        """Passes each server-sent event to `note`, and returns whether the answer finished properly."""
        rest, finished = b"", False
        async for data in response.content.iter_any():
            now = self.now()
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and not line.rstrip().endswith(b"[DONE]"):
                    event = json.loads(line[5:])
                    if "error" in event:
                        answer.stream.error = error_message(line[5:])
                        return False
                    finished |= note(event, now, answer)
        return finished


def _note(event: dict[str, Any], now: float, answer: Answer) -> bool:
    """Records an event of OpenAI's API in `answer`, and returns whether the event ends the answer."""
    stream = answer.stream
    [choice] = event.get("choices") or [{}]
    text = choice.get("text") or choice.get("delta", {}).get("content") or ""
    answer.text += text
    answer.token_ids += choice.get("token_ids") or []
    count = 1 if text else 0
    if usage := event.get("usage"):
        count = usage.get("completion_tokens", 0) - len(stream.times)
        stream.prompt_tokens = usage.get("prompt_tokens", 0)
        stream.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    stream.times += [now] * count
    return bool(choice.get("finish_reason"))


def _note_message_event(event: dict[str, Any], now: float, answer: Answer) -> bool:
    """Records an event of Anthropic's API in `answer`, and returns whether the event ends the answer.

    Each delta counts as one token, until `message_delta` brings the true count.
    """
    stream = answer.stream
    usage = event.get("usage") or event.get("message", {}).get("usage") or {}
    if usage.get("input_tokens") is not None:
        stream.cached_tokens = usage.get("cache_read_input_tokens")
        written = usage.get("cache_creation_input_tokens") or 0
        stream.prompt_tokens = usage["input_tokens"] + (stream.cached_tokens or 0) + written
    if event.get("type") == "content_block_delta":
        answer.text += event["delta"].get("text", "")
        stream.times.append(now)
    elif event.get("type") == "message_delta" and (count := usage.get("output_tokens")):
        stream.times = (stream.times + [now] * count)[:count]
    return event.get("type") == "message_stop"
