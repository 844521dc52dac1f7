"""Formats the choices of completions and chat completions as plain dictionaries.

A streamed chunk and a whole response are built in the same way, from runs of tokens.
"""

import itertools
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from pydantic_core import to_json

from disagg.api.event_templates import BLANK
from disagg.api.generation import Generation, Update, drawn
from disagg.api.limits import TOKEN_BYTES, ChoiceBytes
from disagg.api.openai.bodies import ChatCompletion, Completion, Sampling
from disagg.api.reply import TOKENS_AT_ONCE
from disagg.protocol.sampling_params import USUAL_LOGPROBS
from disagg.protocol.step import Choice
from disagg.text import Tokenizer
from disagg.text.parsers.parts import Answer, Part, ToolCall

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity

_S = TypeVar("_S", bound=Sampling)


class Format(ABC, Generic[_S]):
    """Formats the choices of one request. Choice `p * n + s` is sample `s` of prompt `p`."""

    has_preface = False
    delta_field: ClassVar[str]  # the field of a streamed choice that holds what its token adds
    only_deltas: bool  # whether a choice's chunks, between its first and last, differ only in that field

    def __init__(self, body: _S, prompts: list[list[int]], tokenizer: Tokenizer) -> None:
        self.body = body
        self.prompts = prompts
        self.completion_tokens = [0] * (len(prompts) * body.n)
        self._tokenizer = tokenizer
        # Tokens with more alternatives are formatted in smaller blocks, so that no block takes longer.
        self.tokens_at_once = TOKENS_AT_ONCE * USUAL_LOGPROBS // max(USUAL_LOGPROBS, body.alternatives)

    @abstractmethod
    def head(self, name: str, model: str) -> Json:
        """Returns the fields with which the whole response, or each chunk, begins."""

    @abstractmethod
    def sizes(self) -> ChoiceBytes: ...

    @abstractmethod
    def choice(self, index: int, updates: Sequence[Update]) -> Json:
        """Formats the next tokens of choice `index`: one if streaming, else up to `tokens_at_once`."""

    @abstractmethod
    def delta(self, index: int, update: Update) -> str | Json | list[int]:
        """Takes a streamed token like `choice`, but returns only the value for `blank_choice`'s blank."""

    def blank_choice(self, index: int) -> Json:
        """Returns the choice of any chunk but the first and the last, if the format has `only_deltas`."""
        return _bare_choice(index) | {self.delta_field: BLANK}

    def counts(self, index: int) -> tuple[int, int]:
        """Returns the tokens of a choice's prompt, and those of its answer that have been formatted."""
        return len(self.prompts[index // self.body.n]), self.completion_tokens[index]

    def preface(self, prompt: int, generation: Generation) -> Iterator[Json]:
        """Yields the parts with which every choice of a prompt begins, such as the echoed prompt."""
        return iter(())

    def opening(self) -> Json:
        """Returns further top-level fields for the whole response, or for a stream's first chunk."""
        return {}

    def closing(self, generation: Generation) -> Iterator[Json]:
        """Yields, in parts, the top-level fields that follow the choices in an unstreamed response."""
        return iter(())

    def _prompt_logprobs(self, generation: Generation) -> Iterator[Json]:
        if (top := self.body.prompt_logprobs) is None or self.body.stream:
            return
        yield {"prompt_logprobs": [None]}  # nothing predicts the first token
        choices = generation.prompt_logprobs()
        while block := list(itertools.islice(choices, self.tokens_at_once)):
            yield {"prompt_logprobs": [self._ranked(choice, top) for choice in block]}

    def _ranked(self, choice: Choice, top: int) -> Json:
        piece = self._tokenizer.piece
        return {
            str(token): {
                "logprob": logprob,
                "rank": rank,
                "decoded_token": piece(token).decode(errors="replace"),
            }
            for token, (logprob, rank) in choice.ranked(top).items()
        }

    @property
    def _ranked_bytes(self) -> int:
        return 0 if self.body.prompt_logprobs is None else 80 * (self.body.prompt_logprobs + 1)

    def _common(self, index: int, updates: Sequence[Update]) -> Json:
        """Counts the updates' tokens, and returns the fields that every kind of choice has."""
        last, choices = updates[-1], drawn(updates)
        self.completion_tokens[index] += len(choices)
        choice = _bare_choice(index, last.finish_reason, last.stop_reason)
        if self.body.return_token_ids:
            choice["token_ids"] = [each.token for each in choices]
        if self.body.return_weight_versions and last.finish_reason:
            choice["weight_versions"] = last.weight_versions
        return choice

    def _name(self, token: int) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._tokenizer.piece(token).decode(errors="replace")

    def _entry(self, token: int, logprob: float | None) -> Json:
        """Returns a token and its logprob in the shape that a chat has."""
        piece = list(self._tokenizer.piece(token))
        return {"token": self._name(token), "logprob": finite(logprob), "bytes": piece}


class CompletionFormat(Format[Completion]):
    delta_field = "text"

    def __init__(self, body: Completion, prompts: list[list[int]], tokenizer: Tokenizer) -> None:
        super().__init__(body, prompts, tokenizer)
        self.has_preface = body.echo or body.return_token_ids
        self.only_deltas = body.logprobs is None and not body.return_token_ids
        given = prompts if body.truncate_prompt_tokens else body.prompts
        self._echoes = (
            [each if isinstance(each, str) else tokenizer.decode(each, False) for each in given]
            if body.echo
            else [""] * len(prompts)
        )

    def head(self, name: str, model: str) -> Json:
        return _head(name, "text_completion", model)

    def sizes(self) -> ChoiceBytes:
        body = self.body
        token = TOKEN_BYTES + (0 if body.logprobs is None else 40 * (body.logprobs + 1))
        echoed = token if body.echo and body.logprobs is not None else TOKEN_BYTES * body.return_token_ids
        return ChoiceBytes(sum(map(_text_bytes, self._echoes)), self._ranked_bytes + echoed, token)

    def preface(self, prompt: int, generation: Generation) -> Iterator[Json]:
        body, tokens, text = self.body, self.prompts[prompt], self._echoes[prompt]
        if body.return_token_ids:
            yield {"prompt_token_ids": tokens}
        yield from self._prompt_logprobs(generation)
        if body.echo:
            yield {"text": text}
        if body.echo and body.logprobs is not None:
            choices = itertools.chain([Choice(tokens[0])], generation.prompt_logprobs())
            offsets = self._tokenizer.offsets(text, tokens)
            while block := list(itertools.islice(choices, self.tokens_at_once)):
                yield {"logprobs": self._logprobs(block, list(itertools.islice(offsets, len(block))))}

    def choice(self, index: int, updates: Sequence[Update]) -> Json:
        body, choice = self.body, self._common(index, updates)
        choice["text"] = "".join([update.text for update in updates])
        if body.only_echo and updates[-1].choice:
            updates, self.completion_tokens[index] = [], 0
            choice.update(text="", finish_reason="length", stop_reason=None)
            choice.pop("token_ids", None)
        if body.logprobs is not None:
            start = len(self._echoes[index // body.n])
            offsets = [start + update.offset for update in updates if update.choice]
            choice["logprobs"] = self._logprobs(drawn(updates), offsets)
        return choice

    def delta(self, index: int, update: Update) -> str:
        self.completion_tokens[index] += 1
        return update.text

    def _logprobs(self, choices: list[Choice], offsets: list[int]) -> Json:
        return {
            "tokens": [self._name(choice.token) for choice in choices],
            "text_offset": offsets,
            "token_logprobs": [finite(choice.logprob) for choice in choices],
            "top_logprobs": [self._top(choice) for choice in choices],
        }

    def _top(self, choice: Choice) -> Json | None:
        if choice.logprob is None:  # nothing predicts a prompt's first token
            return None
        top: Json = {}
        for token, logprob in [*choice.top[: self.body.logprobs], (choice.token, choice.logprob)]:
            # If two tokens have the same text, the likelier one is kept.
            top.setdefault(self._name(token), finite(logprob))
        return top


class ChatFormat(Format[ChatCompletion]):
    delta_field = "delta"

    def __init__(self, body: ChatCompletion, prompt: list[int], text: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, [prompt], tokenizer)
        self._text, self._echo = text, body.echoed
        self.has_preface = bool(self._echo)
        self.only_deltas = not (body.logprobs or body.return_token_ids)
        self._answers: defaultdict[int, Answer] = defaultdict(Answer)  # by index, for the parsed choices

    def head(self, name: str, model: str) -> Json:
        return _head(name, "chat.completion.chunk" if self.body.stream else "chat.completion", model)

    def opening(self) -> Json:
        ids: Json = {"prompt_token_ids": self.prompts[0]} if self.body.return_token_ids else {}
        return ids | ({"prompt_text": self._text} if self.body.return_prompt_text else {})

    def closing(self, generation: Generation) -> Iterator[Json]:
        return self._prompt_logprobs(generation)

    def sizes(self) -> ChoiceBytes:
        token = TOKEN_BYTES + 80 * self.body.logprobs * (self.body.top_logprobs + 1)
        return ChoiceBytes(_text_bytes(self._echo), self._ranked_bytes, token)

    def preface(self, prompt: int, generation: Generation) -> Iterator[Json]:
        if self._echo:
            yield {"delta" if self.body.stream else "message": {"role": "assistant", "content": self._echo}}

    def choice(self, index: int, updates: Sequence[Update]) -> Json:
        message: Json = {} if self.completion_tokens[index] else {"role": "assistant"}
        choice = self._common(index, updates)
        if updates[0].parts is None:
            message["content"] = "".join([update.text for update in updates])
        else:
            answer, parts = self._answers[index], [part for update in updates for part in update.parts or ()]
            if self.body.stream:
                message |= self._delta(answer, parts)
            else:
                answer.add(parts)
                message |= self._message(answer) if choice["finish_reason"] else {}
            choice["finish_reason"] = answer.finish_reason(choice["finish_reason"])
        choice["delta" if self.body.stream else "message"] = message
        if self.body.logprobs:
            choice["logprobs"] = {"content": list(map(self._scored, drawn(updates)))}
        return choice

    def delta(self, index: int, update: Update) -> Json:
        self.completion_tokens[index] += 1
        if update.parts is None:
            return {"content": update.text}
        return self._delta(self._answers[index], update.parts)

    def _message(self, answer: Answer) -> Json:
        message = {
            "content": answer.content or (None if answer.calls else ""),
            **self._reasoning(answer.reasoning),
        }
        return message | (
            {"tool_calls": [_call(each, each.arguments) for each in answer.calls]} if answer.calls else {}
        )

    def _delta(self, answer: Answer, parts: list[Part]) -> Json:
        """Returns a chunk's `delta` for these parts. `answer` follows the calls, and is given no text."""
        content = reasoning = ""
        calls: dict[int, Json] = {}
        for part in parts:
            if part.kind == "content":
                content += part.text
            elif part.kind == "reasoning":
                reasoning += part.text
            elif part.kind == "arguments":
                number, (kind, key) = len(answer.begun) - 1, _call_fields(answer.begun[-1])
                calls.setdefault(number, {"index": number, kind: {key: ""}})[kind][key] += part.text
            else:
                answer.add([part])
                if part.kind == "call":
                    number = len(answer.begun) - 1
                    calls[number] = {"index": number, **_call(answer.begun[-1], "")}
        delta: Json = {"content": content} if content else {}
        if calls:
            delta["tool_calls"] = [*calls.values()]
        return delta | self._reasoning(reasoning) if reasoning else delta

    def _reasoning(self, text: str) -> Json:
        """Returns the reasoning under vLLM's field name, and under the older name that many clients read."""
        return {"reasoning": text, "reasoning_content": text} if text and self.body.include_reasoning else {}

    def _scored(self, choice: Choice) -> Json:
        top = [self._entry(token, logprob) for token, logprob in choice.top]
        return self._entry(choice.token, choice.logprob) | {"top_logprobs": top}


def _head(name: str, kind: str, model: str) -> Json:
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


def _bare_choice(index: int, finish_reason: str | None = None, stop_reason: str | int | None = None) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": finish_reason, "stop_reason": stop_reason}


def _call_fields(call: ToolCall) -> tuple[str, str]:
    """Returns the call's type, and the name of the field for what the model gave the tool."""
    return ("custom", "input") if call.custom else ("function", "arguments")


def _call(call: ToolCall, arguments: str) -> Json:
    kind, key = _call_fields(call)
    return {"id": call.id, "type": kind, kind: {"name": call.name, key: arguments}}


def _text_bytes(text: str) -> int:
    return len(to_json(text)) - len('""')


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(_LOWEST_LOGPROB, logprob)
