"""The classes that `LLM` returns. Each also has the attributes of its counterpart in vLLM."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from disagg.api.generation import WeightVersionSpan
from disagg.errors import DisaggError, UnavailableError
from disagg.protocol.frontend import HandoffReport
from disagg.protocol.step import Choice
from disagg.text import Tokenizer
from disagg.text.parsers.parts import ToolCall


class Logprob(NamedTuple):
    logprob: float
    rank: int
    decoded_token: str


@dataclass(init=False)
class TokenLogprobs(Mapping[int, Logprob]):
    """A token with its `logprob` and `top` alternatives. As in vLLM, it also maps their ids to `Logprob`s."""

    token: int
    logprob: float | None
    top: list[tuple[int, float]]  # likeliest first
    rank: int = field(compare=False, repr=False)

    def __init__(self, choice: Choice, tokenizer: Tokenizer) -> None:
        self.token, self.logprob, self.top, self.rank = choice.token, choice.logprob, choice.top, choice.rank
        self._by_id = {
            token: Logprob(logprob, rank, tokenizer.piece(token).decode(errors="replace"))
            for token, (logprob, rank) in choice.ranked().items()
        }

    def __getitem__(self, token: int) -> Logprob:
        return self._by_id[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_id)

    def __len__(self) -> int:
        return len(self._by_id)


@dataclass
class Completion:
    """One sample of a prompt. `logprobs` has an entry for each token, if logprobs were asked for."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"; in a chat also "tool_calls"
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    index: int = field(default=0, compare=False)
    # The stop string or stop token that ended the sample; None for the model's own end token.
    stop_reason: str | int | None = None
    # Which version of the weights drew which tokens; None if the sample ended in an error.
    weight_versions: list[WeightVersionSpan] | None = field(default=None, compare=False)

    @property
    def cumulative_logprob(self) -> float | None:
        return sum(each.logprob or 0.0 for each in self.logprobs) if self.logprobs else None


@dataclass(kw_only=True)
class Output(Completion):
    """The result of one prompt. The inherited fields are its first sample's, and `outputs` has all `n`."""

    outputs: list[Completion]
    prompt_token_ids: list[int]
    # An entry for each prompt token. The first is None, since nothing predicts that token.
    prompt_logprobs: list[TokenLogprobs | None] | None
    cached_tokens: int
    handoff: HandoffReport | None
    prompt: str | None = field(default=None, compare=False)  # None if the prompt was given as token ids
    request_id: str = field(default="", compare=False)
    error: DisaggError | None = None  # why a sample's `finish_reason` is "error"
    finished = True
    metrics = lora_request = None  # as in vLLM with no statistics and no adapters

    @property
    def num_cached_tokens(self) -> int:
        return self.cached_tokens


class UnfinishedError(UnavailableError):
    """The workers were lost during a call. `outputs` has None for each prompt that did not finish."""

    def __init__(self, message: str, outputs: Sequence[Output | None] = ()) -> None:
        super().__init__(message)
        self.outputs = list(outputs)
