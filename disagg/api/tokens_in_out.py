"""The request and the reply of `/inference/v1/generate`, vLLM's route for token ids in and out.

A request is translated into a completion of one prompt, so it has the same checks and bounds.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from disagg.api.generation import Generation, Update, drawn
from disagg.api.limits import TOKEN_BYTES, ChoiceBytes
from disagg.api.openai import bodies
from disagg.api.openai.formats import Format, Json, finite
from disagg.errors import InvalidRequestError
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import Choice
from disagg.text import Tokenizer


class _Request(bodies.Body):
    """The body as the client sends it. `Generate` checks the fields that are typed as `Any` here."""

    token_ids: Annotated[list[StrictInt], Field(fail_fast=True, min_length=1)]
    sampling_params: dict[str, Any]
    output_mode: Any = None
    request_id: Any = None
    cache_salt: Any = None
    priority: Any = None
    stream: Any = None
    stream_options: Any = None
    return_token_ids: Any = None


class Generate(bodies.Completion):
    """The body with its `sampling_params` flattened, and its `token_ids` as `prompt`."""

    output_mode: Literal["tokens", "text"] = "tokens"
    detokenize: bool = True
    return_weight_versions: bool = True

    def params(self, defaults: dict[str, Any], room: int) -> SamplingParams:
        """Returns the sampling parameters. As in vLLM, of the model's defaults only `max_tokens` applies."""
        if self.output_mode == "text" and not self.detokenize:
            raise InvalidRequestError('output_mode "text" needs detokenize', "output_mode")
        limit = {name: value for name, value in defaults.items() if name == "max_tokens"}
        return self._params(limit, room, self.max_tokens, logprobs=self.logprobs)


_SAMPLING_FIELDS = Generate.model_fields.keys() & SamplingParams.__annotations__.keys()


def as_completion(fields: Json) -> Json:
    """Returns the fields of a `Generate`, given those of the client's body."""
    if misplaced := sorted(fields.keys() & _SAMPLING_FIELDS - _Request.model_fields.keys()):
        raise InvalidRequestError(f"{misplaced[0]} belongs in sampling_params", misplaced[0])
    if fields.get("output_mode") == "derender":
        problem = 'output_mode "derender" is not served; /v1/chat/completions parses answers'
        raise InvalidRequestError(problem, "output_mode")
    request = bodies.validate(_Request, fields)
    sampling = {name: value for name, value in request.sampling_params.items() if value is not None}
    bodies.screen(_Request, {name: sampling[name] for name in sampling if name not in _SAMPLING_FIELDS})
    outer = {name: fields[name] for name in fields.keys() & _Request.model_fields.keys()}
    del outer["token_ids"], outer["sampling_params"]
    served = {name: sampling[name] for name in sampling.keys() & _SAMPLING_FIELDS}
    return served | outer | {"prompt": request.token_ids}


class GenerateFormat(Format[Generate]):
    delta_field = "token_ids"

    def __init__(self, body: Generate, prompts: list[list[int]], tokenizer: Tokenizer) -> None:
        super().__init__(body, prompts, tokenizer)
        self._with_text = body.output_mode == "text"
        self.only_deltas = body.logprobs is None and not self._with_text

    def head(self, name: str, model: str) -> Json:
        mode = self.body.output_mode
        return {"request_id": name, "created": int(time.time()), "model": model, "output_mode": mode}

    def opening(self) -> Json:
        return {"prompt_token_ids": self.prompts[0]} if self.body.return_token_ids else {}

    def closing(self, generation: Generation) -> Iterator[Json]:
        return self._prompt_logprobs(generation)

    def sizes(self) -> ChoiceBytes:
        entries = 0 if self.body.logprobs is None else self.body.logprobs + 2
        return ChoiceBytes(0, self._ranked_bytes, TOKEN_BYTES + 60 * entries)

    def choice(self, index: int, updates: Sequence[Update]) -> Json:
        choice, choices = self._common(index, updates), drawn(updates)
        choice["token_ids"] = [each.token for each in choices]
        if not self.body.stream:
            choice |= {"routed_experts": None, "sampling_mask": None}  # as from vLLM when both are off
        if self._with_text:
            choice["text"] = "".join([update.text for update in updates])
        if self.body.logprobs is not None:
            choice["logprobs"] = {"content": list(map(self._scored, choices))}
        return choice

    def delta(self, index: int, update: Update) -> list[int]:
        assert update.choice
        self.completion_tokens[index] += 1
        return [update.choice.token]

    def _scored(self, choice: Choice) -> Json:
        """Returns a token's logprob. Its `top_logprobs` has the token itself, and then the likeliest."""
        entries = [
            self._entry(token, logprob)
            if self._with_text
            else {"token_id": token, "logprob": finite(logprob), "rank": rank}
            for token, (logprob, rank) in choice.ranked().items()
        ]
        return entries[0] | {"top_logprobs": entries}
